"""Policies that are one comparison of a signal with a threshold."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, log, log1p
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, check_dtype, result_dtype
from fastexit._core.gates import Gates, check_gate_values
from fastexit._core.signals import GATE, Signals, check_signals, read, read_gate
from fastexit.ops.gate_round import memory_dtype
from fastexit.ops.sharding import is_dtensor
from fastexit.policies.base import (
    Adaptive,
    Device,
    agrees_with_step,
    check_one_round,
    first_exit,
    not_before,
    pure,
)
from fastexit.policies.json_format import savable
from fastexit.policies.sharded import on_local_rows, refuse_dtensors


def widened(name: str, values: Tensor) -> Tensor:
    """torch would round the threshold to a 16-bit signal's own precision."""
    if values.dtype is torch.float32:
        return values
    check_dtype(name, values)
    return values.to(result_dtype(values.dtype))


@dataclass(frozen=True, repr=False)
class SignalThreshold(Adaptive):
    """Stops when `_test(signal, threshold)` holds. A subclass names the signal and the test."""

    threshold: float

    _signal: ClassVar[str]
    _test: ClassVar[Callable[..., Tensor]] = torch.lt
    _interval: ClassVar[str] = "[0, inf)"
    _needs_previous: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("threshold", self._interval)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({self._signal})

    @property
    def _first_index(self) -> int:
        return max(self.min_rounds - 1, int(self._needs_previous))

    def _read(self, signals: Signals) -> Tensor:
        return widened(self._signal, read(signals, self._signal, self))

    def _recorded(self, signals: Signals) -> Tensor:
        """What is compared in each round."""
        return self._read(signals)

    def _limit(self, signals: Signals) -> float:
        """What it is compared with."""
        return self.threshold

    def _stop(self, values: Tensor, signals: Signals, round_index: int | Tensor) -> Tensor:
        fires = type(self)._test(values, self._limit(signals))
        return not_before(self._first_index, fires, round_index)

    def start(self, rows: int, device: Device = None) -> Any:
        return ()

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        values = self._read(signals)
        check_one_round(self._signal, values, round_index, memory)
        return memory, self._stop(values, signals, round_index)

    @agrees_with_step
    @on_local_rows
    def decide(self, signals: Signals) -> Tensor:
        fires = type(self)._test(self._recorded(signals), self._limit(signals))
        return first_exit(self._first_index, fires)


class ChangeThreshold(SignalThreshold):
    """For a signal that compares a round with the one before, which the first may leave out."""

    _needs_previous = True
    decide = SignalThreshold.decide

    def start(self, rows: int, device: Device = None) -> Any:
        return torch.zeros(rows, dtype=torch.bool, device=device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        if not isinstance(round_index, Tensor) and round_index == 0:
            return memory, torch.zeros_like(memory)
        return super().step(memory, signals, round_index)


@savable
class EntropyBelow(SignalThreshold):
    """Stops when the readout's entropy, in nats, is below `threshold`.

    >>> EntropyBelow(0.3).decide(Signals(entropy=torch.tensor([[0.9, 0.2, 0.1], [0.9, 0.8, 0.7]])))
    tensor([1, 2])
    """

    _signal = "entropy"


@savable
class ConfidenceAtLeast(SignalThreshold):
    """Stops when the readout's top probability is at least `threshold`."""

    _signal, _test, _interval = "confidence", torch.ge, "[0, 1]"


@savable
class MarginAtLeast(SignalThreshold):
    """Stops when the top probability leads the second by at least `threshold`."""

    _signal, _test, _interval = "margin", torch.ge, "[0, 1]"


@savable
class ScoreAtLeast(SignalThreshold):
    """Stops when `score`, a signal of your own, is at least `threshold`.

    A score that compares a round with the one before may be left out of the first.

    >>> ScoreAtLeast(-1).decide(Signals(score=torch.tensor([-7.0, -0.5, 3.0])))
    tensor(1)
    """

    _signal, _test, _interval = "score", torch.ge, "(-inf, inf)"
    decide = SignalThreshold.decide

    def _read(self, signals: Signals) -> Tensor:
        score = read(signals, "score", self)
        if not score.is_floating_point() and score.dtype in (*INTEGER_DTYPES, torch.bool):
            return score.to(memory_dtype(score.device))  # Such as a count of votes, or a flag.
        return widened("score", score)

    def start(self, rows: int, device: Device = None) -> Any:
        return torch.zeros(rows, dtype=torch.bool, device=device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        is_missing = check_signals(signals).score is None
        if is_missing and not isinstance(round_index, Tensor) and round_index == 0:
            return memory, torch.zeros_like(memory)
        return super().step(memory, signals, round_index)


@savable
class KlBelow(ChangeThreshold):
    """Stops when KL(previous readout || this readout) is below `threshold`."""

    _signal = "kl"


@savable
class DistanceBelow(ChangeThreshold):
    """Stops when the state has moved less than `threshold` in this round."""

    _signal = "distance"


@savable
class RelativeChangeBelow(ChangeThreshold):
    """Stops when the state has moved less than `threshold` times its norm in this round."""

    _signal = "relative_change"


@savable
class CosineAtLeast(ChangeThreshold):
    """Stops when the cosine of this state and the previous one is at least `threshold`."""

    _signal, _test, _interval = "cosine", torch.ge, "[-1, 1]"


@savable
class EntropyChangeBelow(SignalThreshold):
    """Stops when the entropy has changed by less than `threshold`, either way, in this round."""

    _signal, _needs_previous = "entropy", True
    decide = SignalThreshold.decide

    def _recorded(self, signals: Signals) -> Tensor:
        entropy = self._read(signals)
        return entropy.diff(prepend=torch.full_like(entropy[..., :1], torch.nan)).abs()

    def start(self, rows: int, device: Device = None) -> Any:
        device = torch.get_default_device() if device is None else torch.device(device)
        return torch.full((rows,), torch.nan, dtype=memory_dtype(device), device=device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        entropy = self._read(signals).detach()
        if is_dtensor(entropy):
            refuse_dtensors(self)
        check_one_round("entropy", entropy, round_index, memory)
        change = (entropy - memory.to(entropy.dtype)).abs_()
        return entropy.to(memory.dtype, copy=True), self._stop(change, signals, round_index)


def logit(probability: float) -> float:
    if 0 < probability < 1:
        return log(probability) - log1p(-probability)
    return inf if probability else -inf


@savable
@dataclass(frozen=True, repr=False)
class GateAbove(SignalThreshold):
    """Stops when this round's stop chance alone is above `threshold`.

    Logits are compared with the threshold's logit, so a sigmoid's rounding plays no part.
    """

    threshold: float = 0.5

    _signal, _test, _interval = GATE, torch.gt, "[0, 1]"

    def _read(self, signals: Signals) -> Tensor:
        gates, logits = read_gate(signals, self)
        if not logits and gates.is_cpu:
            check_gate_values(Gates(gates, logits, 1, None, None, True))
        return widened("the gate", gates)

    def _limit(self, signals: Signals) -> float:
        return self.threshold if signals.gate_logits is None else logit(self.threshold)
