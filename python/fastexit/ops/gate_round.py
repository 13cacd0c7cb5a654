"""`torch.ops.fastexit.<rule>_round`: one live round of an exit rule, as (next memory, stop).

This is on the decode path, where Python costs more than the kernel. So the usual arguments pass
one combined test, and only the others are looked at one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import check_device, check_dtype, check_values
from fastexit._core.gates import MAX_ROUNDS, Gates, check_gate_values
from fastexit.ops.allocation import empty_beside
from fastexit.ops.launch import DTYPE_CODES, launch
from fastexit.ops.registry import Backward, Implementation, define_op
from fastexit.reference import gate_round as reference

THRESHOLD, SAMPLE, ACT = range(3)
MEMORY_WIDTHS = (1, 3, 2)
SCHEMA = (
    "(Tensor gates, bool logits, Tensor memory, SymInt round_index, Tensor? round_indices, "
    "int min_rounds, float setting) -> (Tensor, Tensor)"
)


def memory_dtype(device: torch.device) -> torch.dtype:
    """Memory is made before the gates' dtype is known, so it is the widest that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def _check(gates: Tensor, memory: Tensor, width: int, indices: Tensor | None) -> None:
    check_dtype("the gate", gates)
    check_dtype("memory", memory, (memory_dtype(memory.device),))
    check_device("the gate", gates, memory.device)
    if memory.dim() != 2 or memory.shape[1] != width:
        raise ValueError(
            f"memory must be this policy's own, shape [rows, {width}], got {list(memory.shape)}"
        )
    if gates.shape != memory.shape[:1]:
        raise ValueError(
            f"the gate must have one value for each row of the memory, shape [{memory.shape[0]}], "
            f"got {list(gates.shape)}"
        )
    if indices is not None:
        check_dtype("round_index", indices, (torch.int64,))
        check_device("round_index", indices, memory.device)
        if indices.shape != gates.shape:
            raise ValueError(
                f"round_index must be an int or have shape {list(gates.shape)}, "
                f"got {list(indices.shape)}"
            )


def _check_numbers(rule: int, index: int, min_rounds: int, setting: float) -> None:
    if index < 0:
        raise ValueError(f"round_index must be at least 0, got {index}")
    if not 1 <= min_rounds <= MAX_ROUNDS:
        raise ValueError(f"min_rounds must be from 1 to {MAX_ROUNDS}, got {min_rounds}")
    if rule == THRESHOLD and not 0 < setting <= 1:
        raise ValueError(f"the threshold must be in (0, 1], got {setting}")
    if rule == ACT and not 0 <= setting < 1:
        raise ValueError(f"ACT's eps must be in [0, 1), got {setting}")


def _check_indices(indices: Tensor | None) -> None:
    if indices is not None and indices.is_cpu:
        check_values("round_index must be at least 0", indices, lambda index: index < 0)


def _check_values(gates: Tensor, logits: bool) -> None:
    check_gate_values(Gates(gates, logits, 1, None, None, True))


def _define(
    rule: int,
    reference_rule: Callable[[reference.Round, Tensor, float], tuple[list[Tensor], Tensor]],
    backward: Backward | None = None,
) -> Implementation:
    width = MEMORY_WIDTHS[rule]

    def native(
        gates: Tensor,
        logits: bool,
        memory: Tensor,
        index: int,
        indices: Tensor | None,
        min_rounds: int,
        setting: float,
    ) -> tuple[Tensor, Tensor]:
        _check_numbers(rule, index, min_rounds, setting)
        shape, dtype = gates.shape, DTYPE_CODES.get(gates.dtype)
        if (
            dtype is None
            or memory.dtype is not torch.float64
            or memory.shape != (*shape, width)
            or len(shape) != 1
            or not (gates.is_cpu and memory.is_cpu)
            or indices is not None
        ):
            _check(gates, memory, width, indices)
            _check_indices(indices)
            indices = None if indices is None else indices.contiguous()
        memory = memory.contiguous()
        empty, rows = empty_beside(gates), shape[0]
        next_memory = empty((rows, width), (width, 1), torch.float64)
        stop = empty((rows,), (1,), torch.bool)
        args = (
            rule,
            setting,
            gates.data_ptr(),
            dtype,
            gates.stride()[0],
            rows,
            logits,
            min_rounds,
            index,
            None if indices is None else indices.data_ptr(),
            memory.data_ptr(),
            next_memory.data_ptr(),
            stop.data_ptr(),
        )
        if rows and launch(_native.kernels.gate_round, args, gates):
            _check_values(gates, logits)
        return next_memory, stop

    def fake(
        gates: Tensor, logits: bool, memory: Tensor, index: int, indices: Tensor | None, *_: Any
    ) -> tuple[Tensor, Tensor]:
        _check(gates, memory, width, indices)
        return memory.new_empty(memory.shape), gates.new_empty(gates.shape, dtype=torch.bool)

    def in_torch(
        gates: Tensor,
        logits: bool,
        memory: Tensor,
        index: int,
        indices: Tensor | None,
        min_rounds: int,
        setting: float,
    ) -> tuple[Tensor, Tensor]:
        _check(gates, memory, width, indices)
        _check_numbers(rule, index, min_rounds, setting)
        _check_indices(indices)
        if gates.is_cpu:
            _check_values(gates, logits)
        now = reference.Round(gates, logits, index if indices is None else indices, min_rounds)
        kept, stop = reference_rule(now, memory, setting)
        return torch.stack(kept, -1).to(memory.dtype), stop

    return define_op(
        reference_rule.__name__ + SCHEMA,
        native=native,
        fake=fake,
        reference=in_torch,
        backward=backward,
    )


def _act_backward(
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
    gates: Tensor,
    logits: bool,
    memory: Tensor,
    index: int,
    indices: Tensor | None,
    min_rounds: int,
    eps: float,
) -> tuple[Tensor, ...]:
    if grads[0] is None:
        return ()
    grad_remainder, grad_stop = grads[0].unbind(-1)
    now = reference.Round(gates, logits, index if indices is None else indices, min_rounds)
    grad_gates = grad_stop * now.stop * now.stay if logits else grad_stop
    # A gate that nothing used may be NaN.
    grad_gates = torch.where(now.is_ignored | (grad_stop == 0), 0, grad_gates)
    return grad_gates.to(gates.dtype), torch.stack([grad_remainder, -grad_remainder], -1)


threshold_round = _define(THRESHOLD, reference.threshold_round)
sample_round = _define(SAMPLE, reference.sample_round)
act_round = _define(ACT, reference.act_round, _act_backward)
