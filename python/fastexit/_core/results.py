"""What the ops return."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


def pytree(cls: type[_Result]) -> type[_Result]:
    """Lets a dataclass pass through vmap, torch.compile and torch.export."""
    torch.export.register_dataclass(cls, serialized_type_name=f"fastexit.{cls.__name__}")
    return cls


@pytree
@dataclass(frozen=True, eq=False)
class HaltResult:
    """The result of `halt`. A single row prints as a table."""

    reach: Tensor
    """The chance that each round runs."""
    mass: Tensor
    """The chance of exiting at each round."""
    cdf: Tensor
    """The chance of having exited by the end of each round."""
    expected_rounds: Tensor
    threshold_index: Tensor | None = None
    sample_index: Tensor | None = None
    act_weights: Tensor | None = None
    act_index: Tensor | None = None
    act_remainder: Tensor | None = None

    def __str__(self) -> str:
        # A DTensor's row may be on another rank, and printing must not wait for that one.
        is_elsewhere = self.reach.is_meta or hasattr(self.reach, "device_mesh")
        if self.expected_rounds.numel() != 1 or is_elsewhere:
            return repr(self)
        reach, mass, cdf = (x.flatten().tolist() for x in (self.reach, self.mass, self.cdf))
        lines = ["round   reach    stop    exit  so far"]
        for k, (now, then) in enumerate(zip(reach, [*reach[1:], 0.0], strict=True)):
            stop = f"{1 - then / now:.4f}" if now else "-"
            lines.append(f"{k + 1:5}{now:8.4f}{stop:>8}{mass[k]:8.4f}{cdf[k]:8.4f}")
        return "\n".join(lines)


@pytree
@dataclass(frozen=True, eq=False)
class ActResult:
    """The result of `act`."""

    weights: Tensor
    """The stop chances before the exit, the remainder at it, and zero after it."""
    index: Tensor
    remainder: Tensor
    ponder_cost: Tensor
    """The rounds run plus the remainder. Only the remainder has a gradient."""


@pytree
@dataclass(frozen=True, eq=False)
class ReadoutSignals:
    """The result of `readout_signals`."""

    answer: Tensor
    """The index of the top logit."""
    confidence: Tensor
    """The top probability."""
    margin: Tensor
    """The top probability minus the second."""
    entropy: Tensor
    """In nats."""
    kl: Tensor | None = None
    """KL(previous || current), in nats. None without `previous`."""


@pytree
@dataclass(frozen=True, eq=False)
class StateChange:
    """The result of `state_change`."""

    distance: Tensor
    """The Euclidean norm of state - previous."""
    relative_change: Tensor
    """The distance over the norm of the state."""
    cosine: Tensor
