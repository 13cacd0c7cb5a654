"""Allocates a call's outputs quickly. On a decoding batch, that takes longer than its kernel."""

from collections.abc import Callable, Hashable
from itertools import starmap
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastexit._core import torch_internals
from fastexit.ops.build import ADVISES_HUGE_PAGES

if ADVISES_HUGE_PAGES:
    from fastexit import _native

_Result = TypeVar("_Result")
_MAX_LAYOUTS = 1024
# Smaller buffers mostly reuse memory that the allocator has already touched.
_HUGE_PAGE_ELEMENTS = 1 << 20
REAL_TYPES = (Tensor, torch.nn.Parameter)


def empty_beside(like: Tensor) -> torch_internals.Empty:
    """Allocates on the device of this real tensor, until the current device changes."""
    if like.is_cpu:
        return torch_internals.empty_on_cpu
    if like.is_cuda and like.get_device() == torch.cuda.current_device():
        return torch_internals.empty_on_cuda
    return torch_internals.public_empty(like.device)


def by_layout(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches `function(tensor, *options)`, which reads only the shape, strides and dtype."""
    cache: dict[Hashable, _Result] = {}

    def cached(tensor: Tensor, *options: Hashable) -> _Result:
        key = tensor.shape, tensor.stride(), tensor.dtype, options
        if (result := cache.get(key)) is None:
            if len(cache) >= _MAX_LAYOUTS:
                cache.clear()
            result = cache[key] = function(tensor, *options)
        return result

    return cached


def quickly(allocate: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Caches the shapes, strides and dtypes that `allocate(tensor, *options)` gives real tensors.

    Later calls then allocate directly. `allocate` must read no more than `by_layout` allows.
    """

    @by_layout
    def specs_for(*args: Any) -> tuple[list[Any], list[int]]:
        outputs = allocate(*args)
        large = [k for k, x in enumerate(outputs) if x.numel() >= _HUGE_PAGE_ELEMENTS]
        return [(tuple(x.shape), x.stride(), x.dtype) for x in outputs], large

    def allocate_quickly(like: Tensor, *options: Hashable) -> list[Tensor]:
        if type(like) not in REAL_TYPES:
            return allocate(like, *options)
        specs, large = specs_for(like, *options)
        outputs = list(starmap(empty_beside(like), specs))
        if large and ADVISES_HUGE_PAGES and like.is_cpu:
            for k in large:
                _native.prefer_huge_pages(outputs[k].data_ptr(), outputs[k].nbytes)
        return outputs

    return allocate_quickly


def is_rounds_first(tensor: Tensor, dim: int = -1) -> bool:
    return not tensor.movedim(dim, -1).is_contiguous() and tensor.movedim(dim, 0).is_contiguous()


def empty_per_round(like: Tensor, dtype: torch.dtype, dim: int = -1) -> Tensor:
    """In memory, the rounds axis `dim` comes first if it does in `like`, and otherwise last."""
    rows = list(range(like.dim()))
    rounds = rows.pop(dim)
    order = [rounds, *rows] if is_rounds_first(like, dim) else [*rows, rounds]
    # Not as a view, which autograd would not let the caller change in place.
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


@quickly
def empty_gradient(like: Tensor, dim: int) -> list[Tensor]:
    return [empty_per_round(like, like.dtype, dim)]
