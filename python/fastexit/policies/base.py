"""The protocol of a stopping policy, and what the built-in ones share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, field, fields
from math import inf
from os import PathLike
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from fastexit._core.checks import as_float, as_int, as_tensor, check_dtype
from fastexit._core.files import AnyPath, as_path, replacing
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.signals import Signals, check_needs, present, recorded_like, with_fields
from fastexit.ops.sharding import is_dtensor
from fastexit.policies import json_format
from fastexit.policies.sharded import refuse_dtensors

Device = torch.device | str | None
_Method = TypeVar("_Method", bound=Callable[..., Any])


# These mark methods and not classes, so that a subclass that overrides a method loses its mark.
def pure(step: _Method) -> _Method:
    """Declares that `step` reads only its arguments, and changes nothing."""
    vars(step)["is_pure"] = True
    return step


def agrees_with_step(decide: _Method) -> _Method:
    """Declares that `decide` gives the exits of its class's `start` and `step`."""
    vars(decide)["agrees_with_step"] = True
    return decide


class Policy(ABC):
    """A rule that says, after each round, which rows stop. It sees `Signals` and nothing else.

    A policy is any object with `needs`, `start` and `step`. Subclassing adds `decide`. A loop runs
    one like this:

        memory = policy.start(rows, device)
        for round_index in range(max_rounds):
            signals = ...                           # this round's, each field [rows]
            memory, stop = policy.step(memory, signals, round_index)

    - A row exits at the first round whose `stop` is true. The policy does not know which round is
      the last, so the caller forces that one.
    - All that a run remembers is in `memory`, a pytree of tensors with rows first, which may be
      empty. The caller may drop or reorder its rows, or refill some from a new `start`.
    - `step` is called for every round of a row, in order. It changes none of its arguments, and
      takes zero rows too. A row may be stepped on after it has stopped.
    - A signal that needs a previous round is NaN in the first, or None when `round_index` is the
      int 0. NaN never stops a row.
    """

    is_live: ClassVar[bool] = True
    """False if it has no `step`, and chooses in hindsight with `decide`."""

    _calibrated_under: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An inherited shortcut for `decide` knows nothing of a new `start` or `step`.
        nearest = next(x for x in cls.__mro__ if vars(x).keys() & {"decide", "start", "step"})
        if "decide" not in vars(nearest) and hasattr(cls.decide, "agrees_with_step"):
            cls.decide = Policy.decide  # type: ignore[method-assign]

    @property
    def allows_drafts(self) -> bool:
        """Whether `step` depends on its arguments alone, so that decoding may show it drafts.

        A class with its own `step` says so with `allows_drafts = True`.
        """
        return hasattr(self.step, "is_pure")

    @property
    def has_own_decide(self) -> bool:
        """Whether `decide` may differ from stepping. If so, runs at full depth follow `decide`."""
        return not hasattr(self.decide, "agrees_with_step")

    @property
    def depths(self) -> tuple[int, float]:
        """The fewest and the most rounds that it can ask for."""
        return 1, inf

    @property
    def calibrated_under(self) -> frozenset[str]:
        """The cache rules that it was calibrated under. Decoding refuses it under any other."""
        return frozenset(filter(None, [self._calibrated_under]))

    def for_rule(self, cache_rule: str | None) -> "Policy":
        """An equal policy that counts as calibrated under this rule, or with None under none."""
        own = copy(self)
        object.__setattr__(own, "_calibrated_under", cache_rule)
        return own

    def seeded(self, generator: torch.Generator) -> "Policy":
        """This policy, sampling from `generator` in place of torch's default one.

        A policy that is not random returns itself.
        """
        return self

    @property
    @abstractmethod
    def needs(self) -> Collection[str]:
        """The fields of `Signals` that it reads. "gate" means `gate_logits` or `gate_probs`."""

    @abstractmethod
    def start(self, rows: int, device: Device = None) -> Any:
        """The memory of rows that have not run a round yet."""

    @abstractmethod
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        """The next memory, and `stop`, a bool tensor [rows].

        `round_index` is zero-based: an int, or an int64 tensor [rows] when rows are at different
        rounds.
        """

    @agrees_with_step
    def decide(self, signals: Signals) -> Tensor:
        """The index [...] at which that loop would exit, for recorded signals [..., rounds]."""
        like = recorded_like(signals)
        reader = self.inner if isinstance(self, Adapter) else self
        check_needs(signals, self.needs, reader)
        if any(map(is_dtensor, present(signals).values())):
            refuse_dtensors(reader)
        rounds = like.shape[-1]
        rows = like.numel() // rounds
        fields = {name: x.reshape(rows, rounds) for name, x in present(signals).items()}
        flat = with_fields(signals, fields)
        index = torch.full((rows,), rounds - 1, device=like.device)
        memory = self.start(rows, like.device)
        for round_index in range(rounds - 1):
            memory, stop = self.step(memory, flat[:, round_index], round_index)
            check_stop(stop, rows)
            index = torch.where(stop, index.clamp(max=round_index), index)
        return index.view(like.shape[:-1])

    def save(self, path: AnyPath) -> None:
        """Writes a built-in policy as JSON, atomically. `fastexit.policies.load` reads it.

            {"format": "fastexit.policy", "version": 1,
             "policy": {"type": "CdfThreshold", "threshold": 0.8}}

        A policy calibrated under a cache rule also has "calibrated_under", in format version 2.
        """
        content = json_format.to_json(self)
        with replacing(path) as draft:
            draft.write_bytes(content)


