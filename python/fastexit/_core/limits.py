"""Sizes that only a mistake exceeds. Building anything larger would take hours, or all memory."""

from fastexit._core.checks import as_int

MAX_LAYERS = 4096
MAX_SIZE = 2**24  # Of any one axis: a vocabulary, a width, a batch.
MAX_WEIGHTS = 2**42
MAX_CACHE_BYTES = 2**40


def as_size(name: str, value: object, most: float = MAX_SIZE, least: int = 1) -> int:
    size = as_int(name, value)
    if size < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    if size > most:
        raise ValueError(f"{name} must be at most {most}, got {size}")
    return size
