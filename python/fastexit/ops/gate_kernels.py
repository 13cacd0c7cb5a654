"""Calls of the native halting kernel, and the layout of what it writes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import check_device, check_dtype, result_dtype
from fastexit._core.gates import TAILS, Gates, check_gate_values, check_gates
from fastexit.ops.allocation import remembering
from fastexit.ops.launch import (
    HUGE_PAGE_ELEMENTS,
    as_column,
    column_args,
    launch,
    prefer_huge_pages,
)
from fastexit.ops.row_layout import describe_matrix

# The kernel's outputs, in the order of its arguments.
REACH, MASS, CDF, EXPECTED_ROUNDS, THRESHOLD_INDEX, SAMPLE_INDEX = range(6)
ACT_WEIGHTS, ACT_INDEX, ACT_REMAINDER, PONDER_COST = range(6, 10)
PER_ROUND = (REACH, MASS, CDF, ACT_WEIGHTS)
PER_ROW = (EXPECTED_ROUNDS, ACT_REMAINDER, PONDER_COST)


class Request(NamedTuple):
    """What one launch is to write."""

    outputs: tuple[int, ...]
    tail: str = "force"
    threshold: float | None = None
    thresholds: Tensor | None = None
    uniform: Tensor | None = None
    act_eps: float | None = None
    log_mass: bool = False


def is_rounds_first(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.movedim(-1, 0).is_contiguous()


def empty_per_round(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds-first when `like` is, and otherwise contiguous."""
    if is_rounds_first(like):
        # Not as a view, which autograd would not let the caller change in place.
        last = like.dim() - 1
        return torch.empty_permuted(
            like.shape, (last, *range(last)), dtype=dtype, device=like.device
        )
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _empty_outputs(values: Tensor, wanted: tuple[int, ...]) -> list[Tensor]:
    dtype, rows = result_dtype(values.dtype), values.shape[:-1]
    return [
        empty_per_round(values, dtype)
        if output in PER_ROUND
        else values.new_empty(rows, dtype=dtype if output in PER_ROW else torch.int64)
        for output in wanted
    ]


_real_outputs = remembering(_empty_outputs)


def allocate(gates: Gates, request: Request) -> list[Tensor]:
    check_gates(gates, *request[1:6])
    return _empty_outputs(gates.values, request.outputs)


def gate_args(gates: Gates, tail: str) -> tuple[tuple[object, ...], object]:
    """The native `Gates` struct, and the tensors that must outlive the launch."""
    values, logits, min_rounds, max_rounds, budgets, _ = gates
    rounds = values.shape[-1]
    matrix, values = describe_matrix(values)
    if budgets is not None:
        budgets = budgets.long().expand(gates.values.shape[:-1]).contiguous()
    args = (
        matrix,
        values.numel() // rounds,
        rounds,
        logits,
        TAILS.index(tail),
        min_rounds,
        rounds if max_rounds is None else min(max_rounds, rounds),
        None if budgets is None else budgets.data_ptr(),
    )
    return args, (values, budgets)


def run_forward(gates: Gates, request: Request) -> list[Tensor]:
    wanted, tail, threshold, thresholds, uniform, act_eps, log_mass = request
    check_gates(gates, tail, threshold, thresholds, uniform, act_eps)
    values = gates.values
    outputs = _real_outputs(values, wanted)
    if gates.validate and not values.is_cpu:
        check_gate_values(gates, thresholds, uniform)
    size = values.numel()
    if size == 0:
        return outputs
    if size >= HUGE_PAGE_ELEMENTS:
        prefer_huge_pages(outputs)

    pointers: list[int | None] = [None] * (PONDER_COST + 1)
    for place, output in zip(wanted, outputs, strict=True):
        pointers[place] = output.data_ptr()
    described, _alive = gate_args(gates, tail)
    limits = None if thresholds is None else as_column(thresholds, values.shape[:-1])
    draws = None if uniform is None else as_column(uniform, values.shape[:-1])
    args = (
        described,
        log_mass,
        threshold,
        column_args(limits),
        column_args(draws),
        act_eps,
        not outputs[0].is_contiguous(),
        *pointers,
    )
    if launch(_native.kernels.halt_forward, args, values):
        check_gate_values(gates, thresholds, uniform)
    return outputs


def allocate_gradient(
    gates: Gates, tail: str, act_eps: float | None, grads: Sequence[Tensor | None]
) -> Tensor:
    """`grads` are those of PER_ROUND and then PER_ROW."""
    check_gates(gates, tail, act_eps=act_eps)
    values = gates.values
    for place, grad in enumerate(grads):
        if grad is not None:
            check_dtype("a gradient", grad, (result_dtype(values.dtype),))
            check_device("a gradient", grad, values.device)
            shape = values.shape if place < len(PER_ROUND) else values.shape[:-1]
            if grad.shape != shape:
                raise ValueError(
                    f"a gradient must have shape {list(shape)}, got {list(grad.shape)}"
                )
    return empty_per_round(values, values.dtype)


def run_backward(
    gates: Gates, tail: str, act_eps: float | None, log_mass: bool, grads: Sequence[Tensor | None]
) -> Tensor:
    result = allocate_gradient(gates, tail, act_eps, grads)
    if result.numel() == 0:
        return result
    prefer_huge_pages([result])
    described, _alive = gate_args(gates, tail)
    matrices = [None if grad is None else describe_matrix(grad) for grad in grads[: len(PER_ROUND)]]
    columns = [None if grad is None else grad.reshape(-1) for grad in grads[len(PER_ROUND) :]]
    args = (
        described,
        log_mass,
        act_eps,
        *(None if matrix is None else matrix[0] for matrix in matrices),
        *map(column_args, columns),
        describe_matrix(result)[0],
    )
    if launch(_native.kernels.halt_backward, args, result):
        check_gate_values(gates)
    return result
