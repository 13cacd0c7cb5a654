"""Finding the cheapest setting within a limit, by fixed-sequence testing (Learn then Test).

Settings are tested from the most cautious on, and the first that fails ends the sequence, so many
tests need no correction. A setting must pass the test of every limit, so two limits need none
either. A sweep's settings come from the data, but stand for every possible one in a fixed order.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.evaluation.constraints import DROP, INCREASE, Constraint
from fastexit.evaluation.curves import Sweep, SweptRows
from fastexit.evaluation.exits import exit_chances, fixed_depth
from fastexit.evaluation.guarantees import (
    Changes,
    Excess,
    accuracy_test,
    betting_test,
    upper_end,
)
from fastexit.evaluation.outcomes import LossRange, known_loss
from fastexit.evaluation.rows import Group, Rows
from fastexit.evaluation.shards import from_every_rank
from fastexit.policies import Policy

# Sums of losses that are equal may differ by this share, in the order in which they were added.
ROUNDING = 1e-12
# An interval is computed for one setting at a time, so only this many are tried.
INTERVAL_POINTS = 100
VERBS = {DROP: "drops", INCREASE: "adds"}
HARM = "harm"


def tolerance(curve: Sweep) -> float:
    return ROUNDING * max(abs(curve.final_loss or 0), abs(curve.oracle_loss or 0))


def first_within(curve: Sweep, mean_rounds: Iterable[float]) -> list[int]:
    """The most cautious point within each budget, or else the last point. In order, each once."""
    budgets = curve.mean_rounds.new_tensor(list(mean_rounds))
    found = torch.searchsorted(-curve.mean_rounds, -budgets).clamp_(max=len(curve) - 1)
    return sorted(set(found.tolist()))


def _losses(rows: Rows) -> dict[str, Tensor]:
    """[rows, rounds], for each limit that the rows have labels for."""
    found = {} if rows.correct is None else {DROP: (~rows.correct).cpu().double()}
    return found if rows.loss is None else found | {INCREASE: known_loss(rows)}


class Outcome(NamedTuple):
    """One policy's losses in each of this rank's rows, and its mean rounds on all ranks."""

    losses: dict[str, Tensor]
    mean_rounds: float

    @staticmethod
    def of(policy: Policy | None, rows: Rows, group: Group) -> "Outcome":
        losses: dict[str, Tensor] = {}

        def on_this_rank() -> tuple[float, int]:
            exits, (count, rounds) = exit_chances(policy, rows), rows.shape
            losses.update({name: (exits * x).sum(-1) for name, x in _losses(rows).items()})
            ran = exits.sum(0) * torch.arange(1, rounds + 1, device="cpu")
            depth = fixed_depth(policy, rows)
            return float(ran.sum()) if depth is None else count * depth, count

        total, count = map(sum, zip(*from_every_rank(group, on_this_rank), strict=True))
        return Outcome(losses, total / count)


class Decision(Enum):
    """The result of testing one setting."""

    PASSES = auto()
    IS_BASELINE = auto()
    """It is accepted without a test, but does not count as having passed one."""
    UNSURE = auto()
    """Within the limit on these rows, but its approximate interval is not."""
    FAILS = auto()


def last_to_pass(decisions: Iterable[tuple[int, Decision]]) -> int | None:
    """Reads no further than the setting that ends the sequence.

    An interval is widest while few samples show any change, as at the most cautious settings. So
    until one has passed, a setting that is only unsure is skipped and does not end the sequence.
    """
    chosen, has_passed = None, False
    for point, decision in decisions:
        if decision is Decision.FAILS or (decision is Decision.UNSURE and has_passed):
            break
        chosen = chosen if decision is Decision.UNSURE else point
        has_passed |= decision is Decision.PASSES
    return chosen


class Search:
    """The tests of a constraint's limits, for the settings of one sweep."""

    def __init__(
        self, swept: SweptRows, constraint: Constraint, baseline: Outcome, group: Group
    ) -> None:
        self.swept, self.constraint, self.baseline, self.group = swept, constraint, baseline, group
        full, own = swept.rows.shape[1], baseline.mean_rounds
        # Where more rounds hurt, the most cautious setting is worse than a shallower baseline, and
        # would end the only sequence. So several start around the baseline, and split the risk.
        budgets = [full] if own == full else [full, (full + own) / 2, own, (own + 1) / 2]
        self.starts = first_within(swept.sweep, budgets)
        self.confidence = constraint.confidence
        if self.confidence is not None and len(budgets) > 1:
            self.confidence = 1 - (1 - self.confidence) / len(budgets)
        self.is_approximate = constraint.is_approximate(INCREASE) and INCREASE in self.limits
        ranges = from_every_rank(group, partial(LossRange.of, swept.rows))
        self.widest = LossRange.join(ranges).largest_difference()

    @property
    def limits(self) -> dict[str, float]:
        return self.constraint.limits()

    def _excesses(
        self, losses: dict[str, Tensor], changes: Callable[[Tensor, Tensor], Changes], points: int
    ) -> dict[str, Excess]:
        rows, baseline = self.swept.rows, self.baseline.losses
        found = {name: changes(loss, baseline[name]) for name, loss in losses.items()}
        if DROP in losses and rows.cluster is None and self.confidence is not None:
            could_be_right = (baseline[DROP] < 1).view(-1, *[1] * (losses[DROP].dim() - 1))
            found[HARM] = changes(losses[DROP] * could_be_right, torch.zeros_like(baseline[DROP]))
        return {
            name: Excess.gather(own, rows.shape[0], rows.cluster, points, self.group)
            for name, own in found.items()
        }

    def of_sweep(self) -> dict[str, Excess]:
        along = partial(Changes.along, self.swept)
        return self._excesses(_losses(self.swept.rows), along, len(self.swept.sweep))

    def of_run(self, run: Outcome) -> dict[str, Excess]:
        return self._excesses(run.losses, lambda loss, base: Changes.at_start(loss - base), 1)

    def _test(self, name: str, excesses: dict[str, Excess]) -> Tensor:
        excess, limit = excesses[name], self.limits[name]
        if self.confidence is None or self.constraint.is_approximate(name):
            return excess.means() <= limit + tolerance(self.swept.sweep) * (name == INCREASE)
        if name == DROP:
            return accuracy_test(excess, excesses.get(HARM), limit, self.confidence)
        assert self.constraint.loss_bounds is not None
        low, high = self.constraint.loss_bounds
        return betting_test(excess, high - low, limit, self.confidence)

    def passes(self, excesses: dict[str, Excess]) -> Tensor:
        """Which settings pass every test but the approximate one, which `decisions` adds."""
        return torch.stack([self._test(name, excesses) for name in self.limits]).all(0)

    def decisions(
        self, excesses: dict[str, Excess], passes: Tensor, points: list[int], mean_rounds: Tensor
    ) -> Iterator[Decision]:
        if not self.is_approximate:
            yield from (Decision.PASSES if passes[k] else Decision.FAILS for k in points)
            return
        assert self.confidence is not None
        excess = excesses[INCREASE]
        for k, totals in zip(points, excess.by_sample(points), strict=True):
            end = upper_end(excess, totals, self.widest, self.confidence)
            is_same = float(totals.abs().max()) <= tolerance(self.swept.sweep)
            if not passes[k]:
                yield Decision.FAILS
            elif is_same and mean_rounds[k] == self.baseline.mean_rounds:
                yield Decision.IS_BASELINE
            else:
                yield Decision.PASSES if end <= self.limits[INCREASE] else Decision.UNSURE

    def refusal(self, cause: str) -> ValueError:
        kind, asked = self.swept.sweep.kind.__name__, self.constraint
        if asked.confidence is None:
            return ValueError(f"no {kind} meets {asked.describe()}: {cause}")
        return ValueError(
            f"no {kind} can guarantee {asked.describe()} with confidence {asked.confidence} "
            f"(confidence=None fits these rows only): {cause}"
        )

    def shortfall(self, tried: Iterable[dict[str, Excess]]) -> str:
        """Why nothing passed."""
        each = [{name: float(one[name].means().min()) for name in self.limits} for one in tried]
        least = {name: min(one[name] for one in each) for name in self.limits}
        causes = [f"the least that it {VERBS[name]} here is {x:.6g}" for name, x in least.items()]
        if any(least[name] > limit for name, limit in self.limits.items()):
            return ", and ".join(causes)
        if self.confidence is None:
            return "no one setting meets both"
        return ", and ".join(causes) + ", and the rows are too few to be sure of a setting"

    def cheapest(self) -> int:
        """The cheapest point that passes, when one recording can score every setting."""
        excesses = self.of_sweep()
        passes = self.passes(excesses)
        if self.confidence is None:
            found = passes.nonzero()[-1:, 0].tolist()
        else:
            found = [self._from(start, excesses, passes) for start in self.starts]
        if not (found := [point for point in found if point is not None]):
            raise self.refusal(self.shortfall([excesses]))
        return int(max(found))

    def _from(self, start: int, excesses: dict[str, Excess], passes: Tensor) -> int | None:
        curve, last = self.swept.sweep, start + int(passes[start:].cumprod(0).sum()) - 1
        if last < start or not self.is_approximate:
            return None if last < start else last
        points = list(range(start, min(last + 1, start + INTERVAL_POINTS + 1)))
        if len(points) > INTERVAL_POINTS:
            most, least = curve.mean_rounds[[start, last]].tolist()
            budgets = torch.linspace(
                most, least, INTERVAL_POINTS, dtype=torch.float64, device="cpu"
            )
            points = [k for k in first_within(curve, budgets.tolist()) if k <= last]
        decisions = self.decisions(excesses, passes, points, curve.mean_rounds)
        return last_to_pass(zip(points, decisions, strict=True))
