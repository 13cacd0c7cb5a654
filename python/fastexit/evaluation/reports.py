"""What `evaluate` and `compare` return."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fastexit.evaluation.intervals import Interval

DIAGNOSES = {
    "selection": "Most errors point to selection: another round had the right answer.",
    "training": "Most errors point to training: no round had the right answer.",
    None: "The policy made no errors.",
}


def _table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines
    )


def _estimate(value: float, interval: Interval, style: str) -> tuple[str, str]:
    return f"{value:{style}}", f"{interval[0]:{style}} to {interval[1]:{style}}"


def _scope(rows: int, cache_rule: str | None) -> str:
    rule = "" if cache_rule is None else f", under cache rule {cache_rule!r} only"
    return f"{rows:,} row{'s' * (rows != 1)}{rule}"


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`. It prints as tables. Accuracies and rates are shares of rows."""

    policy: str
    rows: int
    cache_rule: str | None
    accuracy: float
    mean_rounds: float
    """The rounds that must be run. For a hindsight selector, that is all of them."""
    oracle_accuracy: float
    """Some round is right. No policy can do better on these trajectories."""
    oracle_gap: float
    final_accuracy: float
    right_then_wrong: float
    """Some round is right, but the last is wrong."""
    never_right: float
    stopped_early: float
    """The part of the gap in which a later round was right. In the rest, only earlier ones were."""
    round_accuracy: tuple[float, ...]
    exit_histogram: tuple[float, ...]
    """The share that exits at each round."""
    diagnosis: Literal["selection", "training"] | None
    """The cause of most errors, if there are any."""
    collapsed_index: int | None
    """The round at which an adaptive policy exits nearly always, if there is one."""
    confidence: float
    intervals: dict[str, Interval]
    """By the name of the field. They take the rows as independent."""
    by: dict[int, "Report"] = field(default_factory=dict)
    """A report on the rows of each value of `by`."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        summary = [("", "", f"{self.confidence * 100:g}% interval")]
        for name, interval in self.intervals.items():
            style = ".2f" if name == "mean_rounds" else ".2%"
            label = name.replace("_", " ")
            summary.append((label, *_estimate(getattr(self, name), interval, style)))
        notes = [DIAGNOSES[self.diagnosis]]
        if self.oracle_gap:
            early = self.stopped_early / self.oracle_gap
            notes.append(f"In {early:.0%} of the gap to the oracle, it stopped too early.")
        if self.collapsed_index is not None:
            notes.append(
                f"Collapsed: {self.exit_histogram[self.collapsed_index]:.1%} of rows exit at round "
                f"{self.collapsed_index + 1}, so this policy acts as a fixed depth."
            )
        rounds = [("round", "accuracy", "exits")]
        for k, shares in enumerate(zip(self.round_accuracy, self.exit_histogram, strict=True), 1):
            rounds.append((str(k), f"{shares[0]:.2%}", f"{shares[1]:.2%}"))
        title = f"{self.policy} on {_scope(self.rows, self.cache_rule)}"
        parts = [f"{title}\n{_table(summary)}", "\n".join(notes), _table(rounds)]
        return "\n\n".join([*parts, self._by_table()] if self.by else parts)

    def _by_table(self) -> str:
        lines = [("by", "rows", "accuracy", "interval", "oracle gap", "mean rounds")]
        for value, part in self.by.items():
            accuracy = _estimate(part.accuracy, part.intervals["accuracy"], ".2%")
            gap, rounds = f"{part.oracle_gap:.2%}", f"{part.mean_rounds:.2f}"
            lines.append((str(value), f"{part.rows:,}", *accuracy, gap, rounds))
        return _table(lines)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Each difference is the policy's figure minus the baseline's."""

    policy: Report
    baseline: Report
    accuracy_difference: float
    rounds_difference: float
    intervals: dict[str, Interval]
    """By the name of the field, from each row's own difference."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        first = self.policy
        lines = [("", "accuracy", "oracle gap", "mean rounds")]
        for one in (first, self.baseline):
            shares = f"{one.accuracy:.2%}", f"{one.oracle_gap:.2%}"
            lines.append((one.policy, *shares, f"{one.mean_rounds:.2f}"))
        right = _estimate(self.accuracy_difference, self.intervals["accuracy_difference"], "+.2%")
        rounds = _estimate(self.rounds_difference, self.intervals["rounds_difference"], "+.2f")
        lines.append(("difference", right[0], "", rounds[0]))
        lines.append((f"{first.confidence * 100:g}% interval", right[1], "", rounds[1]))
        return f"Paired on {_scope(first.rows, first.cache_rule)}\n{_table(lines)}"
