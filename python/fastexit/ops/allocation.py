"""Allocates a call's outputs quickly. On a decoding batch, that takes longer than its kernel."""

from collections.abc import Callable, Hashable
from itertools import starmap
from typing import TypeVar

import torch
from torch import Tensor

_Variant = TypeVar("_Variant", bound=Hashable)
# (shape, strides, dtype) -> tensor
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_MOST_OUTLINES = 1024
# What torch.compile's own code allocates with. They skip the dispatcher and its argument parser.
_empty_on_cpu: Empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_cuda: Empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def empty_beside(like: Tensor) -> Empty:
    """Allocates on the device of this real tensor, until the current device changes."""
    if not torch._C._get_deterministic_algorithms():  # That mode fills new memory with NaN.
        if like.is_cpu:
            return _empty_on_cpu
        if like.get_device() == torch._C._cuda_getDevice():
            return _empty_on_cuda
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def remembering(
    allocate: Callable[[Tensor, _Variant], list[Tensor]],
) -> Callable[[Tensor, _Variant], list[Tensor]]:
    """`allocate` for real tensors, which repeats its earlier answers' shapes, strides and dtypes.

    Those must follow from the tensor's own and from the variant.
    """
    outlines: dict[Hashable, list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]] = {}

    def allocate_quickly(like: Tensor, variant: _Variant) -> list[Tensor]:
        key = like.shape, like.stride(), like.dtype, variant
        if known := outlines.get(key):
            return list(starmap(empty_beside(like), known))
        outputs = allocate(like, variant)
        if len(outlines) >= _MOST_OUTLINES:
            outlines.clear()
        outlines[key] = [(tuple(x.shape), x.stride(), x.dtype) for x in outputs]
        return outputs

    return allocate_quickly
