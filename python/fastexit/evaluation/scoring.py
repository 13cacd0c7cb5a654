"""`evaluate` and `compare`. Every figure comes from sums over rows, so shards simply add."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_tensor, check_dtype
from fastexit._core.signals import Signals
from fastexit.evaluation.intervals import (
    as_confidence,
    mean_interval,
    paired_interval,
    share_interval,
)
from fastexit.evaluation.recording import Recording, as_rows
from fastexit.evaluation.reports import Comparison, Report
from fastexit.evaluation.shards import Extent, Group, from_every_shard
from fastexit.ops.halt import exit_mass
from fastexit.policies import FixedDepth, Policy, Sampled
from fastexit.policies.base import as_policy, describe
from fastexit.policies.gates import gate_keywords
from fastexit.policies.hindsight import Hindsight

# With fewer rows, one exit for all of them says little about the policy.
COLLAPSED_SHARE, COLLAPSED_ROWS = 0.95, 20

Columns = dict[str, Tensor]  # Rows first, on the CPU.


def _exits(policy: Policy, rows: Recording) -> Tensor:
    """Each row's chance of exiting at each round."""
    count, rounds = rows.correct.shape
    if type(policy) is Sampled:
        mass = exit_mass(**gate_keywords(rows.signals, policy.min_rounds, policy)).cpu().double()
        # What is left at a NaN gate exits at the last round.
        unknown = mass[:, -1].isnan()
        mass[unknown, -1] = (1 - mass[unknown, :-1].nansum(-1)).clamp(min=0)
        mass = mass.nan_to_num()
        return mass / mass.sum(-1, keepdim=True)
    index = policy.decide(rows.signals)
    check_dtype(
        f"the index from {describe(policy)}", as_tensor("decide's index", index), INTEGER_DTYPES
    )
    if index.shape != (count,) or ((index < 0) | (index >= rounds)).any():
        raise ValueError(
            f"{describe(policy)}'s decide must give one index from 0 to {rounds - 1} a row"
        )
    return index.cpu()[:, None] == torch.arange(rounds, device="cpu")


def _outcomes(policy: Policy, rows: Recording) -> Columns:
    exits, correct = _exits(policy, rows), rows.correct.cpu()
    count, rounds = correct.shape
    number = torch.arange(1, rounds + 1, dtype=torch.int32, device="cpu")
    last_right = (correct * number).amax(-1, keepdim=True)
    cost = (exits * (rounds if isinstance(policy, Hindsight) else number)).sum(-1)
    missed = exits * ~correct
    return {
        "rows": torch.ones(count, dtype=torch.bool, device="cpu"),
        "right": (exits * correct).sum(-1),
        "cost": cost,
        "cost_squared": cost.square(),
        "ever_right": last_right[:, 0] > 0,
        "early": (missed * (number < last_right)).sum(-1),
        "late": (missed * ((number > last_right) & (last_right > 0))).sum(-1),
        "correct": correct,
        "exits": exits,
    }


class Tally(NamedTuple):
    """Columns summed over the rows of each value of `by`."""

    by: Tensor
    sums: Columns

    @staticmethod
    def of(columns: Columns, by: Tensor | None = None) -> "Tally":
        if by is None:
            sums = {name: x.sum(0, keepdim=True).double() for name, x in columns.items()}
            return Tally(torch.zeros(1, dtype=torch.int64, device="cpu"), sums)
        values, place = by.cpu().unique(return_inverse=True)
        sums = {}
        for name, column in columns.items():
            zeros = column.new_zeros(len(values), *column.shape[1:], dtype=torch.float64)
            sums[name] = zeros.index_add_(0, place, column.double())
        return Tally(values, sums)

    @staticmethod
    def join(parts: Sequence["Tally"]) -> "Tally":
        columns = {name: torch.cat([part.sums[name] for part in parts]) for name in parts[0].sums}
        return Tally.of(columns, torch.cat([part.by for part in parts]))

    def total(self) -> dict[str, Any]:
        return {name: sums.sum(0).tolist() for name, sums in self.sums.items()}

    def each(self) -> dict[int, dict[str, Any]]:
        lists = {name: sums.tolist() for name, sums in self.sums.items()}
        values = enumerate(self.by.tolist())
        return {value: {name: lists[name][k] for name in lists} for k, value in values}


