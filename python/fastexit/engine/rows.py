"""Tensors with a row for each token, from one pass to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit.looped.cache import as_indices


def take(tensors: Sequence[Tensor], rows: list[int]) -> list[Tensor]:
    if not tensors or (len(rows) == tensors[0].shape[0] and rows == list(range(len(rows)))):
        return list(tensors)
    index = as_indices(rows, tensors[0].device)
    return [x.index_select(0, index) for x in tensors]


def regroup(old: Sequence[Tensor], fresh: list[Sequence[Tensor]], rows: list[int]) -> list[Tensor]:
    """Each of `rows` is one of `old`, or is negative for the next of the `fresh` groups' rows."""
    parts = [old, *fresh] if max(rows) >= 0 else fresh
    if not parts[0]:
        return []
    if len(parts) == 1 and fresh:
        return list(fresh[0])
    if not fresh:
        return take(old, rows)
    numbers = iter(range(old[0].shape[0] if parts[0] is old else 0, 2**62))
    with without_autocast(parts[0][0]):
        joined = [torch.cat(column) for column in zip(*parts, strict=True)]
    return take(joined, [next(numbers) if row < 0 else row for row in rows])
