"""Checks of the arguments that the loops, caches and routers share."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_int, as_tensor, check_device, check_dtype

Shapes = Literal["compact", "masked"] | Sequence[int]


def as_count(name: str, value: object, least: int = 1) -> int:
    count = as_int(name, value)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def as_sizes(shapes: Shapes) -> list[int]:
    """The batch sizes that `shapes` lists, rising."""
    if shapes in ("compact", "masked"):
        return []
    if isinstance(shapes, str) or not isinstance(shapes, Sequence) or not shapes:
        raise ValueError(
            f"shapes must be 'compact', 'masked' or a list of batch sizes, got {shapes!r}"
        )
    return sorted(as_count("each size in shapes", size) for size in shapes)


def fitting_size(sizes: Sequence[int], rows: int) -> int:
    for size in sizes:
        if size >= rows:
            return size
    raise ValueError(f"shapes must have a size for {rows} rows, but its largest is {sizes[-1]}")


def as_token_mask(name: str, mask: Tensor | None, tokens: Tensor) -> Tensor:
    """Which of `tokens`, [batch, tokens, ...], are real."""
    shape = tokens.shape[:2]
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=tokens.device)
    # An additive float mask has zeros at the real tokens, and would be read upside down.
    check_dtype(name, as_tensor(name, mask), (torch.bool, *INTEGER_DTYPES))
    check_device(name, mask, tokens.device)
    if mask.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(mask.shape)}")
    return mask.bool()
