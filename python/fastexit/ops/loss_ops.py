"""`torch.ops.fastexit.expected_loss` and its backward op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import check_per_row, result_dtype
from fastexit._core.gates import Gates, check_gate_values
from fastexit._core.objective import (
    MAX_PRIOR_SUM,
    Objective,
    check_objective,
    check_prior_cut,
    check_prior_values,
)
from fastexit.ops.gate_kernels import empty_per_round, gate_args
from fastexit.ops.gate_ops import GATE_FIELDS, GATES_SCHEMA
from fastexit.ops.launch import (
    address,
    as_column,
    column_args,
    launch,
    prefer_huge_pages,
)
from fastexit.ops.registry import Implementation, define_op
from fastexit.ops.row_layout import describe_matrix
from fastexit.reference.objective import row_losses

INPUTS_SCHEMA = (
    f"{GATES_SCHEMA}, Tensor losses, str tail, float exit_entropy_weight, Tensor? prior, "
    "float prior_weight, float round_cost, Tensor? mask"
)
INPUT_FIELDS = GATE_FIELDS + len(Objective._fields)
ROWS_PER_PARTIAL_SUM = 32  # As in csrc/api/loss.h.


def _flat(function: Callable[..., list[Tensor]]) -> Implementation:
    """From a function of (gates, objective, *options) to one of the op's arguments."""
    return lambda *args: function(
        Gates._make(args[:GATE_FIELDS]),
        Objective._make(args[GATE_FIELDS:INPUT_FIELDS]),
        *args[INPUT_FIELDS:],
    )


def _prior_in_use(objective: Objective) -> Tensor | None:
    """In float32, or in its own float64: that may hold what float32 would round to 0."""
    prior = objective.prior
    if prior is None or objective.prior_weight == 0:
        return None
    return prior.to(result_dtype(prior.dtype))


def _input_args(gates: Gates, objective: Objective) -> tuple[tuple[object, ...], object]:
    """The native `Gates` and `Objective` structs, and the tensors that must outlive the launch."""
    described, alive = gate_args(gates, objective.tail)
    matrix, losses = describe_matrix(objective.losses)
    mask, prior = objective.mask, _prior_in_use(objective)
    log_prior = None if prior is None else prior.log().to(result_dtype(losses.dtype))
    if mask is not None:
        mask = mask.expand(gates.values.shape[:-1]).contiguous()
    terms = (
        matrix,
        objective.round_cost,
        objective.exit_entropy_weight + objective.prior_weight,
        objective.prior_weight,
        address(log_prior),
        address(mask),
    )
    return (described, terms), (alive, losses, log_prior, mask)


def _check_values(gates: Gates, objective: Objective) -> None:
    check_gate_values(gates)
    check_prior_values(_prior_in_use(objective))
    check_prior_cut(gates, _prior_in_use(objective), objective.mask)


def _allocate(gates: Gates, objective: Objective, summed: bool) -> list[Tensor]:
    check_objective(gates, objective)
    values = gates.values
    dtype = result_dtype(values.dtype)
    if summed:
        return [values.new_empty((), dtype=dtype), values.new_empty((), dtype=torch.int64)]
    return [values.new_empty(values.shape[:-1], dtype=dtype)]


def _run(gates: Gates, objective: Objective, summed: bool) -> list[Tensor]:
    outputs = _allocate(gates, objective, summed)
    values = gates.values
    if gates.validate and not values.is_cpu:
        _check_values(gates, objective)
    prior = _prior_in_use(objective)
    if prior is not None and prior.is_cpu and prior.detach().sum().item() > MAX_PRIOR_SUM:
        check_prior_values(prior)  # The kernel checks each value, but not their sum.
    if values.numel() == 0:
        return [output.zero_() for output in outputs]

    inputs, _alive = _input_args(gates, objective)
    log_totals = None
    is_cut = gates.max_rounds is not None or gates.budgets is not None
    if is_cut and prior is not None:
        if prior.is_cpu and prior[0] == 0:
            check_prior_cut(gates, prior, objective.mask)
        log_totals = prior.cumsum(0).log().to(outputs[0].dtype)
        log_totals[-1].zero_()  # A prior that is not cut stays as it was given.
    if summed:
        tiles = -(-values.numel() // values.shape[-1] // ROWS_PER_PARTIAL_SUM)
        partial_sums = values.new_empty(2 * tiles, dtype=torch.float64)
        pointers = (None, *map(address, outputs), address(partial_sums))
    else:
        prefer_huge_pages(outputs)
        pointers = (address(outputs[0]), None, None, None)
    if launch(_native.kernels.loss_forward, (*inputs, address(log_totals), *pointers), values):
        _check_values(gates, objective)
    return outputs


def _allocate_gradients(
    gates: Gates, objective: Objective, grad: Tensor, of_gates: bool, of_losses: bool
) -> list[Tensor]:
    check_objective(gates, objective)
    check_per_row("grad", grad, gates.values.shape[:-1], gates.values.device)
    inputs = [gates.values] * of_gates + [objective.losses] * of_losses
    return [empty_per_round(tensor, tensor.dtype) for tensor in inputs]


def _run_backward(
    gates: Gates, objective: Objective, grad: Tensor, of_gates: bool, of_losses: bool
) -> list[Tensor]:
    results = _allocate_gradients(gates, objective, grad, of_gates, of_losses)
    values = gates.values
    if values.numel() == 0:
        return results
    prefer_huge_pages(results)
    inputs, _alive = _input_args(gates, objective)
    column = as_column(grad, values.shape[:-1])
    args = (
        *inputs,
        column_args(column),
        describe_matrix(results[0])[0] if of_gates else None,
        describe_matrix(results[-1])[0] if of_losses else None,
    )
    if launch(_native.kernels.loss_backward, args, values):
        _check_values(gates, objective)
    return results


expected_loss_backward = define_op(
    f"expected_loss_backward({INPUTS_SCHEMA}, Tensor grad, bool of_gates, bool of_losses) "
    "-> Tensor[]",
    native=_flat(_run_backward),
    fake=_flat(_allocate_gradients),
)


def _backward(grads: Sequence[Tensor | None], wanted: Sequence[bool], *args: Any) -> Any:
    budgets = [None] * (Gates._make(args[:GATE_FIELDS]).budgets is not None)
    of_gates, (of_losses, *of_prior) = wanted[0], wanted[1 + len(budgets) :]
    if any(of_prior):
        return NotImplemented
    found = expected_loss_backward(*args[:INPUT_FIELDS], grads[0], of_gates, of_losses)
    return found[0] if of_gates else None, *budgets, found[-1] if of_losses else None


# Gives each row's loss; or, when `summed`, their sum and the number of rows that are not masked.
expected_loss = define_op(
    f"expected_loss({INPUTS_SCHEMA}, bool summed) -> Tensor[]",
    native=_flat(_run),
    fake=_flat(_allocate),
    reference=_flat(row_losses),
    backward=_backward,
    inner_axes=lambda *_: 1,
)
