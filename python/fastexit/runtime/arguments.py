"""Checks of the arguments that the loops, caches and routers share."""

from collections.abc import Sequence
from typing import Literal

from fastexit._core.checks import as_int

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