def _report(
    policy: Policy, cache_rule: str | None, confidence: float, sums: dict[str, Any]
) -> Report:
    rows, rounds = int(sums["rows"]), len(sums["exits"])
    missed, never = sums["early"] + sums["late"], rows - sums["ever_right"]
    counts = {
        "accuracy": sums["right"],
        "oracle_gap": missed,
        "oracle_accuracy": sums["ever_right"],
        "final_accuracy": sums["correct"][-1],
        "right_then_wrong": sums["ever_right"] - sums["correct"][-1],
        "never_right": never,
    }
    shares = {name: count / rows for name, count in counts.items()}
    intervals = {name: share_interval(share, rows, confidence) for name, share in shares.items()}
    intervals["mean_rounds"] = mean_interval(
        sums["cost"], sums["cost_squared"], rows, (1.0, float(rounds)), confidence
    )
    busiest = max(sums["exits"])
    could_adapt = rounds > 1 and rows >= COLLAPSED_ROWS and not isinstance(policy, FixedDepth)
    collapsed = could_adapt and busiest >= COLLAPSED_SHARE * rows
    return Report(
        policy=describe(policy),
        rows=rows,
        cache_rule=cache_rule,
        **shares,
        mean_rounds=sums["cost"] / rows,
        stopped_early=sums["early"] / rows,
        round_accuracy=tuple(count / rows for count in sums["correct"]),
        exit_histogram=tuple(count / rows for count in sums["exits"]),
        diagnosis="selection" if missed > never else "training" if never else None,
        collapsed_index=sums["exits"].index(busiest) if collapsed else None,
        confidence=confidence,
        intervals=intervals,
    )


def _score(
    policies: Sequence[Policy], read: Callable[[], Recording], confidence: float, group: Group
) -> tuple[list[Report], dict[str, float]]:
    """Each policy's report, and the sums of the first one's differences from the last."""
    confidence = as_confidence(confidence)

    def on_this_shard() -> tuple[Extent, tuple[bool, list[Tally]]]:
        rows = read()
        outcomes = [_outcomes(policy, rows) for policy in policies]
        gains = {name: outcomes[0][name] - outcomes[-1][name] for name in ("right", "cost")}
        gains |= {f"{name}_squared": gain.square() for name, gain in gains.items()}
        tallies = [*(Tally.of(columns, rows.by) for columns in outcomes), Tally.of(gains)]
        request = " against ".join(map(describe, policies)) + " with by=" * (rows.by is not None)
        return Extent.of(rows, request), (rows.by is not None, tallies)

    extent, parts = from_every_shard(group, on_this_shard)
    *tallies, gains = map(Tally.join, zip(*(tallies for _, tallies in parts), strict=True))
    has_by, reports = parts[0][0], []
    for policy, tally in zip(policies, tallies, strict=True):
        report = partial(_report, policy, extent.cache_rule, confidence)
        by = {value: report(sums) for value, sums in tally.each().items()} if has_by else {}
        reports.append(replace(report(tally.total()), by=by))
    return reports, gains.total()


def evaluate(
    policy: Policy,
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    by: Tensor | None = None,
    confidence: float = 0.95,
    group: Group = None,
) -> Report:
    """Scores the round that `policy` selects in each row, beside the oracle and every fixed depth.

    `correct` has the signals' shape [..., rounds]. `mask` says which rows count, and `by` gives
    each row an integer to report by; both are [...]. `Sampled` gets its exact expectation. With a
    process `group`, each rank passes its own rows and all get the report on the whole.

    >>> from fastexit.policies import CdfThreshold
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> report = evaluate(CdfThreshold(0.95), signals, torch.tensor([False, True, True, False]))
    >>> report.accuracy, report.mean_rounds, report.oracle_accuracy, report.diagnosis
    (0.0, 4.0, 1.0, 'selection')
    """
    read = partial(as_rows, signals, correct, mask, by)
    return _score([as_policy("policy", policy)], read, confidence, group)[0][0]


def compare(
    policy: Policy,
    baseline: Policy,
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    by: Tensor | None = None,
    confidence: float = 0.95,
    group: Group = None,
) -> Comparison:
    """`policy` minus `baseline`, row by row, with intervals. The arguments are `evaluate`'s.

    Use rows that played no part in choosing either policy.
    """
    policies = [as_policy("policy", policy), as_policy("baseline", baseline)]
    read = partial(as_rows, signals, correct, mask, by)
    (first, second), gains = _score(policies, read, confidence, group)
    rows, widest = first.rows, len(first.round_accuracy) - 1.0
    intervals = {
        "accuracy_difference": paired_interval(
            gains["right"], gains["right_squared"], rows, first.confidence
        ),
        "rounds_difference": mean_interval(
            gains["cost"], gains["cost_squared"], rows, (-widest, widest), first.confidence
        ),
    }
    return Comparison(first, second, gains["right"] / rows, gains["cost"] / rows, intervals)
