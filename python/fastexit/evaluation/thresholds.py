"""Policies with one setting, each rewritten as "stop at the first key that is at most a limit".

A round's key does not depend on the setting, so one pass over the signals answers for every
setting. Keys and limits repeat the policy's own rounding: a sweep agrees with `decide` on ties too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import copysign, inf
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastexit import policies
from fastexit._core.checks import result_dtype
from fastexit._core.signals import Signals, read_gate, recorded_like
from fastexit.ops.halt import halt
from fastexit.policies import Act, CdfThreshold, FixedDepth, GateAbove, Patience, Policy
from fastexit.policies.comparisons import ScoreAtLeast, SignalThreshold
from fastexit.policies.gates import gate_keywords

BELOW_ONE = 1 - 2**-53


def _next(values: Tensor, toward: float) -> Tensor:
    """The neighbour toward an infinity. Where subnormals are flushed, it is not one of them."""
    following, tiny = values.nextafter(values.new_tensor(toward)), torch.finfo(values.dtype).tiny
    if values.new_tensor(tiny) / 2 > 0:
        return following
    beyond = (values == 0).to(values.dtype) * copysign(tiny, toward)
    return torch.where(following.abs() < tiny, beyond, following)


class ThresholdRule(ABC):
    """A higher limit stops rows sooner. A NaN key never stops one."""

    _example: ClassVar[float] = 1
    is_count: ClassVar[bool] = False

    def __init__(self, kind: Callable[..., Policy], min_rounds: int, signals: Signals) -> None:
        self.probe: Any = make_policy(kind, self._example, min_rounds)
        self.rounds = recorded_like(signals).shape[-1]
        self.first_index = min_rounds - 1

    @abstractmethod
    def keys(self, signals: Signals) -> Tensor:
        """[rows, rounds - 1]: the last round stops whatever the setting."""

    @abstractmethod
    def ends(self) -> tuple[float, float]:
        """The most cautious setting, and the most eager."""

    @abstractmethod
    def limits(self, settings: Tensor, dtype: torch.dtype) -> Tensor:
        """The limit of each float64 setting, for keys of `dtype`."""

    @abstractmethod
    def settings(self, limits: Tensor) -> Tensor:
        """The inverse of `limits` in float64, as nearly as rounding allows."""


class SignalRule(ThresholdRule):
    def __init__(self, kind: Callable[..., Policy], min_rounds: int, signals: Signals) -> None:
        super().__init__(kind, min_rounds, signals)
        test = type(self.probe)._test
        self.first_index = self.probe._first_index
        self.sign, self.is_strict = 1 if test is torch.lt else -1, test is not torch.ge
        self.on_logits = kind is GateAbove and signals.gate_logits is not None
        # A threshold is finite. Only a score has no scale, and may lie past float32's range.
        dtype = self.keys(signals[:0]).dtype if kind is ScoreAtLeast else torch.float32
        self.largest = torch.finfo(dtype).max

    def keys(self, signals: Signals) -> Tensor:
        values: Tensor = self.probe._recorded(signals)[:, :-1]
        return values if self.sign == 1 else -values

    def ends(self) -> tuple[float, float]:
        low, high = map(float, self.probe._interval[1:-1].split(","))
        low, high = max(low, -self.largest), min(high, self.largest)
        return (low, high) if self.sign == 1 else (high, low)

    def limits(self, settings: Tensor, dtype: torch.dtype) -> Tensor:
        compared = settings.log() - (-settings).log1p() if self.on_logits else settings
        limits = (self.sign * compared).to(dtype)
        # Nothing is below -inf, and NaN is the one limit that no key meets.
        strict = torch.where(limits == -inf, torch.nan, _next(limits, -inf))
        return strict if self.is_strict else limits

    def settings(self, limits: Tensor) -> Tensor:
        compared = self.sign * (_next(limits, inf) if self.is_strict else limits).double()
        if not self.on_logits:
            return compared
        # 0 and 1 stand for infinite logits, which no finite one may round to.
        return compared.sigmoid().clamp_(torch.finfo(torch.float64).tiny, BELOW_ONE)


class MassRule(ThresholdRule):
    """The halting kernel's rules: a round with mass fires when little enough is left."""

    def _keys(self, signals: Signals, left: Tensor) -> Tensor:
        gates, logits = read_gate(signals, self.probe)
        if not logits:
            # The least limit for which the rounded sum `limit + slack` reaches `left`.
            number = torch.arange(1, gates.shape[-1], dtype=left.dtype, device=left.device)
            slack = number * torch.finfo(left.dtype).eps
            least = (left - slack) - (left - _next(left, -inf)) / 2
            left = torch.where(least + slack < left, _next(least, inf), least)
        return left.masked_fill(gates[:, :-1] == (-inf if logits else 0), torch.nan)


