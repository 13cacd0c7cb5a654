"""Sends a model's linear layers and RMS norms to our CPU kernels while a pass runs.

For a few rows torch's own matmul takes the time of several reads of the weight, and torchao's
widens the whole weight in each call. The layers get a `forward` of their own for the pass, so their
hooks and wrappers work on. A `TorchFunctionMode` would slow every other call of the pass down.
"""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from math import inf
from threading import Lock
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastexit._core.torch_internals import dispatcher_is_idle
from fastexit.ops import fused
from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.build import HAS_BFLOAT16_MATMUL, HAS_NATIVE, IS_AMD, build_info
from fastexit.ops.decode import INT8_INPUTS, decode_linear

# A smaller float32 weight stays in the processor's caches, and torch serves it well.
_LEAST_SINGLE_WEIGHTS = 2**16
_INSTRUCTION_SET = build_info().instruction_set if HAS_NATIVE else ""
# Beyond so many rows torch's own matmul is quicker. Its float32 one is MKL's, which is tuned for
# Intel. In the half types it is slow at any size, unless the processor has instructions for them.
_SINGLE_ROWS = {"avx2": 256 if IS_AMD else 64, "avx512": 128 if IS_AMD else 32}.get(
    _INSTRUCTION_SET, 0
)
_HALF_ROWS = _SINGLE_ROWS and (16 if HAS_BFLOAT16_MATMUL else inf)
_MOST_ROWS = {torch.float32: _SINGLE_ROWS, torch.bfloat16: _HALF_ROWS, torch.float16: _HALF_ROWS}

_Layer = TypeVar("_Layer", bound=nn.Module)
_lock = Lock()
_users: Counter[nn.Module] = Counter()


def _float_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    most_rows = _MOST_ROWS.get(weight.dtype, 0)
    if fused.may_skip_op():
        if (output := fused.direct.linear(input, weight, bias, None, most_rows)) is not None:
            return output
    elif weight.dtype is input.dtype and _suits_op(input, weight, bias, most_rows):
        return _through_op(input, weight, bias, None)
    return nn.Linear.forward(layer, input)


def _int8_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight: Any = layer.weight
    codes, scales, bias = weight.qdata, weight.scale, layer.bias
    output = fused.direct.linear(input, codes, bias, scales, inf) if fused.may_skip_op() else None
    if output is not None:
        return output
    if input.dtype in INT8_INPUTS and _suits_op(input, codes, bias, inf):
        return _through_op(input, codes, bias, scales.float().view(-1).expand(codes.shape[0]))
    return nn.Linear.forward(layer, input)


def _norm_forward(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    return fused.rms_norm(x, layer.normalized_shape, layer.weight, layer.eps)


def _suits_op(input: Tensor, weight: Tensor, bias: Tensor | None, most_rows: float) -> bool:
    """What the kernel does not take, a wrong argument included, goes to the layer's own code."""
    return (
        (torch.compiler.is_compiling() or fused.thread.passes > 0)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and _is_dense(weight)
        and type(input) in REAL_TYPES
        and input.is_cpu
        and input.layout is torch.strided
        and input.shape[-1:] == weight.shape[1:]
        and 0 < input.numel() <= most_rows * weight.shape[1]
        and (bias is None or (bias.dtype, bias.shape) == (input.dtype, weight.shape[:1]))
    )


def _through_op(
    input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None
) -> Tensor:
    output = decode_linear(input.reshape(-1, weight.shape[1]), weight, bias, scales)
    return output.view(*input.shape[:-1], weight.shape[0])


def _is_dense(weight: Tensor) -> bool:
    return (
        type(weight) in REAL_TYPES
        and weight.is_cpu
        and weight.layout is torch.strided
        and weight.dim() == 2
        and weight.is_contiguous()
    )


def _is_float(weight: Tensor) -> bool:
    is_small = weight.dtype is torch.float32 and weight.numel() < _LEAST_SINGLE_WEIGHTS
    return _is_dense(weight) and bool(_MOST_ROWS.get(weight.dtype)) and not is_small


def _is_int8(weight: Any) -> bool:
    """Whether it declares codes, a scale for each feature or for all, and nothing else."""
    if not hasattr(weight, "__tensor_flatten__") or getattr(weight, "act_quant_kwargs", True):
        return False
    parts = {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}
    offsets = parts.pop("zero_point", None)
    return (
        parts.keys() == {"qdata", "scale"}
        and _is_dense(codes := parts["qdata"])
        and (codes.dtype, codes.shape) == (torch.int8, weight.shape)
        and parts["scale"].shape in ((len(codes), 1), (1, 1))
        and (offsets is None or not offsets.any())
    )


def _with_forward_of(kind: type[_Layer], model: nn.Module) -> list[_Layer]:
    return [x for x in model.modules() if isinstance(x, kind) and type(x).forward is kind.forward]


_FORWARDS = _float_forward, _int8_forward, _norm_forward


class _Forwards:
    """Engines in several threads may share a model, so the last to leave takes a `forward` away.

    Each is a bound method: `torch.compile` would trace a closure again for every engine.
    """

    def __init__(
        self, floats: list[nn.Linear], int8s: list[nn.Linear], norms: list[nn.RMSNorm]
    ) -> None:
        self._layers = [*floats, *int8s, *norms]
        self._plain: list[tuple[nn.Module, MethodType]] = [
            *((layer, MethodType(_float_forward, layer)) for layer in floats),
            *((layer, MethodType(_norm_forward, layer)) for layer in norms),
        ]
        self._int8s = [(layer, MethodType(_int8_forward, layer), layer.weight) for layer in int8s]

    def __enter__(self) -> None:
        with _lock:
            _users.update(self._layers)
            for layer, forward in self._plain:
                vars(layer).setdefault("forward", forward)
            for layer, forward, weight in self._int8s:
                if layer.weight is weight:
                    vars(layer).setdefault("forward", forward)
        fused.thread.passes += 1
        fused.thread.is_watched = not dispatcher_is_idle()

    def __exit__(self, *_: object) -> None:
        fused.thread.passes -= 1
        with _lock:
            for layer in self._layers:
                if (users := _users.pop(layer)) > 1:
                    _users[layer] = users - 1
                elif getattr(layer.forward, "__func__", None) in _FORWARDS:
                    del vars(layer)["forward"]


def few_row_matmuls(model: nn.Module) -> AbstractContextManager[object]:
    """A context, which can be entered again and again, for calls of `model` without gradients.

    It serves each `nn.Linear` and `nn.RMSNorm` on the CPU that has no `forward` but torch's, and
    turns the kernels of `ops.fused` on. Calls from other threads or in autocast stay with torch.
    """
    if not (HAS_NATIVE and any(weight.is_cpu for weight in model.parameters())):
        return nullcontext()
    layers = _with_forward_of(nn.Linear, model)
    floats, int8s = ([x for x in layers if test(x.weight)] for test in (_is_float, _is_int8))
    return _Forwards(floats, int8s, _with_forward_of(nn.RMSNorm, model))
