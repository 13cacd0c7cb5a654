"""Choosing a policy's setting on validation data."""

from collections.abc import Callable
from functools import partial
from math import inf

from torch import Tensor

from fastexit._core.autocast import without_gradients
from fastexit._core.signals import Signals
from fastexit.evaluation.constraints import Constraint, checked, rows_for
from fastexit.evaluation.curves import Sweep, sweep_rows
from fastexit.evaluation.exits import fixed_depth
from fastexit.evaluation.guarantees import TooFewSamples
from fastexit.evaluation.recording import Recording
from fastexit.evaluation.reports import Metric
from fastexit.evaluation.reruns import Reruns
from fastexit.evaluation.rows import INDEPENDENT_RULES, Group, Rows, as_rows
from fastexit.evaluation.search import Outcome, Search, tolerance
from fastexit.evaluation.shards import from_every_rank
from fastexit.policies import FixedDepth, Policy
from fastexit.policies.base import as_policy, describe


def _best_within(curve: Sweep, mean_rounds: Tensor, loss: Tensor, budget: float | None) -> int:
    """Settings come most cautious first, so ties go to the last one."""
    budget = inf if budget is None else budget
    if mean_rounds.min() > budget:
        raise ValueError(
            f"no {curve.kind.__name__} meets max_mean_rounds={budget}: "
            f"the fewest that it can run here is {mean_rounds.min():.6g}"
        )
    loss = loss.masked_fill(mean_rounds > budget, inf)
    return int((loss <= loss.min() + tolerance(curve)).nonzero()[-1])


def _same_on_every_rank(given: Callable[[], Constraint], group: Group) -> Constraint:
    """All ranks check together, so none hangs on one that raised, or gets a different policy."""
    first, *others = from_every_rank(group, given)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"every rank must ask the same, but rank 0 has {first} and rank {rank} has {other}"
            )
    return first


def calibrate(
    kind: type[Policy],
    signals: Signals | Recording | Callable[[Policy | None], Recording],
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    loss: Tensor | None = None,
    cluster: Tensor | None = None,
    max_mean_rounds: float | None = None,
    max_accuracy_drop: float | None = None,
    max_loss_increase: float | None = None,
    baseline: Policy | None = None,
    confidence: float | None = 0.95,
    loss_bounds: tuple[float, float] | None = None,
    metric: Metric | None = None,
    min_rounds: int = 1,
    group: Group = None,
) -> Policy:
    """The best policy of the class `kind` under a constraint. Ties go to fewer rounds.

    - With `max_accuracy_drop`, `max_loss_increase` or both: the one with the fewest rounds that
      stays within that of `baseline`, which is the last round by default. The limit holds on new
      data from the same source, with probability `confidence`. Clusters of uneven size need more
      samples, and so does a baseline that is shallower than the last round.
    - For a loss, the guarantee is approximate: it uses a one-sided confidence interval, and with
      too little data returns full depth. It is exact if `loss_bounds=(low, high)` gives a range
      that no row's loss can leave.
    - With `confidence=None`, the limit is fitted to these rows only. It may then be 0, or
      negative to ask for a gain.
    - With `max_mean_rounds`, or with no constraint: the best one on these rows within that budget,
      by `metric`. That is "accuracy" if the rows have `correct`, and otherwise "loss".

    Under the cache rules "copy_exit" and "skip", pass a function in place of `signals`. It takes a
    policy and returns a `Recording` of the same rows run with that policy. It is called with None
    for full depth, whose signals give about a dozen candidates. Those then run, the most cautious
    first, and take the same tests.

    A constraint that no setting meets is a `ValueError`. The other arguments are `sweep`'s.

    >>> import torch
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> calibrate(FixedDepth, signals, torch.tensor([False, True, True, False]))
    FixedDepth(2)
    >>> loss = torch.tensor([3, 2, 1.1, 1])
    >>> calibrate(FixedDepth, signals, loss=loss, max_loss_increase=0.2, confidence=None)
    FixedDepth(3)
    """

    def as_constraint() -> Constraint:
        nonlocal baseline
        baseline = None if baseline is None else as_policy("baseline", baseline)
        name = None if baseline is None else describe(baseline)
        limits = max_mean_rounds, max_accuracy_drop, max_loss_increase
        return checked(Constraint(*limits, confidence, loss_bounds, metric, name))

    def read(policy: Policy | None) -> Rows:
        if callable(signals):
            with without_gradients():
                data: Signals | Recording = signals(policy)
            if not isinstance(data, Recording):
                raise TypeError(f"the function must return a Recording, got {type(data).__name__}")
        else:
            data = signals
        rows = as_rows(data, mask, group, correct=correct, loss=loss, cluster=cluster)
        if policy is None:
            rows.check_full_depth("calibrate")
        return rows_for(constraint, rows)

    constraint = _same_on_every_rank(as_constraint, group)
    swept = sweep_rows(kind, partial(read, None), None, min_rounds, group)
    curve, reruns = swept.sweep, Reruns(swept, read, group)
    can_rerun = callable(signals) and curve.cache_rule not in INDEPENDENT_RULES
    must_rerun = can_rerun and kind is not FixedDepth
    checked_kind = FixedDepth if must_rerun else kind
    from_every_rank(group, partial(swept.rows.check_every_setting, "calibrate", checked_kind))

    if not constraint.limits():
        budget = constraint.max_mean_rounds
        if must_rerun:
            points, mean_rounds, losses = reruns.curve(constraint)
            return curve.policy(points[_best_within(curve, mean_rounds, losses, budget)])
        swept_losses = curve.loss if curve.accuracy is None else -curve.accuracy
        assert swept_losses is not None
        return curve.policy(_best_within(curve, curve.mean_rounds, swept_losses, budget))

    if can_rerun and baseline is not None and fixed_depth(baseline, swept.rows) is None:
        reference = reruns.outcome(baseline)
    else:
        reference = Outcome.of(baseline, swept.rows, group)
    search = Search(swept, constraint, reference, group)
    try:
        return curve.policy(reruns.cheapest(search) if must_rerun else search.cheapest())
    except TooFewSamples as error:
        raise search.refusal(str(error)) from None
