"""Sends a model's linear layers to our CPU matmul while a pass runs.

For a few rows torch's own matmul takes the time of several reads of the weight, and torchao's
widens the whole weight in each call. The layers get a `forward` of their own for the pass, so their
hooks and wrappers work on. A `TorchFunctionMode` would slow every other call of the pass down.
"""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from math import inf
from threading import Lock, local
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.build import HAS_BFLOAT16_PRODUCTS, HAS_NATIVE, IS_AMD, build_info
from fastexit.ops.decode import INT8_INPUTS, decode_linear, launch_linear
from fastexit.ops.launch import may_launch_directly

LEAST_WEIGHTS = 2**18
"""A model without so large a weight stays in the processor's caches, and torch serves it well."""

_INSTRUCTION_SET = build_info().instruction_set if HAS_NATIVE else ""
# Beyond so many rows torch's own matmul is quicker. Its float32 one is MKL's, which is tuned for
# Intel. In the half types it is slow at any size, unless the processor has instructions for them.
_SINGLE_ROWS = {"avx2": 64, "avx512": 128 if IS_AMD else 32}.get(_INSTRUCTION_SET, 0)
_HALF_ROWS = _SINGLE_ROWS and (16 if HAS_BFLOAT16_PRODUCTS else inf)
_MOST_ROWS = {torch.float32: _SINGLE_ROWS, torch.bfloat16: _HALF_ROWS, torch.float16: _HALF_ROWS}


class _Thread(local):
    passes = 0


_thread, _lock = _Thread(), Lock()
_users: Counter[nn.Linear] = Counter()


def _multiply(
    layer: nn.Linear, input: Tensor, weight: Tensor, scales: Tensor | None, most_rows: float
) -> Tensor:
    """What the kernel does not take, a wrong argument included, goes to the layer's own code."""
    bias, (features, width) = layer.bias, weight.shape
    is_compiling = torch.compiler.is_compiling()
    if not (
        (is_compiling or _thread.passes)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and type(input) in REAL_TYPES
        and input.is_cpu
        and input.layout is torch.strided
        and input.shape[-1:] == (width,)
        and 0 < input.numel() <= most_rows * width
        and (bias is None or (type(bias) in REAL_TYPES and bias.dtype is input.dtype))
    ):
        return nn.Linear.forward(layer, input)
    if is_compiling or bias is not None or not may_launch_directly(input):
        scales = None if scales is None else scales.view(-1)
        output = decode_linear(input.reshape(-1, width), weight, bias, scales)
        return output.view(*input.shape[:-1], features)
    output = input.new_empty((*input.shape[:-1], features))
    launch_linear(input.contiguous(), weight, None, scales, output)
    return output


def _float_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    if _is_dense(weight) and weight.dtype is input.dtype:
        return _multiply(layer, input, weight, None, _MOST_ROWS.get(weight.dtype, 0))
    return nn.Linear.forward(layer, input)


def _int8_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight: Any = layer.weight
    codes, scales = weight.qdata, weight.scale
    if not (_is_dense(codes) and input.dtype in INT8_INPUTS):
        return nn.Linear.forward(layer, input)
    if scales.dtype is not torch.float32 or scales.numel() == 1 or not scales.is_contiguous():
        scales = scales.float().expand(codes.shape[0], 1).contiguous()
    return _multiply(layer, input, codes, scales, inf)


def _is_dense(weight: Tensor) -> bool:
    return (
        type(weight) in REAL_TYPES
        and weight.is_cpu
        and weight.layout is torch.strided
        and weight.dim() == 2
        and weight.is_contiguous()
    )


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


class _Forwards:
    """Engines in several threads may share a model, so the last to leave takes a `forward` away.

    Each is a bound method: `torch.compile` would trace a closure again for every engine.
    """

    def __init__(self, floats: list[nn.Linear], int8s: list[nn.Linear]) -> None:
        self._layers = floats + int8s
        self._floats = [(layer, MethodType(_float_forward, layer)) for layer in floats]
        self._int8s = [(layer, MethodType(_int8_forward, layer), layer.weight) for layer in int8s]

    def __enter__(self) -> None:
        with _lock:
            _users.update(self._layers)
            for layer, forward in self._floats:
                vars(layer).setdefault("forward", forward)
            for layer, forward, weight in self._int8s:
                if layer.weight is weight:
                    vars(layer).setdefault("forward", forward)
        _thread.passes += 1

    def __exit__(self, *_: object) -> None:
        _thread.passes -= 1
        with _lock:
            for layer in self._layers:
                if (users := _users.pop(layer)) > 1:
                    _users[layer] = users - 1
                elif getattr(layer.forward, "__func__", None) in (_float_forward, _int8_forward):
                    del vars(layer)["forward"]


def few_row_matmuls(model: nn.Module) -> AbstractContextManager[object]:
    """A context, which can be entered again and again, for calls of `model` without gradients.

    It serves each `nn.Linear` on the CPU that has no `forward` but torch's. Calls from other
    threads and under autocast stay with torch.
    """
    layers = [
        layer
        for layer in model.modules()
        if HAS_NATIVE and isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
    ]
    floats = [x for x in layers if _is_dense(x.weight) and _MOST_ROWS.get(x.weight.dtype)]
    int8s = [x for x in layers if _is_int8(x.weight)]
    if int8s or any(x.weight.numel() >= LEAST_WEIGHTS for x in floats):
        return _Forwards(floats, int8s)
    return nullcontext()
