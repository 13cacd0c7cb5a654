"""Choosing a policy's setting on validation data."""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf, isfinite, isnan
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import as_float, check_values
from fastexit._core.signals import Signals
from fastexit.evaluation.curves import Survey, Sweep, survey
from fastexit.evaluation.guarantees import TooFewDraws, betting_test, binomial_test
from fastexit.evaluation.intervals import Interval, as_confidence
from fastexit.evaluation.recording import Recording
from fastexit.evaluation.reports import Metric, choose_metric
from fastexit.evaluation.rows import Rows, as_rows
from fastexit.evaluation.shards import Group, from_every_rank
from fastexit.policies import Policy

# Sums of losses that are equal may differ by this share, in the order in which they were added.
ROUNDING = 1e-12


class Demand(NamedTuple):
    max_mean_rounds: float | None
    max_accuracy_drop: float | None
    max_loss_increase: float | None
    confidence: float | None
    loss_bounds: Interval | None
    metric: Metric | None

    def limits(self) -> dict[str, float]:
        found = {name: getattr(self, name) for name in ("max_accuracy_drop", "max_loss_increase")}
        return {name: limit for name, limit in found.items() if limit is not None}

    def describe(self) -> str:
        return " and ".join(f"{name}={limit}" for name, limit in self.limits().items())


def _as_bounds(bounds: object) -> Interval:
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise TypeError(f"loss_bounds must be a pair, (low, high), got {bounds!r:.60}")
    low, high = (as_float("each end of loss_bounds", end) for end in bounds)
    if not (low < high and isfinite(high - low)):
        raise ValueError(f"loss_bounds must be finite, with low below high, got {(low, high)}")
    return low, high


def _as_demand(given: Demand) -> Demand:
    numbers = zip(Demand._fields[:3], given, strict=False)
    budget, drop, increase = (None if x is None else as_float(name, x) for name, x in numbers)
    limits, confidence, bounds = given.limits(), given.confidence, given.loss_bounds
    if budget is not None and limits:
        raise TypeError(f"give at most one of max_mean_rounds= and {next(iter(limits))}=, got both")
    if given.metric is not None and limits:
        raise TypeError(f"metric= has no part in a demand of {given.describe()}")
    if budget is not None and isnan(budget):
        raise ValueError("max_mean_rounds must be a number, got nan")
    if drop is not None and not -1 <= drop < 1:
        raise ValueError(f"max_accuracy_drop must be a share of the rows, below 1, got {drop}")
    if increase is not None and not isfinite(increase):
        raise ValueError(f"max_loss_increase must be finite, got {increase}")
    if confidence is not None:
        confidence = as_confidence(confidence)
        if not limits or min(limits.values()) <= 0:
            raise ValueError(
                "confidence= needs a max_accuracy_drop or max_loss_increase above 0, "
                f"got {given.describe() or None}"
            )
    is_bound_needed = confidence is not None and increase is not None
    if is_bound_needed and bounds is None:
        raise ValueError(
            "a guarantee on a loss needs a bound on it, since one row that was not seen could "
            "move the mean by any amount. Give loss_bounds=(low, high), which no row's loss can "
            "leave; clamp a cross-entropy to make it so"
        )
    if bounds is not None and not is_bound_needed:
        raise TypeError("loss_bounds= is for a guarantee: give max_loss_increase= and confidence=")
    bounds = None if bounds is None else _as_bounds(bounds)
    return Demand(budget, drop, increase, confidence, bounds, given.metric)


def _rows_for(demand: Demand, rows: Rows) -> Rows:
    """Without the labels that play no part, which would cost a sort."""
    if limits := demand.limits():
        wanted = {"correct" if "accuracy" in name else "loss": name for name in limits}
    else:
        metric = choose_metric(demand.metric, rows.correct is not None, rows.loss is not None)
        wanted = {"correct" if metric == "accuracy" else "loss": "metric"}
    for label, name in wanted.items():
        if getattr(rows, label) is None:
            raise ValueError(f"{name}= needs rows with {label}=, but these have none")
    rows.check_whole("calibrate")
    if demand.loss_bounds is not None and rows.loss is not None:
        low, high = demand.loss_bounds
        check_values(
            f"each counted row's loss must lie within loss_bounds={demand.loss_bounds}",
            rows.loss,
            lambda loss: (loss < low) | (loss > high),
        )
    return rows.without({"correct", "loss"} - wanted.keys())


# The points of a sweep come in order of falling rounds, so ties go to the last one.


def _tolerance(curve: Sweep) -> float:
    return ROUNDING * max(abs(curve.final_loss or 0), abs(curve.oracle_loss or 0))


def _best_within(curve: Sweep, budget: float | None) -> int:
    budget = inf if budget is None else budget
    if curve.mean_rounds[-1] > budget:
        raise ValueError(
            f"no {curve.kind.__name__} meets max_mean_rounds={budget}: "
            f"the fewest that it can run here is {curve.mean_rounds[-1]:.6g}"
        )
    merit = curve.accuracy if curve.loss is None else -curve.loss
    assert merit is not None
    merit = merit.masked_fill(curve.mean_rounds > budget, -inf)
    return int((merit >= merit.max() - _tolerance(curve)).nonzero()[-1])


