"""`torch.ops.fastexit.<rule>_round`: one live round of an exit rule, as (next memory, stop)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastexit._core.checks import check_device, check_dtype, check_values
from fastexit._core.gates import MAX_ROUNDS, Gates, check_gate_values
from fastexit._core.torch_internals import dispatcher_is_idle
from fastexit.ops.allocation import empty_beside, quickly
from fastexit.ops.launch import Struct, are_plain, has_kernels, launch
from fastexit.ops.registry import Function, Gradients, define_op
from fastexit.ops.row_layout import DTYPE_NAMES
from fastexit.reference import gate_round as reference

THRESHOLD, SAMPLE, ACT = "threshold", "sample", "act"
MEMORY_WIDTHS = {THRESHOLD: 1, SAMPLE: 3, ACT: 2}


class _Call(NamedTuple):
    rule: str
    gates: Tensor
    logits: bool
    memory: Tensor
    round_index: int
    indices: Tensor | None
    min_rounds: int
    setting: float

    def as_round(self) -> reference.Round:
        index = self.round_index if self.indices is None else self.indices
        return reference.Round(self.gates, self.logits, index, self.min_rounds)


def memory_dtype(device: torch.device) -> torch.dtype:
    """Memory is made before the gates' dtype is known, so it is the widest that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def _check(call: _Call) -> None:
    rule, gates, _, memory, index, indices, min_rounds, setting = call
    device, shape, width = memory.device, memory.shape, MEMORY_WIDTHS[rule]
    check_dtype("the gate", gates)
    if memory.dtype is not torch.float64:
        check_dtype("memory", memory, (memory_dtype(device),))
    check_device("the gate", gates, device)
    if len(shape) != 2 or shape[1] != width:
        raise ValueError(
            f"memory must be this policy's own, shape [rows, {width}], got {list(shape)}"
        )
    if gates.shape != (shape[0],):
        raise ValueError(
            f"the gate must have one value for each row, shape [{shape[0]}], "
            f"got {list(gates.shape)}"
        )
    if indices is not None:
        check_dtype("round_index", indices, (torch.int64,))
        check_device("round_index", indices, device)
        if indices.shape != gates.shape:
            raise ValueError(
                f"round_index must be an int or have shape {list(gates.shape)}, "
                f"got {list(indices.shape)}"
            )
    if index < 0:
        raise ValueError(f"round_index must be at least 0, got {index}")
    if not 1 <= min_rounds <= MAX_ROUNDS:
        raise ValueError(f"min_rounds must be from 1 to {MAX_ROUNDS}, got {min_rounds}")
    if rule == THRESHOLD and not 0 < setting <= 1:
        raise ValueError(f"the threshold must be in (0, 1], got {setting}")
    if rule == ACT and not 0 <= setting < 1:
        raise ValueError(f"ACT's eps must be in [0, 1), got {setting}")


def _check_values(call: _Call) -> None:
    if call.indices is not None:
        check_values("round_index must be at least 0", call.indices, lambda index: index < 0)
    check_gate_values(Gates(call.gates, call.logits, 1, None, None, True))


@quickly
def _empty_outputs(memory: Tensor) -> list[Tensor]:
    return [memory.new_empty(memory.shape), memory.new_empty(memory.shape[0], dtype=torch.bool)]


def _allocate(call: _Call) -> list[Tensor]:
    _check(call)
    return _empty_outputs(call.memory)


def _fill(outputs: list[Tensor], call: _Call) -> None:
    if call.gates.numel() and launch("gate_round", _struct(*call, *outputs), call.gates):
        _check_values(call)


def _struct(*fields: Any) -> Struct:
    """From the fields of a `_Call`, and the outputs."""
    rule, gates, logits, memory, index, indices, min_rounds, setting, next_memory, stop = fields
    return {
        "rule": rule,
        "setting": setting,
        "gates": gates,
        "dtype": DTYPE_NAMES[gates.dtype],
        "gate_stride": gates.stride()[0],
        "rows": gates.numel(),
        "logits": logits,
        "min_rounds": min_rounds,
        "round_index": index,
        "round_indices": None if indices is None else indices.contiguous(),
        "memory": memory.contiguous(),
        "next_memory": next_memory,
        "stop": stop,
    }


def _in_torch(call: _Call) -> list[Tensor]:
    _check(call)
    if call.gates.is_cpu:
        _check_values(call)
    kept, stop = getattr(reference, f"{call.rule}_round")(
        call.as_round(), call.memory, call.setting
    )
    return [torch.stack(kept, -1).to(call.memory.dtype), stop]


def _act_backward(grads: Sequence[Tensor], wanted: set[str], call: _Call) -> Gradients:
    (grad_remainder, grad_stop), now = grads[0].unbind(-1), call.as_round()
    grad_gates = grad_stop
    if call.logits:
        # A gate that nothing used may be NaN. Elsewhere a zero gradient keeps its own derivative.
        slope = torch.where(now.stop.isnan() & (grad_stop == 0), 0, now.stop * now.stay)
        grad_gates = grad_stop * slope
    grad_gates = torch.where(now.is_ignored, 0, grad_gates)
    grad_memory = torch.stack([grad_remainder, -grad_remainder], -1)
    return {"gates": grad_gates.to(call.gates.dtype), "memory": grad_memory}


def _define(rule: str, **rules: Any) -> Function:
    op = define_op(
        f"{rule}_round(Tensor gates, bool logits, Tensor memory, SymInt round_index, "
        "Tensor? round_indices, int min_rounds, float setting) -> (Tensor, Tensor)",
        parse=lambda *args: (_Call(rule, *args),),
        allocate=_allocate,
        fill=_fill,
        reference=_in_torch,
        **rules,
    )
    width, has_gradient = MEMORY_WIDTHS[rule], bool(rules)

    def step(
        gates: Tensor,
        logits: bool,
        memory: Tensor,
        index: int,
        indices: Tensor | None,
        min_rounds: int,
        setting: float,
    ) -> Any:
        """The op, for options that a policy has checked.

        On a few rows, the op's checks and routing take longer than plain PyTorch's arithmetic. So
        this launches the usual call directly. Any other goes to the op, which raises if need be.
        """
        tensors = [gates, memory] if indices is None else [gates, memory, indices]
        if not is_compiling() and dispatcher_is_idle() and are_plain(tensors):
            shape, device = gates.shape, gates.device
            if (
                len(shape) == 1
                and memory.shape == (rows := shape[0], width)
                and rows > 0
                and memory.dtype is torch.float64
                and memory.device == device
                and gates.dtype in DTYPE_NAMES
                and not (has_gradient and _wants_gradient(gates, memory))
                and (indices is None or _are_indices(indices, shape, device))
                and has_kernels(gates)
            ):
                empty = empty_beside(gates)
                outputs = (
                    empty((rows, width), (width, 1), torch.float64),
                    empty((rows,), (1,), torch.bool),
                )
                args = _struct(
                    rule, gates, logits, memory, index, indices, min_rounds, setting, *outputs
                )
                if not launch("gate_round", args, gates):
                    return outputs
        return op(gates, logits, memory, index, indices, min_rounds, setting)

    return step


def _wants_gradient(gates: Tensor, memory: Tensor) -> bool:
    return torch.is_grad_enabled() and (gates.requires_grad or memory.requires_grad)


def _are_indices(indices: Tensor, shape: torch.Size, device: torch.device) -> bool:
    return indices.dtype is torch.int64 and indices.shape == shape and indices.device == device


threshold_round, sample_round = _define(THRESHOLD), _define(SAMPLE)
act_round = _define(ACT, backward=_act_backward)
