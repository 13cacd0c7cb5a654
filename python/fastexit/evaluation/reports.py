"""What `evaluate` and `compare` return."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fastexit._core.checks import check_choice
from fastexit.evaluation.intervals import Interval
from fastexit.evaluation.unrun import REMEDY

Metric = Literal["accuracy", "loss"]
FEW_CLUSTERS = 100
DIAGNOSES = {
    "selection": "Most errors point to selection: another round had the right answer.",
    "training": "Most errors point to training: no round had the right answer.",
    None: "The policy made no errors.",
}


def choose_metric(metric: Metric | None, has_correct: bool, has_loss: bool) -> Metric:
    if metric is None:
        return "accuracy" if has_correct else "loss"
    check_choice("metric", metric, ("accuracy", "loss"))
    if not (has_loss if metric == "loss" else has_correct):
        label = "loss" if metric == "loss" else "correct"
        raise ValueError(f"metric={metric!r} needs rows with {label}=, but these have none")
    return metric


def table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines
    )


def shown(name: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    # A loss has no scale of its own, so it keeps its leading digits.
    style = "#.5g" if "loss" in name else ".2f" if "rounds" in name else ".2%"
    return f"{value:{sign}{style}}"


def _span(name: str, interval: Interval, sign: str = "") -> str:
    return " to ".join(shown(name, end, sign) for end in interval)


def _label(name: str) -> str:
    return name.replace("_", " ")


def _scope(report: "Report") -> str:
    def count(number: int, noun: str) -> str:
        return f"{number:,} {noun}{'s' * (number != 1)}"

    clusters = "" if report.clusters is None else f" in {count(report.clusters, 'cluster')}"
    rule = "" if report.cache_rule is None else f", under cache rule {report.cache_rule!r} only"
    return f"{count(report.rows, 'row')}{clusters}{rule}"


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`. It prints as tables. Accuracies and rates are shares of rows.

    A figure is None when its labels were not given, or when it would read a round that never ran.
    """

    policy: str
    rows: int
    cache_rule: str | None
    accuracy: float | None
    mean_rounds: float
    """The rounds that must be run. For a hindsight selector, that is all of them."""
    oracle_accuracy: float | None
    """Some round is right. No policy can do better on these trajectories."""
    oracle_gap: float | None
    final_accuracy: float | None
    right_then_wrong: float | None
    """Some round is right, but the last is wrong."""
    never_right: float | None
    stopped_early: float | None
    """The part of the gap in which a later round was right. In the rest, only earlier ones were."""
    round_accuracy: tuple[float | None, ...]
    """Empty without `correct`."""
    exit_histogram: tuple[float, ...]
    """The share that exits at each round."""
    diagnosis: Literal["selection", "training"] | None
    """The cause of most errors, if there are any and the oracle is known."""
    collapsed_index: int | None
    """The round at which an adaptive policy exits nearly always, if there is one."""
    confidence: float
    intervals: dict[str, Interval]
    """By the name of the field. They take the clusters, or else the rows, as independent."""
    by: dict[int | str, "Report"] = field(default_factory=dict)
    """A report on the rows of each value of `by`."""
    loss: float | None = None
    """The mean over rows. Of a cross-entropy in nats, its exponential is the perplexity."""
    final_loss: float | None = None
    oracle_loss: float | None = None
    """The mean loss of each row's best round."""
    round_loss: tuple[float | None, ...] = ()
    clusters: int | None = None
    incomplete_rows: int = 0
    """How many rows did not run every round."""
    chance_oracle_accuracy: float | None = None
    """With `choices`: the oracle's accuracy if each row's different answers were blind guesses."""
    chance_oracle_gap: float | None = None
    """With `choices`: the oracle's gap if the answers other than the policy's were guesses.

    If `oracle_gap` is no larger, luck can explain it, and no policy can be expected to close it.
    """

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        summary = [("", "", f"{self.confidence * 100:g}% interval")]
        for name, interval in self.intervals.items():
            summary.append((_label(name), shown(name, getattr(self, name)), _span(name, interval)))
        title = f"{self.policy} on {_scope(self)}\n{table(summary)}"
        parts = [title, "\n".join(self._notes()), self._round_table(), self._by_table()]
        return "\n\n".join(filter(None, parts))

    def _notes(self) -> list[str]:
        notes = [] if self.oracle_gap is None else [DIAGNOSES[self.diagnosis]]
        if self.oracle_gap and self.stopped_early is not None:
            early = self.stopped_early / self.oracle_gap
            notes.append(f"In {early:.0%} of the gap to the oracle, it stopped too early.")
        if self.chance_oracle_accuracy is not None:
            notes.append(
                f"Blind guesses, as many as each row has different answers, would give an oracle "
                f"{self.chance_oracle_accuracy:.2%}.\nGuessing only the answers other than the "
                f"policy's would give a gap of {self.chance_oracle_gap:.2%}, against the real "
                f"{self.oracle_gap:.2%}."
            )
        if self.incomplete_rows:
            notes.append(
                f"{self.incomplete_rows:,} of the rows did not run every round, so the oracle and "
                f"the later depths are left out.\n{REMEDY}"
            )
        if self.collapsed_index is not None:
            notes.append(
                f"Collapsed: {self.exit_histogram[self.collapsed_index]:.1%} of rows exit at round "
                f"{self.collapsed_index + 1}, so this policy acts as a fixed depth."
            )
        return notes + self._caveats()

    def _caveats(self) -> list[str]:
        if self.clusters is None or self.clusters >= FEW_CLUSTERS:
            return []
        unseen = 1 - (1 - self.confidence) ** (1 / self.clusters)
        return [
            f"So few clusters may miss a kind that makes up {unseen:.0%} of all, and the intervals "
            "know only the kinds that they saw."
        ]

    def _round_table(self) -> str:
        found = {"accuracy": self.round_accuracy, "loss": self.round_loss}
        columns = {name: x for name, x in (found | {"exits": self.exit_histogram}).items() if x}
        lines = [("round", *columns)]
        for k in range(len(self.exit_histogram)):
            lines.append((str(k + 1), *(shown(name, x[k]) for name, x in columns.items())))
        return table(lines)

    def _headline(self) -> list[str]:
        names = "accuracy", "oracle_gap", "loss", "mean_rounds"
        return [name for name in names if name in self.intervals]

    def _by_table(self) -> str:
        def cells(part: Report) -> Iterator[tuple[str, str]]:
            for name in self._headline():
                yield _label(name), shown(name, getattr(part, name))
                if name in ("accuracy", "loss"):
                    yield "interval", _span(name, part.intervals[name])

        lines = [("by", "rows", *(heading for heading, _ in cells(self)))]
        for value, part in self.by.items():
            name = str(value) if str(value).isprintable() else repr(value)
            lines.append((name, f"{part.rows:,}", *(cell for _, cell in cells(part))))
        return table(lines) if self.by else ""


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Each difference is the policy's figure minus the baseline's."""

    policy: Report
    baseline: Report
    accuracy_difference: float | None
    rounds_difference: float
    intervals: dict[str, Interval]
    """By the name of the field, from each row's own difference."""
    loss_difference: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        first, names = self.policy, self.policy._headline()
        lines = [["", *map(_label, names)]]
        for one in (first, self.baseline):
            lines.append([one.policy, *(shown(name, getattr(one, name)) for name in names)])
        values, spans = ["difference"], [f"{first.confidence * 100:g}% interval"]
        for name in (f"{name.removeprefix('mean_')}_difference" for name in names):
            is_paired = name in self.intervals
            values.append(shown(name, getattr(self, name), "+") if is_paired else "")
            spans.append(_span(name, self.intervals[name], "+") if is_paired else "")
        figures = table([*lines, values, spans])
        return "\n".join([f"Paired on {_scope(first)}", figures, *first._caveats()])
