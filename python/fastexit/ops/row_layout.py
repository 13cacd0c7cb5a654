"""Describes tensors to the kernels as rows behind strided axes, to avoid a copy."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from fastexit._core.checks import FLOAT_DTYPES
from fastexit.ops.allocation import by_layout
from fastexit.ops.launch import Struct

DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOAT_DTYPES}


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
) -> tuple[Struct, list[Struct]]:
    """The `RowShape` and each one's `Rows`, for tensors of one dtype and row length whose first
    axes are `rows`.

    An input is copied if its last axis is strided, or if the rows take too many strides to reach.
    Outputs must have dense rows that are evenly spaced.
    """
    tensors, first, count = [*inputs, *outputs], inputs[0], prod(rows)
    length = first.shape[-1]
    if all(map(Tensor.is_contiguous, tensors)):
        middle, inner, steps = 1, count, [[0, 0, x.nbytes // count] for x in tensors]
    else:
        tensors = [x if x.stride(-1) == 1 or length == 1 else x.contiguous() for x in tensors]
        strides, itemsize = [x.stride() for x in tensors], first.itemsize
        levels = _merge_axes(rows, strides)
        if (unused := 3 - len(levels)) < 0:
            return lay_out(rows, [x.contiguous() for x in tensors[: len(inputs)]], outputs)
        _, middle, inner = [1] * unused + [size for size, _ in levels]
        steps = [[0] * unused + [each[axis] * itemsize for _, axis in levels] for each in strides]
    dtype = DTYPE_NAMES[first.dtype]
    return {"dtype": dtype, "rows": count, "middle": middle, "inner": inner, "length": length}, [
        {"data": x, "outer_stride": a, "middle_stride": b, "inner_stride": c}
        for x, (a, b, c) in zip(tensors, steps, strict=True)
    ]


def as_matrix(tensor: Tensor, dim: int = -1) -> Struct:
    """The `Matrix` [rows, rounds], of a copy only if the rows are not evenly spaced.

    No view is made, since one costs more than a small kernel does.
    """
    if layout := _matrix_layout(tensor, dim):
        return {"data": tensor, **layout}
    return as_matrix(tensor.movedim(dim, -1).contiguous())


@by_layout
def _matrix_layout(tensor: Tensor, dim: int) -> Struct:
    """Empty if there is none."""
    tensor = tensor.movedim(dim, -1)
    strides = tensor.stride()
    levels = _merge_axes(tensor.shape[:-1], [strides])
    if len(levels) > 1:
        return {}
    step = strides[-1] if tensor.shape[-1] > 1 else 1
    row_stride = strides[levels[0][1]] if levels else tensor.shape[-1] * step
    return {"dtype": DTYPE_NAMES[tensor.dtype], "row_stride": row_stride, "round_stride": step}


def as_column(tensor: Tensor | None, rows: Sequence[int]) -> Struct | None:
    """The `Column`: one float32 or float64 value a row."""
    if tensor is None:
        return None
    if tensor.itemsize < 4:
        tensor = tensor.float()
    stride = int(tensor.numel() > 1)
    if stride and (tensor.shape != rows or not tensor.is_contiguous()):
        tensor = tensor.expand(rows).reshape(-1)
        (stride,) = tensor.stride()
    return {"data": tensor, "dtype": DTYPE_NAMES[tensor.dtype], "stride": stride}
