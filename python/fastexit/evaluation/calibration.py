"""Choosing a policy's setting on validation data."""

from functools import partial
from math import ceil, inf, isnan, log1p
from typing import NamedTuple

from torch import Tensor

from fastexit._core.checks import as_float
from fastexit._core.signals import Signals
from fastexit.evaluation.curves import Sweep, sweep
from fastexit.evaluation.intervals import as_confidence, most_failures
from fastexit.evaluation.recording import Recording
from fastexit.evaluation.shards import Group, from_every_rank
from fastexit.policies import Policy


class Demand(NamedTuple):
    max_mean_rounds: float
    max_accuracy_drop: float | None
    confidence: float | None


# The points of a sweep come in order of falling rounds, so ties go to the last one.


def _most_accurate(curve: Sweep, budget: float) -> int:
    accuracy = curve.accuracy.masked_fill(curve.mean_rounds > budget, -1)
    if accuracy.max() < 0:
        raise ValueError(
            f"no {curve.kind.__name__} meets max_mean_rounds={budget}: "
            f"the fewest that it can run here is {curve.mean_rounds[-1]:.6g}"
        )
    return int((accuracy == accuracy.max()).nonzero()[-1])


def _cheapest(curve: Sweep, allowed_drop: float) -> int:
    # Whole rows, so that a drop of exactly the allowed share is not lost to rounding.
    drop = ((curve.final_accuracy - curve.accuracy) * curve.rows).round() / curve.rows
    if drop.min() > allowed_drop:
        raise ValueError(
            f"no {curve.kind.__name__} meets max_accuracy_drop={allowed_drop}: "
            f"the least that it drops here is {drop.min():.6g}"
        )
    return int((drop <= allowed_drop).nonzero()[-1])


def _cheapest_certified(curve: Sweep, allowed_drop: float, confidence: float) -> int:
    """Learn then Test, with an exact binomial test of the harm, which is never below the drop.

    Candidates from the data are no leak: they stand for every possible setting, in a fixed order.
    """
    most = most_failures(curve.rows, allowed_drop, confidence)
    passes = (curve.harm * curve.rows).round() <= most
    if not passes[0]:
        needed = ceil(log1p(-confidence) / log1p(-allowed_drop))
        cause = (
            f"that takes at least {needed} rows, got {curve.rows}"
            if most < 0
            else f"its most cautious setting already harms {curve.harm[0]:.6g} of the rows"
        )
        raise ValueError(
            f"no {curve.kind.__name__} can guarantee max_accuracy_drop={allowed_drop} "
            f"with confidence {confidence}: {cause}"
        )
    return int(passes.cumprod(0).sum()) - 1


def _as_demand(
    max_mean_rounds: float | None, max_accuracy_drop: float | None, confidence: float | None
) -> Demand:
    if max_mean_rounds is not None and max_accuracy_drop is not None:
        raise TypeError("give at most one of max_mean_rounds= and max_accuracy_drop=, got both")
    budget = inf if max_mean_rounds is None else as_float("max_mean_rounds", max_mean_rounds)
    if isnan(budget):
        raise ValueError("max_mean_rounds must be a number, got nan")
    drop = None if max_accuracy_drop is None else as_float("max_accuracy_drop", max_accuracy_drop)
    if drop is not None and not -1 <= drop < 1:
        raise ValueError(f"max_accuracy_drop must be a share of the rows, below 1, got {drop}")
    if confidence is not None:
        confidence = as_confidence(confidence)
        if drop is None or drop <= 0:
            raise ValueError(f"confidence= needs a max_accuracy_drop above 0, got {drop}")
    return Demand(budget, drop, confidence)


def calibrate(
    kind: type[Policy],
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    max_mean_rounds: float | None = None,
    max_accuracy_drop: float | None = None,
    confidence: float | None = None,
    min_rounds: int = 1,
    group: Group = None,
) -> Policy:
    """The best policy of the class `kind` on these rows. Ties go to fewer rounds.

    - With `max_mean_rounds`, or with no demand: the most accurate one within that budget.
    - With `max_accuracy_drop`: the one with the fewest rounds that loses no more than that share of
      the rows against full depth. A negative drop demands a gain.
    - With `confidence` too: that drop also holds on new rows from the same source, with at least
      that probability over the draw of these independent rows.

    A demand that no setting meets is a `ValueError`. The other arguments are `sweep`'s.

    >>> import torch
    >>> from fastexit.policies import FixedDepth
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> calibrate(FixedDepth, signals, torch.tensor([False, True, True, False]))
    FixedDepth(2)
    """
    # Checked together, or a rank would wait for one that raised, or deploy another policy.
    read = partial(_as_demand, max_mean_rounds, max_accuracy_drop, confidence)
    demands = from_every_rank(group, read)
    for rank, demand in enumerate(demands):
        if demand != demands[0]:
            raise ValueError(
                f"every rank must ask the same, but rank 0 has {demands[0]} "
                f"and rank {rank} has {demand}"
            )
    budget, drop, confidence = demands[0]

    curve = sweep(kind, signals, correct, mask, min_rounds=min_rounds, group=group)
    if drop is None:
        return curve.policy(_most_accurate(curve, budget))
    if confidence is None:
        return curve.policy(_cheapest(curve, drop))
    return curve.policy(_cheapest_certified(curve, drop, confidence))
