"""The steps of a decoding pass, each as one call of a CPU kernel, checked in C++.

Autograd and the dispatcher do not see these calls, so they are made only within a pass. Anywhere
else, and for any input that a kernel does not take, each function runs plain torch or the op.
"""

from threading import local
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from fastexit._core.torch_internals import count_dispatch_modes, empty_on_cpu
from fastexit.ops import decode
from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.build import HAS_NATIVE
from fastexit.reference import decode as reference

if HAS_NATIVE:
    from fastexit import _native

    _FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
    direct = _native.Direct(
        REAL_TYPES,
        (*_FLOATS, torch.int8, torch.int32, torch.int64),
        empty_on_cpu,
        torch.get_num_threads,
    )


class _Thread(local):
    passes = 0
    """How many it is inside."""
    is_watched = False
    """Whether a profiler or a tracer was active when the latest began."""


thread = _Thread()


def is_on() -> bool:
    return not (
        is_compiling()
        or not thread.passes
        or is_grad_enabled()
        or is_autocast_enabled("cpu")
        or count_dispatch_modes()
    )


def may_skip_op() -> bool:
    """A profiler or a mode gets to see the matmuls and attention, as ops with the same results."""
    return is_on() and not (thread.is_watched or has_torch_function_unary(None))


def rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float | None) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    if is_on() and eps is not None and (output := direct.rms_norm(x, weight, eps)) is not None:
        return output
    return functional.rms_norm(x, list(shape), weight, eps)


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if is_on() and (output := direct.rotate(heads, cos, signed_sin)) is not None:
        return output
    return reference.rotate(heads, cos, signed_sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if is_on() and (output := direct.swiglu(gate, up)) is not None:
        return output
    return reference.swiglu(gate, up)


def cached_attention(*call: Any) -> Tensor:
    output = direct.attend(*call) if may_skip_op() else None
    return decode.cached_attention(*call) if output is None else output


def sample(logits: Tensor, keys: Tensor, temperature: float) -> Tensor | None:
    """`Sampling.choose` without cuts, or None where the kernel does not serve."""
    least = torch.finfo(torch.float32).tiny
    return direct.sample(logits, keys, max(temperature, least)) if is_on() else None