def _shortfalls(curve: Sweep) -> dict[str, Tensor]:
    """Against full depth, by the demand that limits each."""
    found = {}
    if curve.accuracy is not None and curve.final_accuracy is not None:
        # Whole rows, so that a drop of exactly the allowed share is not lost to rounding.
        lost = ((curve.final_accuracy - curve.accuracy) * curve.rows).round()
        found["max_accuracy_drop"] = lost / curve.rows
    if curve.loss is not None and curve.final_loss is not None:
        found["max_loss_increase"] = curve.loss - curve.final_loss
    return found


VERBS = {"max_accuracy_drop": "drops", "max_loss_increase": "adds"}


def _cheapest(curve: Sweep, demand: Demand) -> int:
    passes, shortfalls = [], _shortfalls(curve)
    for name, limit in demand.limits().items():
        passes.append(shortfalls[name] <= limit + _tolerance(curve) * ("loss" in name))
        if not passes[-1].any():
            raise ValueError(
                f"no {curve.kind.__name__} meets {name}={limit}: "
                f"the least that it {VERBS[name]} here is {shortfalls[name].min():.6g}"
            )
    if not (both := reduce(torch.logical_and, passes)).any():
        raise ValueError(f"no one {curve.kind.__name__} meets both {demand.describe()}")
    return int(both.nonzero()[-1])


def _certified(found: Survey, demand: Demand, name: str, group: Group) -> tuple[Tensor, str]:
    """Which settings pass the test of one limit, and why the first would not."""
    curve, rows, limit = found.sweep, found.rows, demand.limits()[name]
    assert demand.confidence is not None
    if name == "max_loss_increase":
        assert rows.loss is not None and demand.loss_bounds is not None
        loss, widest = rows.loss, demand.loss_bounds[1] - demand.loss_bounds[0]
    elif rows.cluster is not None:
        assert rows.correct is not None
        loss, widest = ~rows.correct, 1.0
    else:
        assert curve.harm is not None
        passes = binomial_test(curve.harm, curve.rows, limit, demand.confidence)
        return passes, f"harms {curve.harm[0]:.6g} of the rows"
    passes = betting_test(found, loss, widest, limit, demand.confidence, group)
    return passes, f"{VERBS[name]} {_shortfalls(curve)[name][0]:.6g}, too near it to be sure"


def _cheapest_certified(found: Survey, demand: Demand, group: Group) -> int:
    """Learn then Test. A setting must pass the test of each limit, so two need no correction.

    Candidates from the data are no leak: they stand for every possible setting, in a fixed order.
    """
    passed = []
    for name, limit in demand.limits().items():
        try:
            passes, shortfall = _certified(found, demand, name, group)
            cause = None if passes[0] else f"its most cautious setting already {shortfall}"
        except TooFewDraws as error:
            cause = str(error)
        if cause is not None:
            raise ValueError(
                f"no {found.sweep.kind.__name__} can guarantee {name}={limit} "
                f"with confidence {demand.confidence}: {cause}"
            )
        passed.append(int(passes.cumprod(0).sum()))
    return min(passed) - 1


def calibrate(
    kind: type[Policy],
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    loss: Tensor | None = None,
    cluster: Tensor | None = None,
    max_mean_rounds: float | None = None,
    max_accuracy_drop: float | None = None,
    max_loss_increase: float | None = None,
    confidence: float | None = None,
    loss_bounds: tuple[float, float] | None = None,
    metric: Metric | None = None,
    min_rounds: int = 1,
    group: Group = None,
) -> Policy:
    """The best policy of the class `kind` on these rows. Ties go to fewer rounds.

    - With `max_mean_rounds`, or with no demand: the best one within that budget, by `metric`.
      That is "accuracy" if the rows have `correct`, and otherwise "loss".
    - With `max_accuracy_drop`, `max_loss_increase` or both: the one with the fewest rounds that
      stays within that of full depth. A negative limit demands a gain.
    - With `confidence` too: the limit also holds on new rows from the same source, with at least
      that probability over the draw of these clusters, or else rows. For a loss it takes
      `loss_bounds=(low, high)`, which no row's loss can leave.

    A demand that no setting meets is a `ValueError`. The other arguments are `sweep`'s.

    >>> from fastexit.policies import FixedDepth
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> calibrate(FixedDepth, signals, torch.tensor([False, True, True, False]))
    FixedDepth(2)
    >>> calibrate(FixedDepth, signals, loss=torch.tensor([3, 2, 1.1, 1]), max_loss_increase=0.2)
    FixedDepth(3)
    """
    limits = max_mean_rounds, max_accuracy_drop, max_loss_increase
    given = Demand(*limits, confidence, loss_bounds, metric)
    # Checked together, or a rank would wait for one that raised, or deploy another policy.
    demand, *others = from_every_rank(group, partial(_as_demand, given))
    for rank, other in enumerate(others, 1):
        if other != demand:
            raise ValueError(
                f"every rank must ask the same, but rank 0 has {demand} and rank {rank} has {other}"
            )

    def read() -> Rows:
        rows = as_rows(signals, mask, correct=correct, loss=loss, cluster=cluster)
        return _rows_for(demand, rows)

    found = survey(kind, read, None, min_rounds, group)
    if not demand.limits():
        return found.sweep.policy(_best_within(found.sweep, demand.max_mean_rounds))
    if demand.confidence is None:
        return found.sweep.policy(_cheapest(found.sweep, demand))
    return found.sweep.policy(_cheapest_certified(found, demand, group))
