"""The adaptive loop's kernels, launched without torch's dispatcher.

A trip through the dispatcher costs several times what these kernels do on a small batch, in every
round. The loop skips it only where it would have nothing to do: no autograd, mode, transform,
tracer, tensor subclass, lazily negated view or tensor of zeros that has no memory (some gradients
are). Everything else goes through `torch.ops.fastexit`.
"""

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from fastexit import _native
from fastexit._core.signals import Signals
from fastexit.ops.allocation import empty_beside
from fastexit.ops.launch import DTYPE_CODES, cuda_kernels_run_on, launch

_ALWAYS_ON = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def dispatcher_is_idle(device: torch.device) -> bool:
    return (
        not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ALWAYS_ON
        and not torch._C._is_torch_function_mode_enabled()
        and forward_ad._current_level < 0
        and (device.type == "cpu" or (device.type == "cuda" and cuda_kernels_run_on(device.index)))
    )


def are_plain(tensors: list[Tensor], stop: Tensor | None = None) -> bool:
    """Whether the bytes at each tensor's address are its values, in order, with `stop` beside."""
    if stop is not None and stop.device != tensors[0].device:
        return False
    for x in tensors if stop is None else (*tensors, stop):
        if (
            type(x) is not Tensor
            or x.is_neg()
            or x.is_conj()
            or x._is_zerotensor()
            or not x.is_contiguous()
        ):
            return False
    return True


class GateStepper:
    """`ops.gate_round` in place, on a memory and round indices that the loop itself has made."""

    def __init__(self, rule: int, setting: float, min_rounds: int) -> None:
        self._rule, self._setting, self._min_rounds = rule, setting, min_rounds
        self._rows = -1

    def __call__(
        self, signals: Signals, memory: Tensor, rows: int, round_index: int | Tensor
    ) -> Tensor | None:
        """`stop`, valid until the next call. None leaves an unusual or wrong gate to the op."""
        logits = signals.gate_probs is None
        gates = signals.gate_logits if logits else signals.gate_probs
        if (
            type(gates) is not Tensor
            or type(memory) is not Tensor
            or not (logits or signals.gate_logits is None)
            or gates.shape != (rows,)
            or (dtype := DTYPE_CODES.get(gates.dtype)) is None
            or gates.device != memory.device
            or gates.is_neg()
            or not rows
            or not (gates_address := gates.data_ptr())
        ):
            return None
        if rows != self._rows:
            self._rows, self._stop = rows, empty_beside(gates)((rows,), (1,), torch.bool)
        address = memory.data_ptr()
        rounds = (
            (round_index, None) if isinstance(round_index, int) else (0, round_index.data_ptr())
        )
        args = (
            self._rule,
            self._setting,
            gates_address,
            dtype,
            gates.stride()[0],
            rows,
            logits,
            self._min_rounds,
            *rounds,
            address,
            address,
            self._stop.data_ptr(),
        )
        return None if launch(_native.kernels.gate_round, args, gates) else self._stop
