"""Policies that count: rounds, or repeats of an answer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, check_dtype
from fastexit._core.signals import Signals, read, recorded_like
from fastexit.ops.sharding import is_dtensor
from fastexit.policies.base import (
    Adaptive,
    Configured,
    Device,
    agrees_with_step,
    check_one_round,
    first_exit,
    not_before,
    pure,
)
from fastexit.policies.json_format import savable
from fastexit.policies.sharded import on_local_rows, refuse_dtensors


@savable
@dataclass(frozen=True, repr=False)
class FixedDepth(Configured):
    """Stops every row after `rounds` rounds: the baseline that any other policy has to beat."""

    rounds: int

    needs = frozenset[str]()

    def __post_init__(self) -> None:
        self._check_count("rounds")

    @property
    def depths(self) -> tuple[int, float]:
        is_own_step = type(self).step is not FixedDepth.step or self.has_own_decide
        return super().depths if is_own_step else (self.rounds, self.rounds)

    def start(self, rows: int, device: Device = None) -> Tensor:
        # The signals may be empty, so the memory supplies the number of rows and the device.
        return torch.zeros(rows, dtype=torch.bool, device=device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        check_one_round("memory", memory, round_index)
        if isinstance(round_index, Tensor):
            return memory, round_index >= self.rounds - 1
        done = round_index >= self.rounds - 1
        return memory, torch.ones_like(memory) if done else torch.zeros_like(memory)

    @agrees_with_step
    @on_local_rows
    def decide(self, signals: Signals) -> Tensor:
        like = recorded_like(signals)
        return torch.full(like.shape[:-1], min(self.rounds, like.shape[-1]) - 1, device=like.device)


@savable
@dataclass(frozen=True, repr=False)
class Patience(Adaptive):
    """Stops once the answer has been repeated `repeats` times in a row.

    >>> Patience(2).decide(Signals(answer=torch.tensor([7, 7, 4, 4, 4, 9])))
    tensor(4)
    """

    repeats: int

    needs = frozenset({"answer"})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("repeats")

    def _read(self, signals: Signals) -> Tensor:
        answer = read(signals, "answer", self)
        if answer.dtype is not torch.int64:
            check_dtype("answer", answer, (*INTEGER_DTYPES, torch.bool))
        return answer

    def _recorded(self, signals: Signals) -> Tensor:
        """How often each round's answer has been repeated so far."""
        answer = self._read(signals)
        position = torch.arange(answer.shape[-1], dtype=torch.int32, device=answer.device)
        return position - (position * (answer != answer.roll(1, -1))).cummax(-1).values

    def start(self, rows: int, device: Device = None) -> tuple[Tensor, Tensor]:
        """The last answer, and the number of rounds in a row that gave it."""
        answer = torch.zeros(rows, dtype=torch.int64, device=device)
        return answer, torch.zeros_like(answer)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        answer, (previous, streak) = self._read(signals), memory
        if is_dtensor(answer):
            refuse_dtensors(self)
        check_one_round("answer", answer, round_index, previous)
        streak = (streak * (answer == previous)).add_(1)
        stop = not_before(self.min_rounds - 1, streak > self.repeats, round_index)
        return (answer.to(torch.int64, copy=True), streak), stop

    @agrees_with_step
    @on_local_rows
    def decide(self, signals: Signals) -> Tensor:
        return first_exit(self.min_rounds - 1, self._recorded(signals) >= self.repeats)
