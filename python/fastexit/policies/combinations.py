"""Policies made of other policies."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastexit._core.signals import Signals
from fastexit.ops.sharding import is_dtensor
from fastexit.policies.base import Device, Policy, agrees_with_step, as_policy, describe, pure
from fastexit.policies.json_format import savable


@dataclass(frozen=True, init=False, repr=False)
class Combination(Policy):
    policies: tuple[Policy, ...]

    _join: ClassVar[Callable[..., Tensor]]

    def __init__(self, *policies: Policy) -> None:
        name = type(self).__name__
        if not policies:
            raise ValueError(f"{name} needs at least one policy, got none")
        members = tuple(as_policy(f"each argument of {name}", policy) for policy in policies)
        for member in members:
            if not member.is_live:
                raise TypeError(f"{name} combines live policies, but {member} chooses in hindsight")
        object.__setattr__(self, "policies", members)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(describe, self.policies))})"

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(name for policy in self.policies for name in policy.needs)

    @property
    def allows_drafts(self) -> bool:
        return super().allows_drafts and all(policy.allows_drafts for policy in self.policies)

    @property
    def calibrated_under(self) -> frozenset[str]:
        return super().calibrated_under.union(*(x.calibrated_under for x in self.policies))

    def for_rule(self, cache_rule: str | None) -> Policy:
        members = tuple(x.for_rule(None) if x.calibrated_under else x for x in self.policies)
        own = super().for_rule(cache_rule)
        object.__setattr__(own, "policies", members)
        return own

    def seeded(self, generator: torch.Generator) -> Policy:
        members = tuple(policy.seeded(generator) for policy in self.policies)
        if all(map(is_, members, self.policies)):
            return self
        own = copy(self)
        object.__setattr__(own, "policies", members)
        return own

    def start(self, rows: int, device: Device = None) -> tuple[Any, ...]:
        return tuple(policy.start(rows, device) for policy in self.policies)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        steps = [
            policy.step(own, signals, round_index)
            for policy, own in zip(self.policies, memory, strict=True)
        ]
        stops = [stop for _, stop in steps]
        for stop in stops[1:]:
            if stop.shape != stops[0].shape:  # Broadcasting would let one value decide every row.
                raise ValueError(
                    f"each policy in {self} must give stop for the same rows, from signals with "
                    f"one value a row, got shapes {[list(x.shape) for x in stops]}"
                )
        return tuple(own for own, _ in steps), reduce(type(self)._join, stops)


@savable
class AnyOf(Combination):
    """Stops at the first round in which one of `policies` does. With `FixedDepth`, a cap."""

    _join = torch.logical_or

    @property
    def has_own_decide(self) -> bool:
        return super().has_own_decide or any(policy.has_own_decide for policy in self.policies)

    @property
    def depths(self) -> tuple[int, float]:
        fewest, most = zip(*(policy.depths for policy in self.policies), strict=True)
        return min(fewest), min(most)

    @agrees_with_step
    def decide(self, signals: Signals) -> Tensor:
        exits = [policy.decide(signals) for policy in self.policies]
        if len(set(map(is_dtensor, exits))) > 1:
            raise TypeError(f"{self} needs its signals all as DTensors or all plain, got a mix")
        return reduce(torch.minimum, exits)


@savable
class AllOf(Combination):
    """Stops at the first round in which all of `policies` say stop together."""

    _join = torch.logical_and

    @property
    def depths(self) -> tuple[int, float]:
        return max(policy.depths[0] for policy in self.policies), inf
