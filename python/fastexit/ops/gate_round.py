"""`torch.ops.fastexit.<rule>_round`: one live round of an exit rule, as (next memory, stop)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import check_device, check_dtype, check_values
from fastexit._core.gates import MAX_ROUNDS, Gates, check_gate_values
from fastexit._core.signals import Signals
from fastexit.ops.allocation import empty_beside, quickly
from fastexit.ops.launch import Struct, are_plain, launch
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
    if call.indices is not None and call.indices.is_cpu:
        _check_values(call)
    if call.gates.numel() and launch("gate_round", _struct(call, *outputs), call.gates):
        _check_values(call)


def _struct(call: _Call, next_memory: Tensor, stop: Tensor) -> Struct:
    rule, gates, logits, memory, index, indices, min_rounds, setting = call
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
    return define_op(
        f"{rule}_round(Tensor gates, bool logits, Tensor memory, SymInt round_index, "
        "Tensor? round_indices, int min_rounds, float setting) -> (Tensor, Tensor)",
        parse=lambda *args: (_Call(rule, *args),),
        allocate=_allocate,
        fill=_fill,
        reference=_in_torch,
        **rules,
    )


threshold_round, sample_round = _define(THRESHOLD), _define(SAMPLE)
act_round = _define(ACT, backward=_act_backward)


class GateStepper:
    """The ops in place, for a loop that may launch directly and made the memory and round index."""

    def __init__(self, rule: str, setting: float, min_rounds: int) -> None:
        self._rule, self._options = rule, (min_rounds, setting)
        self._memory: Tensor | None = None
        self._kind: object = None

    def __call__(self, signals: Signals, memory: Tensor, index: int | Tensor) -> Tensor | None:
        """`stop`, valid until the next call. None leaves an unusual or wrong gate to the op."""
        logits = signals.gate_probs is None
        gates = signals.gate_logits if logits else signals.gate_probs
        if gates is None or not (logits or signals.gate_logits is None) or not are_plain([gates]):
            return None
        kind = gates.shape, gates.stride(), gates.dtype, gates.device, logits
        if memory is not self._memory or kind != self._kind:
            rows = (memory.shape[0],)
            if (
                type(memory) is not Tensor
                or (kind[0], kind[3]) != (rows, memory.device)
                or kind[2] not in DTYPE_NAMES
            ):
                return None
            self._memory, self._kind = memory, kind
            self._stop = empty_beside(gates)(rows, (1,), torch.bool)
            call = _Call(self._rule, gates, logits, memory, 0, None, *self._options)
            self._args = _struct(call, memory, self._stop)
        args = self._args
        args["gates"] = gates.data_ptr()
        args["round_index" if isinstance(index, int) else "round_indices"] = index
        return None if launch("gate_round", args, gates) else self._stop
