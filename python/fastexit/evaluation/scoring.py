"""`evaluate` and `compare`. Every figure comes from sums over rows, so shards simply add."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from torch import Tensor

from fastexit._core.signals import Signals
from fastexit.evaluation.exits import fixed_depth, name_of
from fastexit.evaluation.intervals import as_confidence
from fastexit.evaluation.names import Names, sorted_names
from fastexit.evaluation.outcomes import LossRange, outcomes
from fastexit.evaluation.recording import Recording
from fastexit.evaluation.reports import Comparison, Report
from fastexit.evaluation.rows import Group, Rows, as_rows
from fastexit.evaluation.shards import Extent, from_every_rank, from_every_shard
from fastexit.evaluation.totals import Columns, Figures, Scale, Totals
from fastexit.policies import FixedDepth, Policy
from fastexit.policies.base import as_policy

# With fewer rows, one exit for all of them says little about the policy.
COLLAPSED_SHARE, COLLAPSED_ROWS = 0.95, 20

SHARES = (
    "accuracy",
    "oracle_gap",
    "oracle_accuracy",
    "final_accuracy",
    "right_then_wrong",
    "never_right",
)
CHANCE = ("chance_oracle_accuracy", "chance_oracle_gap")
LOSSES = ("loss", "final_loss", "oracle_loss")
# The figures that read no round but a row's exit, with the names of their differences.
AT_EXIT = {
    "accuracy": "accuracy_difference",
    "loss": "loss_difference",
    "mean_rounds": "rounds_difference",
}
Scales = dict[str, Scale]


def _bounded(low: float, high: float) -> Scale:
    return Scale((float(low), float(high)), (low, high))


def _scales(policy: Policy | None, rows: Rows, least: float, most: float) -> Scales:
    scales: Scales = {}
    rounds = rows.shape[1]
    if rows.correct is not None:
        scales |= dict.fromkeys(SHARES, _bounded(0, 1))
    if rows.loss is not None:
        scales |= dict.fromkeys(LOSSES, Scale((-inf, inf), (least, most), origin=least))
    depth = fixed_depth(policy, rows)
    return scales | {"mean_rounds": _bounded(depth or 1, depth or rounds)}


def _difference_scales(first: Scales, second: Scales, widest_loss: float) -> Scales:
    scales = {}
    for name in (name for name in AT_EXIT if name in first):
        (low, high), (other_low, other_high) = first[name].bounds, second[name].bounds
        scale = _bounded(low - other_high, high - other_low)
        extremes = (-widest_loss, widest_loss) if name == "loss" else scale.extremes
        scales[AT_EXIT[name]] = scale._replace(extremes=extremes)
    return scales


def _differences(first: Columns, second: Columns) -> Columns:
    names = (name for name in AT_EXIT if name in first)
    columns = {AT_EXIT[name]: first[name].double() - second[name].double() for name in names}
    return columns | {"rows": first["rows"]}


def _report(
    policy: Policy | None, cache_rule: str | None, confidence: float, figures: Figures
) -> Report:
    rows, clusters, means, intervals = figures
    unknown, exits = means["unknown"], means["exit_histogram"]
    known = {name: mean for name, mean in means.items() if name in AT_EXIT or not unknown[-1]}
    found: dict[str, Any] = {
        name: known.get(name)
        for name in (*SHARES, *CHANCE, *LOSSES, "stopped_early", "mean_rounds")
    }
    for name in ("round_accuracy", "round_loss"):
        each = zip(means.get(name, ()), unknown, strict=False)
        found[name] = tuple(None if lacking else mean for mean, lacking in each)
    missed, never = known.get("oracle_gap", 0), known.get("never_right", 0)
    could_adapt = len(exits) > 1 and rows >= COLLAPSED_ROWS
    could_adapt &= policy is not None and not isinstance(policy, FixedDepth)
    collapsed = could_adapt and max(exits) >= COLLAPSED_SHARE
    return Report(
        policy=name_of(policy),
        rows=rows,
        cache_rule=cache_rule,
        **found,
        exit_histogram=tuple(exits),
        diagnosis="selection" if missed > never else "training" if never else None,
        collapsed_index=exits.index(max(exits)) if collapsed else None,
        confidence=confidence,
        intervals={name: interval for name, interval in intervals.items() if name in known},
        clusters=clusters,
        incomplete_rows=round(means["incomplete"] * rows),
    )


def _score(
    given: dict[str, object], read: Callable[[], Rows], confidence: float, group: Group
) -> tuple[list[Report], Figures | None]:
    """Each policy's report, and if there are two, the first one's differences from the second."""
    rows: Rows
    policies: Sequence[Policy | None]

    def prepare() -> tuple[Extent, tuple[LossRange, tuple[str, ...]]]:
        nonlocal rows, policies, confidence
        policies = [None if x is None else as_policy(name, x) for name, x in given.items()]
        confidence, rows = as_confidence(confidence), read()
        own_names = rows.by.names if isinstance(rows.by, Names) else ()
        request = " against ".join(map(name_of, policies))
        return Extent.of(rows, request), (LossRange.of(rows), own_names)

    extent, parts = from_every_shard(group, prepare)
    losses, names = LossRange.join([x for x, _ in parts]), sorted_names(x for _, x in parts)
    scales = [_scales(policy, rows, losses.least, losses.most) for policy in policies]
    if len(policies) == 2:
        scales.append(_difference_scales(scales[0], scales[1], losses.largest_difference()))

    def add_up() -> list[Totals]:
        columns = [outcomes(policy, rows) for policy in policies]
        by = rows.by.codes_in(names) if isinstance(rows.by, Names) else rows.by
        totals = [Totals.of(*x, by, rows.cluster) for x in zip(columns, scales, strict=False)]
        if len(policies) == 2:
            totals.append(Totals.of(_differences(*columns), scales[2], None, rows.cluster))
        return totals

    shards = list(zip(*from_every_rank(group, add_up), strict=True))

    def figures(k: int, keeps_by: bool) -> dict[int, Figures]:
        return Totals.join(shards[k], keeps_by).figures(scales[k], confidence)

    reports = []
    for k, policy in enumerate(policies):
        report = partial(_report, policy, extent.cache_rule, confidence)
        subsets = {} if rows.by is None else figures(k, True)
        by: dict[Any, Report] = {
            names[x] if names else x: report(own) for x, own in subsets.items()
        }
        reports.append(replace(report(figures(k, False)[0]), by=by))
    return reports, figures(2, False)[0] if len(policies) == 2 else None


def evaluate(
    policy: Policy | None,
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    loss: Tensor | None = None,
    cluster: Tensor | None = None,
    by: Tensor | Sequence[str] | None = None,
    confidence: float = 0.95,
    group: Group = None,
) -> Report:
    """Scores the round that `policy` selects in each row, beside the oracle and every fixed depth.

    `correct` and `loss` have the signals' shape [..., rounds]; give either or both. `mask` says
    which rows count, `cluster` which are one sample, and `by` which groups to report apart, as in
    a `Recording`. `Sampled` gets its exact expectation, and None stands for the last round that
    each row ran. A policy that the recording cannot score is a `ValueError`. With a process
    `group`, each rank passes its own rows and all get the report on the whole.

    >>> import torch
    >>> from fastexit.policies import CdfThreshold
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> report = evaluate(CdfThreshold(0.95), signals, torch.tensor([False, True, True, False]))
    >>> report.accuracy, report.mean_rounds, report.oracle_accuracy, report.diagnosis
    (0.0, 4.0, 1.0, 'selection')
    """
    read = partial(
        as_rows, signals, mask, group, correct=correct, loss=loss, cluster=cluster, by=by
    )
    return _score({"policy": policy}, read, confidence, group)[0][0]


def compare(
    policy: Policy | None,
    baseline: Policy | None,
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    loss: Tensor | None = None,
    cluster: Tensor | None = None,
    by: Tensor | Sequence[str] | None = None,
    confidence: float = 0.95,
    group: Group = None,
) -> Comparison:
    """`policy` minus `baseline`, row by row, with intervals. The arguments are `evaluate`'s.

    Use rows that played no part in choosing either policy.
    """
    read = partial(
        as_rows, signals, mask, group, correct=correct, loss=loss, cluster=cluster, by=by
    )
    reports, gains = _score({"policy": policy, "baseline": baseline}, read, confidence, group)
    assert gains is not None
    found: dict[str, Any] = {name: gains.means.get(name) for name in AT_EXIT.values()}
    return Comparison(reports[0], reports[1], **found, intervals=gains.intervals)
