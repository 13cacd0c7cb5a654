"""Times a policy against fixed depth, on the user's own model."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch

from fastexit._core.autocast import without_gradients
from fastexit._core.compiling import one_graph_per_round
from fastexit.runtime.arguments import Shapes, as_count, as_rounds
from fastexit.runtime.layout import Layout, count_rows
from fastexit.runtime.loop import run_adaptive
from fastexit.runtime.rounds import Step


@dataclass(frozen=True)
class PolicyTiming:
    """The result of `time_policy`. Seconds are for all rows, and are medians over the repeats."""

    seconds: float
    fixed_seconds: float
    mean_rounds: float
    fixed_rounds: int
    rows: int
    batch_size: int

    @property
    def speed_up(self) -> float:
        """Below 1, the policy is slower than fixed depth."""
        return self.fixed_seconds / self.seconds

    @property
    def ideal_speed_up(self) -> float:
        """What the policy would give if time were proportional to rounds."""
        return self.fixed_rounds / self.mean_rounds

    def __str__(self) -> str:
        return (
            f"{self.rows} rows in batches of {self.batch_size}: "
            f"{self.seconds * 1e3:.4g} ms at {self.mean_rounds:.2f} rounds, against "
            f"{self.fixed_seconds * 1e3:.4g} ms at a fixed {self.fixed_rounds}. "
            f"Speed-up {self.speed_up:.2f}x, ideal {self.ideal_speed_up:.2f}x"
        )


@without_gradients()
def time_policy(
    step: Step,
    state: Any,
    policy: object,
    max_rounds: int,
    *,
    batch_size: int | None = None,
    fixed_step: Callable[[Any, int], Any] | None = None,
    fixed_rounds: int | None = None,
    repeats: int = 5,
    shapes: Shapes = "compact",
    max_idle: float = 0.0,
) -> PolicyTiming:
    """Wall-clock time of `run_adaptive` and of a plain loop, alternating, after a warm-up each.

    Args:
        batch_size: Both sides take the rows of `state` in batches of this size. Default: all.
        fixed_step: `fixed_step(state, round_index)` returns the next state alone. Without it fixed
            depth calls `step`, and pays for signals that it does not need.
        fixed_rounds: The depth to compare with. Default: `max_rounds`.

    The other arguments are those of `run_adaptive`.
    """
    layout = Layout("state", state)
    tensors = layout.tensors(state)
    rows, device = count_rows("state", tensors)
    if not rows:
        raise ValueError("state must have at least one row to time, got none")
    size = rows if batch_size is None else min(rows, as_count("batch_size", batch_size))
    depth = as_rounds("max_rounds", max_rounds)
    depth = depth if fixed_rounds is None else as_rounds("fixed_rounds", fixed_rounds)
    repeats = as_count("repeats", repeats)
    indices = []

    def adaptive(batch: Any) -> None:
        run = run_adaptive(step, batch, policy, max_rounds, shapes=shapes, max_idle=max_idle)
        indices.append(run.index)

    def fixed(batch: Any) -> None:
        for k in range(depth):
            batch = step(batch, k)[0] if fixed_step is None else fixed_step(batch, k)

    def seconds(run: Callable[[Any], None]) -> float:
        # Copies, since a step may work in place.
        batches = [
            layout.build([tensor[first : first + size].clone() for tensor in tensors])
            for first in range(0, rows, size)
        ]
        start = _clock(device)
        for batch in batches:
            run(batch)
        return _clock(device) - start

    with one_graph_per_round(depth):
        passes = [(seconds(adaptive), seconds(fixed)) for _ in range(1 + repeats)][1:]
    adaptive_seconds, fixed_seconds = map(median, zip(*passes, strict=True))
    index = torch.cat(indices)[rows:]
    mean_rounds = 1 + int(index.sum()) / len(index)
    return PolicyTiming(adaptive_seconds, fixed_seconds, mean_rounds, depth, rows, size)


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter()
