"""Views that hold a tensor's values in another layout, with NaN in the gaps."""

from math import nan

import torch


def _inside(tensor, shape, view):
    result = view(torch.full(shape, nan, dtype=tensor.dtype, device=tensor.device))
    return result.copy_(tensor)


def offset(tensor):
    """No row is aligned."""
    return _inside(tensor, [tensor.numel() + 1], lambda x: x[1:].view(tensor.shape))


def padded(tensor):
    """Each axis is a slice of a longer one, so no two axes merge."""
    inner = tuple(slice(1, None) for _ in tensor.shape)
    return _inside(tensor, [size + 1 for size in tensor.shape], lambda x: x[inner])


def reversed_rows(tensor):
    """The leading axes lie in memory in reverse order."""
    order = [*reversed(range(tensor.dim() - 1)), tensor.dim() - 1]
    return tensor.permute(order).contiguous().permute(order)


def second_last_first(tensor):
    """What torch.stack gives."""
    return tensor.movedim(-2, 0).contiguous().movedim(0, -2)


def strided_last(tensor):
    return _inside(tensor, [*tensor.shape, 2], lambda x: x[..., 0])


LAYOUTS = [offset, padded, reversed_rows, second_last_first, strided_last]
