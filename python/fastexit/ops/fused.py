"""The steps of a decoding pass, each as one call of a kernel, checked in C++.

Autograd and the dispatcher do not see these calls, so they are made only within a pass. Anywhere
else, and for any input that a kernel does not take, each function runs plain torch or the op.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from threading import local
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from fastexit._core import torch_internals
from fastexit._core.torch_internals import count_dispatch_modes
from fastexit.ops import decode
from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.build import HAS_NATIVE
from fastexit.reference import decode as reference

if HAS_NATIVE:
    from fastexit import _native

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_DTYPES = *_FLOATS, torch.int8, torch.int32, torch.int64


class _Thread(local):
    direct: "_native.Direct"
    device_type = ""
    """Of the pass that it is in. Empty outside any."""
    is_watched = False
    """Whether a profiler or a tracer was active when that pass began."""


thread = _Thread()


@cache
def _direct_on(device: torch.device) -> "_native.Direct":
    index, empty = -1, torch_internals.empty_on_cpu
    context: Callable[[], int] = torch.get_num_threads
    if device.type == "cuda":
        index, empty = device.index, torch_internals.empty_on_cuda
        context = partial(torch_internals.current_stream, index)
    return _native.Direct(REAL_TYPES, _DTYPES, device, index, empty, context)


@contextmanager
def in_a_pass(device: torch.device) -> Iterator[None]:
    """Turns the kernels on, for this thread and the tensors on `device`."""
    own = vars(thread)
    before = own.copy()
    is_watched = not torch_internals.dispatcher_is_idle()
    own.update(direct=_direct_on(device), device_type=device.type, is_watched=is_watched)
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    finally:
        own.clear()
        own.update(before)


def is_on() -> bool:
    return not (
        is_compiling()
        or not thread.device_type
        or is_grad_enabled()
        or is_autocast_enabled(thread.device_type)
        or count_dispatch_modes()
    )


def may_skip_op() -> bool:
    """A profiler or a mode gets to see the matmuls and attention, as ops with the same results."""
    return is_on() and not (thread.is_watched or has_torch_function_unary(None))


def rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float | None) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    output = thread.direct.rms_norm(x, weight, eps) if is_on() and eps is not None else None
    return functional.rms_norm(x, list(shape), weight, eps) if output is None else output


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if is_on() and (output := thread.direct.rotate(heads, cos, signed_sin)) is not None:
        return output
    return reference.rotate(heads, cos, signed_sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if is_on() and (output := thread.direct.swiglu(gate, up)) is not None:
        return output
    return reference.swiglu(gate, up)


def cached_attention(*call: Any) -> Tensor:
    output = thread.direct.attend(*call) if may_skip_op() else None
    return decode.cached_attention(*call) if output is None else output


def sample(logits: Tensor, keys: Tensor, temperature: float) -> Tensor | None:
    """`Sampling.choose` without cuts, or None where the kernel does not serve."""
    least = torch.finfo(torch.float32).tiny
    return thread.direct.sample(logits, keys, max(temperature, least)) if is_on() else None
