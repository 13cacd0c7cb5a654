"""Selectors that look at every round before they choose one, and so save nothing."""

from abc import abstractmethod
from math import inf
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastexit._core.signals import GATE, Signals, read, recorded_like
from fastexit.ops.halt import exit_mass
from fastexit.policies.base import Adaptive, Device
from fastexit.policies.comparisons import widened
from fastexit.policies.gates import gate_keywords
from fastexit.policies.json_format import savable
from fastexit.policies.sharded import on_local_rows


class Hindsight(Adaptive):
    """Chooses the first round with the highest score. A row with no score at all takes the last."""

    is_live = False

    @abstractmethod
    def _scores(self, signals: Signals) -> Tensor: ...

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} chooses in hindsight and cannot run live: run every round, "
            "then call its decide on the recorded signals"
        )

    def start(self, rows: int, device: Device = None) -> NoReturn:
        self._refuse()

    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> NoReturn:
        self._refuse()

    @on_local_rows
    def decide(self, signals: Signals) -> Tensor:
        last = recorded_like(signals).shape[-1] - 1
        first = min(self.min_rounds - 1, last)
        scores = self._scores(signals)[..., first:]
        best, index = torch.where(scores.isnan(), -inf, scores).max(-1)
        return torch.where(best == -inf, last, index + first)


@savable
class MostLikelyExit(Hindsight):
    """The mode of the exit distribution.

    >>> MostLikelyExit().decide(Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0])))
    tensor(1)
    """

    needs = frozenset({GATE})

    def _scores(self, signals: Signals) -> Tensor:
        mass = exit_mass(**gate_keywords(signals, self.min_rounds, self))
        # After a NaN gate the mode is unknown.
        return torch.where(mass[..., -1:].isnan(), torch.nan, mass)


@savable
class MostConfident(Hindsight):
    """The round whose readout has the highest top probability."""

    needs = frozenset({"confidence"})

    def _scores(self, signals: Signals) -> Tensor:
        return widened("confidence", read(signals, "confidence", self))
