"""What a stopping policy may see."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import as_tensor, check_device
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.results import ReadoutSignals, StateChange, pytree


@pytree
@dataclass(frozen=True, eq=False, kw_only=True)
class Signals:
    """What a deployed system can observe. It has no field for labels.

    Every field is optional. For one round each is [rows]; recorded, each is [..., rounds]. A signal
    that needs a previous round is NaN in the first. Indexing applies to every field.

    The extra tensors of a subclass reach your own policy, but a recording cannot save them.

    >>> first = Signals(entropy=torch.tensor([0.9, 0.4]))
    >>> second = Signals(entropy=torch.tensor([0.5, 0.1]), kl=torch.tensor([0.3, 0.2]))
    >>> Signals.stack([first, second])[0]
    Signals(entropy=tensor([0.9000, 0.5000]), kl=tensor([   nan, 0.3000]))
    """

    gate_probs: Tensor | None = None
    gate_logits: Tensor | None = None
    answer: Tensor | None = None
    confidence: Tensor | None = None
    margin: Tensor | None = None
    entropy: Tensor | None = None
    kl: Tensor | None = None
    distance: Tensor | None = None
    relative_change: Tensor | None = None
    cosine: Tensor | None = None
    score: Tensor | None = None
    """A signal of your own. Higher means more ready to stop."""

    @staticmethod
    def of(*parts: "Part | None", **named: Tensor | None) -> "Signals":
        """Gathers the results of `readout_signals` and `state_change`, other `Signals`, and fields.

        A part or field that is None is left out, as `state_change` is in a first round.

        >>> from fastexit import readout_signals
        >>> signals = Signals.of(readout_signals(torch.zeros(1, 2)), score=torch.ones(1))
        >>> signals.confidence, signals.score
        (tensor([0.5000]), tensor([1.]))
        """
        found = {name: values for name, values in named.items() if values is not None}
        like = None
        for part in parts:
            if part is None:
                continue
            if isinstance(part, Signals) and type(part) is not Signals:
                like = part
            for name, values in _fields_of(part).items():
                if name in found:
                    raise ValueError(f"each signal may be given once, got {name} twice")
                found[name] = values
        return with_fields(like, found)

    def __getitem__(self, index: Any) -> "Signals":
        return with_fields(self, {name: x[index] for name, x in present(self).items()})

    # Indexing alone would make Python iterate, and without end when there are no fields.
    __iter__ = None

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={values!r}" for name, values in present(self).items())
        return f"{type(self).__name__}({shown})"

    def to(self, device: torch.device | str) -> "Signals":
        """The same signals on another device."""
        return with_fields(self, {name: x.to(device) for name, x in present(self).items()})

    @staticmethod
    def stack(rounds: Sequence["Part"]) -> "Signals":
        """Joins the signals, or a signal op's results, of each round along a new last axis."""
        if not rounds:
            raise ValueError("rounds must hold the Signals of at least one round, got none")
        each = [_fields_of(part) for part in rounds]
        for name in each[-1].keys() & MAY_START_LATE - each[0].keys():
            like = each[-1][name]  # A score may be an integer or a bool, which has no NaN.
            dtype = like.dtype if like.is_floating_point() else torch.float32
            each[0][name] = torch.full_like(like, torch.nan, dtype=dtype)
        for number, found in enumerate(each, 1):
            if found.keys() != each[-1].keys():
                raise ValueError(
                    f"every round must have the same signals, but round {number} has "
                    f"{sorted(found)} and the last has {sorted(each[-1])}"
                )
        stacked = {name: _stack([one[name] for one in each]) for name in each[0]}
        return with_fields(rounds[-1], stacked)


Part = Signals | ReadoutSignals | StateChange
NAMES = tuple(field.name for field in fields(Signals))
NEED_PREVIOUS_ROUND = frozenset({"kl", "distance", "relative_change", "cosine"})
MAY_START_LATE = NEED_PREVIOUS_ROUND | {"score"}
GATE = "gate"  # In a policy's `needs`, either of `gate_probs` and `gate_logits`.


