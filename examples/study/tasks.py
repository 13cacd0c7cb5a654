"""Two generated tasks whose instances need different amounts of work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    tokens: Tensor  # [rows, length]
    targets: Tensor  # [rows, length]
    difficulty: Tensor  # [rows]. For reports only: the model never sees it.

    def split(self, rows: int) -> list["Batch"]:
        return [Batch(*parts) for parts in zip(*(x.split(rows) for x in self), strict=True)]


Sampler = Callable[[int, torch.Generator | None], Batch]


@dataclass(frozen=True)
class Task:
    sample: Sampler
    symbols: int
    classes: int
    difficulty: str
    # What is known to train on it.
    pointer: bool
    rounds: int
    steps: int
    batch_rows: int
    learning_rate: float
    sample_longer: Sampler | None = None
    """Instances longer than any in training."""


PARITY_LENGTH, RESET = 24, 2
SET_LENGTH, PADDING = 12, 16  # The symbols are those below PADDING.


def sample_parity(rows: int, generator: torch.Generator | None = None) -> Batch:
    """Bits with a reset at a regular period. The target is the parity since the last reset."""
    position = torch.arange(PARITY_LENGTH)
    period = torch.randint(2, PARITY_LENGTH + 1, (rows, 1), generator=generator)
    is_reset = position % period == 0
    bits = torch.randint(2, (rows, PARITY_LENGTH), generator=generator)
    total = bits.cumsum(1)
    targets = (total - total.gather(1, position - position % period)) % 2
    return Batch(bits.masked_fill(is_reset, RESET), targets, period[:, 0])


def sample_unique_set(
    rows: int,
    generator: torch.Generator | None = None,
    shortest: int = 2,
    longest: int = SET_LENGTH,
) -> Batch:
    """Padded symbols. The target is the distinct ones in order of first appearance, padded."""
    length = torch.randint(shortest, longest + 1, (rows, 1), generator=generator)
    tokens = torch.randint(PADDING, (rows, longest), generator=generator)
    tokens.masked_fill_(torch.arange(longest) >= length, PADDING)
    is_repeat = (tokens[:, :, None] == tokens[:, None, :]).tril(-1).any(-1)
    order = is_repeat.sort(dim=1, stable=True).indices
    return Batch(tokens, tokens.masked_fill(is_repeat, PADDING).gather(1, order), length[:, 0])


TASKS = {
    "parity": Task(
        sample_parity,
        3,
        2,
        "reset period",
        pointer=False,
        rounds=12,
        steps=800,
        batch_rows=32,
        learning_rate=5e-3,
    ),
    "unique-set": Task(
        sample_unique_set,
        PADDING + 1,
        PADDING + 1,
        "length",
        pointer=True,
        rounds=12,
        steps=1000,
        batch_rows=32,
        learning_rate=1e-2,
        sample_longer=partial(sample_unique_set, shortest=SET_LENGTH + 1, longest=4 * SET_LENGTH),
    ),
}
