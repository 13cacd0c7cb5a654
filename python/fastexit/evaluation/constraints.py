"""What `calibrate` is asked for."""

from collections.abc import Sequence
from math import isfinite, isnan
from typing import NamedTuple

from fastexit._core.checks import as_float, check_values
from fastexit.evaluation.intervals import Interval, as_confidence
from fastexit.evaluation.reports import Metric, choose_metric
from fastexit.evaluation.rows import Rows

DROP, INCREASE = "max_accuracy_drop", "max_loss_increase"


class Constraint(NamedTuple):
    max_mean_rounds: float | None
    max_accuracy_drop: float | None
    max_loss_increase: float | None
    confidence: float | None
    loss_bounds: Interval | None
    metric: Metric | None
    baseline: str | None
    """Only its name, which every rank can compare."""

    def limits(self) -> dict[str, float]:
        return {name: x for name in (DROP, INCREASE) if (x := getattr(self, name)) is not None}

    def describe(self) -> str:
        return " and ".join(f"{name}={limit}" for name, limit in self.limits().items())

    def is_approximate(self, name: str) -> bool:
        return name == INCREASE and self.confidence is not None and self.loss_bounds is None


def _as_bounds(bounds: object) -> Interval:
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise TypeError(f"loss_bounds must be a pair, (low, high), got {bounds!r:.60}")
    low, high = (as_float("each end of loss_bounds", end) for end in bounds)
    if not (low < high and isfinite(high - low)):
        raise ValueError(f"loss_bounds must be finite, with low below high, got {(low, high)}")
    return low, high


def checked(given: Constraint) -> Constraint:
    numbers = zip(Constraint._fields[:3], given, strict=False)
    budget, drop, increase = (None if x is None else as_float(name, x) for name, x in numbers)
    limits, confidence, bounds = given.limits(), given.confidence, given.loss_bounds
    if budget is not None and limits:
        raise TypeError(f"give at most one of max_mean_rounds= and {next(iter(limits))}=, got both")
    if given.metric is not None and limits:
        raise TypeError(f"metric= has no part in a constraint of {given.describe()}")
    if budget is not None and isnan(budget):
        raise ValueError("max_mean_rounds must be a number, got nan")
    if drop is not None and not -1 <= drop < 1:
        raise ValueError(f"max_accuracy_drop must be a share of the rows, below 1, got {drop}")
    if increase is not None and not isfinite(increase):
        raise ValueError(f"max_loss_increase must be finite, got {increase}")
    if given.baseline is not None and not limits:
        raise TypeError(f"baseline= is what {DROP}= or {INCREASE}= is measured from: give one")
    if confidence is not None:
        confidence = as_confidence(confidence)
        if limits and min(limits.values()) <= 0:
            raise ValueError(
                f"a limit that holds on new rows must be above 0, got {given.describe()}. "
                "To fit these rows only, pass confidence=None"
            )
    if bounds is not None and (confidence is None or increase is None):
        raise TypeError(f"loss_bounds= is for a guarantee: give {INCREASE}= and a confidence")
    bounds = None if bounds is None else _as_bounds(bounds)
    return Constraint(budget, drop, increase, confidence, bounds, given.metric, given.baseline)


def rows_for(constraint: Constraint, rows: Rows) -> Rows:
    """Checks the labels that the constraint needs, and drops the rest, which would cost a sort."""
    if limits := constraint.limits():
        wanted = {"correct" if "accuracy" in name else "loss": name for name in limits}
    else:
        metric = choose_metric(constraint.metric, rows.correct is not None, rows.loss is not None)
        wanted = {"correct" if metric == "accuracy" else "loss": "metric"}
    for label, name in wanted.items():
        if getattr(rows, label) is None:
            raise ValueError(f"{name}= needs rows with {label}=, but these have none")
    if constraint.loss_bounds is not None and rows.loss is not None:
        low, high = constraint.loss_bounds
        check_values(
            f"each counted row's loss must lie within loss_bounds={constraint.loss_bounds}",
            rows.loss.where(rows.ran().to(rows.loss.device), rows.loss[:, :1]),
            lambda loss: (loss < low) | (loss > high),
        )
    return rows.without({"correct", "loss", "by", "choices"} - wanted.keys())