def _stack(rounds: list[Tensor]) -> Tensor:
    with without_autocast(as_tensor("each signal", rounds[0])):
        return torch.stack(rounds, -1)


def check_signals(signals: object) -> Signals:
    if not isinstance(signals, Signals):
        is_part = isinstance(signals, (ReadoutSignals, StateChange))
        example = "Signals.of(result)" if is_part else "Signals(gate_logits=z)"
        raise TypeError(
            f"signals must be a fastexit.Signals, such as {example}, got {type(signals).__name__}"
        )
    return signals


def present(signals: Signals) -> dict[str, Tensor]:
    """The fields that are set, with any tensors that a subclass adds."""
    found = {name: getattr(signals, name) for name in NAMES if getattr(signals, name) is not None}
    if type(signals) is not Signals:
        for name in (*(field.name for field in fields(signals)), *vars(signals)):
            if isinstance(values := getattr(signals, name), Tensor):
                found[name] = values
    return found


def with_fields(like: object, found: dict[str, Tensor]) -> Signals:
    """Signals that hold `found`, of the class of `like` if that is a subclass."""
    if type(like) is Signals or not isinstance(like, Signals):
        return Signals(**found)
    made = copy(like)  # Its constructor may take anything.
    for name, values in found.items():
        object.__setattr__(made, name, values)
    return made


def _fields_of(part: object) -> dict[str, Tensor]:
    if isinstance(part, (ReadoutSignals, StateChange)):
        found = {name: getattr(part, name, None) for name in NAMES}
        return {name: values for name, values in found.items() if values is not None}
    return present(check_signals(part))


def read(signals: Signals, name: str, reader: object) -> Tensor:
    """The field that the policy `reader` needs."""
    values = getattr(check_signals(signals), name)
    if isinstance(values, Tensor):
        return values
    if values is None:
        raise _missing(signals, name, reader)
    return as_tensor(name, values)


def read_gate(signals: Signals, reader: object) -> tuple[Tensor, bool]:
    """The gate, and whether it is a logit."""
    logits, probs = check_signals(signals).gate_logits, signals.gate_probs
    if probs is None:
        if logits is None:
            raise _missing(signals, "gate_logits or gate_probs", reader)
        return as_tensor("gate_logits", logits), True
    if logits is not None:
        raise ValueError("signals must have one of gate_probs and gate_logits, got both")
    return as_tensor("gate_probs", probs), False


def _missing(signals: Signals, name: str, reader: object) -> ValueError:
    found = ", ".join(present(signals)) or "nothing"
    return ValueError(f"{type(reader).__name__} needs {name}, but the signals hold {found}")


def check_needs(signals: Signals, needs: Iterable[str], reader: object) -> None:
    if isinstance(needs, str):
        raise TypeError(
            f"{type(reader).__name__}.needs must be a collection, such as ({needs!r},), "
            f"got the string {needs!r}"
        )
    for name in sorted(needs):
        if name == GATE:
            read_gate(signals, reader)
        elif name in NAMES or name in present(signals):
            read(signals, name, reader)
        else:
            raise ValueError(
                f"{type(reader).__name__}.needs must name signals from {[GATE, *NAMES]}, "
                f"got {name!r}"
            )


def recorded_like(signals: Signals) -> Tensor:
    """Checks that the recorded fields share one shape and device, and returns one of them."""
    found = present(check_signals(signals))
    if not found:
        raise ValueError("signals must hold at least one field, which gives their shape")
    first, like = next(iter(found.items()))
    for name, values in found.items():
        if as_tensor(name, values).shape != like.shape:
            raise ValueError(
                f"all signals must have one shape, but {first} is {list(like.shape)} "
                f"and {name} is {list(values.shape)}"
            )
        check_device(name, values, like.device)
    if like.dim() == 0 or like.shape[-1] == 0:
        raise ValueError(
            f"recorded signals must be [..., rounds] with at least one round, "
            f"got {list(like.shape)}"
        )
    if like.shape[-1] > MAX_ROUNDS:
        raise ValueError(
            f"recorded signals must be [..., rounds] with at most {MAX_ROUNDS} rounds, "
            f"got {list(like.shape)}"
        )
    return like
