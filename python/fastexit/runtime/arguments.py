"""Checks of the arguments that the loops, caches and routers share."""

from collections.abc import Sequence
from math import inf
from typing import Literal

from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import as_size

Shapes = Literal["compact", "masked"] | Sequence[int]


def as_count(name: str, value: object, least: int = 1) -> int:
    return as_size(name, value, inf, least)


def as_rounds(name: str, value: object) -> int:
    return as_size(name, value, MAX_ROUNDS)


def as_sizes(shapes: Shapes) -> list[int]:
    """The batch sizes that `shapes` lists, rising."""
    if isinstance(shapes, str) and shapes in ("compact", "masked"):
        return []
    if isinstance(shapes, str) or not isinstance(shapes, Sequence) or not shapes:
        raise ValueError(
            f"shapes must be 'compact', 'masked' or a list of batch sizes, got {shapes!r}"
        )
    as_size("the number of sizes in shapes", len(shapes))  # A range takes no memory until read.
    return sorted(as_size("each size in shapes", size) for size in shapes)


def fitting_size(sizes: Sequence[int], rows: int) -> int:
    for size in sizes:
        if size >= rows:
            return size
    raise ValueError(f"shapes must have a size for {rows} rows, but its largest is {sizes[-1]}")