def load(path: AnyPath) -> Policy:
    """Reads what a policy's `save` wrote. A file that is wrong in any way is a `ValueError`."""
    with as_path(path).open("rb") as file:
        content = file.read(json_format.MAX_BYTES + 1)
    try:
        policy: Policy = json_format.from_json(content)
    except ValueError as error:
        raise ValueError(f"cannot load a policy from {path}: {error}") from None
    return policy


@dataclass(frozen=True)
class Adapter(Policy):
    """Gives `decide` to an object that has only the protocol."""

    inner: Any

    @property
    def needs(self) -> Collection[str]:
        needs: Collection[str] = self.inner.needs
        return needs

    @property
    def allows_drafts(self) -> bool:
        return bool(getattr(self.inner, "allows_drafts", False))

    def start(self, rows: int, device: Device = None) -> Any:
        return self.inner.start(rows, device)

    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        memory, stop = self.inner.step(memory, signals, round_index)
        return memory, stop

    def __repr__(self) -> str:
        return describe(self.inner)


def as_policy(name: str, value: object) -> Policy:
    if isinstance(value, Policy):
        return value
    if isinstance(value, type):
        raise TypeError(f"{name} must be an instance, {value.__name__}(...), got the class")
    if isinstance(value, str | PathLike):
        raise TypeError(f"{name} must be a policy. To read a file, call fastexit.policies.load")
    if missing := [part for part in ("needs", "start", "step") if not hasattr(value, part)]:
        raise TypeError(
            f"{name} must be a policy, with needs, start and step, "
            f"got a {type(value).__name__} without {', '.join(missing)}"
        )
    return Adapter(value)


def describe(policy: object) -> str:
    """A name for tables and plots, without the address that a plain object prints."""
    return type(policy).__name__ if type(policy).__repr__ is object.__repr__ else repr(policy)


@dataclass(frozen=True, repr=False)
class Configured(Policy):
    """A policy whose settings are its dataclass fields."""

    def __repr__(self) -> str:
        shown = [repr(getattr(self, f.name)) for f in fields(self) if not f.kw_only]
        for f in fields(self):
            if f.kw_only and f.compare and getattr(self, f.name) != f.default:
                shown.append(f"{f.name}={getattr(self, f.name)!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _check_count(self, name: str) -> None:
        value = as_int(name, getattr(self, name))
        if not 1 <= value <= MAX_ROUNDS:
            raise ValueError(f"{name} must be from 1 to {MAX_ROUNDS}, got {value}")
        object.__setattr__(self, name, value)

    def _check_number(self, name: str, interval: str) -> None:
        """`interval` is written as in "(0, 1]"."""
        value = as_float(name, getattr(self, name))
        low, high = map(float, interval[1:-1].split(","))
        above = value > low if interval[0] == "(" else value >= low
        below = value < high if interval[-1] == ")" else value <= high
        if not (above and below):
            raise ValueError(f"{type(self).__name__}'s {name} must be in {interval}, got {value}")
        object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False)
class Adaptive(Configured):
    min_rounds: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        self._check_count("min_rounds")

    @property
    def depths(self) -> tuple[int, float]:
        return self.min_rounds, inf


def check_one_round(name: str, values: Tensor, round_index: int | Tensor, memory: Any = ()) -> None:
    """Checks the shapes in one `step`, since broadcasting would hide a wrong one."""
    if as_tensor(name, values).dim() != 1:
        raise ValueError(f"one round's {name} must have shape [rows], got {list(values.shape)}")
    if isinstance(memory, Tensor) and memory.shape[0] != values.shape[0]:
        raise ValueError(
            f"{name} must have one value for each row, shape [{memory.shape[0]}], "
            f"got {list(values.shape)}"
        )
    if type(round_index) is int and round_index >= 0:
        return
    if not isinstance(round_index, Tensor):
        check_round_index(round_index)
    elif round_index.dtype is not torch.int64:
        check_dtype("round_index", round_index, (torch.int64,))
    elif round_index.shape != values.shape:
        raise ValueError(
            f"round_index must be an int or have shape {list(values.shape)}, "
            f"got {list(round_index.shape)}"
        )


def check_stop(stop: object, rows: int) -> None:
    if not isinstance(stop, Tensor) or stop.dtype is not torch.bool or stop.shape != (rows,):
        found = f"{stop.dtype} {list(stop.shape)}" if isinstance(stop, Tensor) else repr(stop)
        raise ValueError(
            f"the policy must give stop as a bool tensor [{rows}], from signals with one value "
            f"for each row of the batch, got {found}"
        )


def check_round_index(round_index: int) -> int:
    if as_int("round_index", round_index) < 0:
        raise ValueError(f"round_index must be at least 0, got {round_index}")
    return round_index


def not_before(first_index: int, stop: Tensor, round_index: int | Tensor) -> Tensor:
    if first_index == 0:
        return stop
    if isinstance(round_index, Tensor):
        return stop & (round_index >= first_index)
    return stop if round_index >= first_index else torch.zeros_like(stop)


def first_exit(first_index: int, fires: Tensor) -> Tensor:
    """The first round that fires from `first_index` on, or else the last. Overwrites `fires`."""
    fires[..., :first_index] = False
    fires[..., -1] = True
    return fires.max(-1).indices
