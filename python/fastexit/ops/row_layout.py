"""Describes tensors to the kernels as rows behind strided axes, to avoid a copy."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.ops.launch import DTYPE_CODES

LEVELS = 3


class RowLayout(NamedTuple):
    shape: tuple[int, ...]
    """The native `RowShape`."""
    rows: list[tuple[int, ...]]
    """The native `Rows` of each tensor."""
    tensors: Sequence[Tensor]
    """The tensors or their copies, which must outlive the launch."""


def _merge_axes(rows: torch.Size, strides: list[tuple[int, ...]]) -> list[list[int]]:
    """[size, last axis] for each run of axes that every tensor steps through evenly."""
    levels: list[list[int]] = []
    for axis, size in enumerate(rows):
        if size == 1:
            continue
        if levels and all(each[levels[-1][1]] == each[axis] * size for each in strides):
            levels[-1] = [levels[-1][0] * size, axis]
        else:
            levels.append([size, axis])
    return levels


def lay_out(
    rows: torch.Size, inputs: Sequence[Tensor], outputs: Sequence[Tensor] = ()
) -> RowLayout:
    """For tensors of one dtype and row length whose first axes are `rows`.

    An input is copied if its last axis is strided, or if the rows take too many strides to reach.
    Outputs must have dense rows that are evenly spaced.
    """
    first = inputs[0]
    length, itemsize, count = first.shape[-1], first.itemsize, prod(rows)
    dtype = DTYPE_CODES[first.dtype]
    tensors = [*inputs, *outputs]
    if all(map(Tensor.is_contiguous, tensors)):
        described: list[tuple[int, ...]] = [
            (x.data_ptr(), 0, 0, x.nbytes // count) for x in tensors
        ]
        return RowLayout((dtype, count, 1, count, length), described, tensors)

    tensors = [x if x.stride(-1) == 1 or length == 1 else x.contiguous() for x in tensors]
    strides = [x.stride() for x in tensors]
    levels = _merge_axes(rows, strides)
    if len(levels) > LEVELS:
        return lay_out(rows, [x.contiguous() for x in tensors[: len(inputs)]], outputs)
    unused = LEVELS - len(levels)
    _, middle, inner = *[1] * unused, *(size for size, _ in levels)
    described = [
        (x.data_ptr(), *[0] * unused, *(each[axis] * itemsize for _, axis in levels))
        for x, each in zip(tensors, strides, strict=True)
    ]
    return RowLayout((dtype, count, middle, inner, length), described, tensors)


def describe_matrix(tensor: Tensor) -> tuple[object, Tensor]:
    """The native `Matrix` [rows, rounds], and the tensor that must outlive the launch.

    That is a copy only if the rows are not evenly spaced. No view is made, since one costs more
    than a small kernel does.
    """
    shape = tensor.shape
    strides = None if tensor.is_contiguous() else _matrix_strides(shape, tensor.stride())
    if strides is None:
        tensor, strides = tensor.contiguous(), (shape[-1], 1)
    return (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *strides), tensor


@lru_cache(maxsize=1024)
def _matrix_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, int] | None:
    levels = _merge_axes(shape[:-1], [strides])
    if len(levels) > 1:
        return None
    return strides[levels[0][1]] if levels else shape[-1] * strides[-1], strides[-1]