class CdfRule(MassRule):
    def keys(self, signals: Signals) -> Tensor:
        gates, logits = read_gate(signals, self.probe)
        reach = halt(**gate_keywords(signals, self.probe.min_rounds, self.probe)).reach
        # A threshold of 1 has the limit 0, which only a certain stop meets.
        tiny = torch.finfo(reach.dtype).tiny
        if logits and gates.sum().isfinite():
            return reach.clamp_(min=tiny)[:, 1:]
        is_certain = (gates[:, :-1] == (inf if logits else 1)) & (reach[:, 1:] == 0)
        return self._keys(signals, reach[:, 1:]).clamp_(min=tiny).masked_fill_(is_certain, 0)

    def ends(self) -> tuple[float, float]:
        return 1.0, 2**-54  # 1 minus that rounds to 1, as it does for any lower threshold.

    def limits(self, settings: Tensor, dtype: torch.dtype) -> Tensor:
        return (1 - settings).to(dtype)

    def settings(self, limits: Tensor) -> Tensor:
        return (1 - limits.double()).masked_fill_(limits < 2**-53, BELOW_ONE)


class ActRule(MassRule):
    _example = 0

    def keys(self, signals: Signals) -> Tensor:
        gates, _ = read_gate(signals, self.probe)
        left = gates.new_empty(gates[:, :-1].shape, dtype=result_dtype(gates.dtype))
        memory = self.probe.start(len(gates), gates.device)
        for k in range(left.shape[-1]):
            memory, _ = self.probe.step(memory, signals[:, k], k)
            remainder, stop_chance = memory.to(left.dtype).unbind(-1)
            left[:, k] = remainder - stop_chance
        return self._keys(signals, left)

    def ends(self) -> tuple[float, float]:
        return 0.0, BELOW_ONE

    def limits(self, settings: Tensor, dtype: torch.dtype) -> Tensor:
        return settings.to(dtype)

    def settings(self, limits: Tensor) -> Tensor:
        return limits.double()


class CountRule(ThresholdRule):
    is_count = True

    def keys(self, signals: Signals) -> Tensor:
        like = recorded_like(signals)
        if isinstance(self.probe, Patience):
            counts = self.probe._recorded(signals)
        else:
            counts = torch.arange(1, like.shape[-1] + 1, device=like.device).expand(like.shape)
        return -counts[:, :-1].float()

    def ends(self) -> tuple[float, float]:
        return self.rounds, 1

    def limits(self, settings: Tensor, dtype: torch.dtype) -> Tensor:
        return -settings.to(dtype)

    def settings(self, limits: Tensor) -> Tensor:
        return -limits.double().floor()


def make_policy(kind: Callable[..., Policy], setting: Any, min_rounds: int) -> Policy:
    if kind is not FixedDepth:
        return kind(setting, min_rounds=min_rounds)
    if min_rounds != 1:
        raise TypeError(f"FixedDepth takes no min_rounds, got {min_rounds}")
    return kind(setting)


def rule_for(kind: Any, min_rounds: int, signals: Signals) -> ThresholdRule:
    rules: dict[type, type[ThresholdRule]] = {CdfThreshold: CdfRule, Act: ActRule}
    rules |= {FixedDepth: CountRule, Patience: CountRule}
    for name in policies.__all__:
        found = getattr(policies, name)
        if isinstance(found, type) and issubclass(found, SignalThreshold):
            rules[found] = SignalRule
    if not isinstance(kind, type) or kind not in rules:
        raise TypeError(
            f"kind must be a policy class with one setting, one of "
            f"{', '.join(sorted(one.__name__ for one in rules))}; "
            f"got {kind.__name__ if isinstance(kind, type) else f'the instance {kind!r:.60}'}"
        )
    return rules[kind](kind, min_rounds, signals)
