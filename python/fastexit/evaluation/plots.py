"""Plots of reports and sweeps. They need matplotlib, which is the `plot` extra."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexit.evaluation.curves import Sweep
from fastexit.evaluation.recording import check_one_cache_rule
from fastexit.evaluation.reports import Report
from fastexit.policies import FixedDepth

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 2000
NEUTRAL = "0.35"
COLOURS = [f"C{k}" for k in range(10) if k != 7]  # C7 is a grey like that of fixed depth.


def _axes(ax: "Axes | None", x: str, y: str) -> "Axes":
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.set(xlabel=x, ylabel=y)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.3)
    ax.set_axisbelow(True)
    return ax


def _oracle(ax: "Axes", source: Report | Sweep) -> Any:
    rule = "" if source.cache_rule is None else f" (cache rule {source.cache_rule})"
    label = f"oracle{rule}: {source.oracle_accuracy:.1%}"
    return ax.axhline(source.oracle_accuracy, color="black", ls="--", lw=1, label=label)


def _legend(ax: "Axes", handles: list[Any]) -> "Axes":
    # Names may be the user's: a leading underscore must not hide one, nor "$" start a formula.
    legend = ax.legend(handles, [" "] * len(handles), fontsize="small", edgecolor="none")
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False, usetex=False)
    return ax


def _name(report: Report) -> str:
    """A calibrated threshold has seventeen digits, which would crowd the plot."""
    return re.sub(r"\d\.\d{7,}", lambda number: f"{float(number[0]):.6g}", report.policy)


def _point(ax: "Axes", report: Report, **style: Any) -> Any:
    low, high = report.intervals["accuracy"]
    error = [[max(report.accuracy - low, 0)], [max(high - report.accuracy, 0)]]
    label = f"{_name(report)}: {report.accuracy:.1%}"
    style |= {"fmt": "D", "markeredgecolor": "white", "capsize": 3, "zorder": 3}
    return ax.errorbar(report.mean_rounds, report.accuracy, error, label=label, **style)


def _check_report(report: object) -> None:
    if not isinstance(report, Report):
        raise TypeError(f"report must be what evaluate returns, got {type(report).__name__}")


def plot_rounds(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """The accuracy of each round, under the oracle, with the policy at its mean rounds."""
    _check_report(report)
    ax = _axes(ax, "rounds", "accuracy")
    rounds = range(1, len(report.round_accuracy) + 1)
    curve = ax.plot(rounds, report.round_accuracy, ".-", color=NEUTRAL, label="fixed depth")
    return _legend(ax, [_oracle(ax, report), *curve, _point(ax, report, color="C0")])


def plot_exits(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """The share of rows that exit at each round."""
    _check_report(report)
    ax = _axes(ax, "exit round", "share of rows")
    rounds = range(1, len(report.exit_histogram) + 1)
    ax.margins(y=0.15)
    return _legend(ax, [ax.bar(rounds, report.exit_histogram, label=_name(report))])


def plot_tradeoff(results: Sequence[Sweep | Report], *, ax: "Axes | None" = None) -> "Axes":
    """Accuracy against mean rounds: a line for each sweep, and a point for each report.

    A report takes the colour of its class's sweep. All must come from the same rows.
    """
    if not isinstance(results, Sequence) or not results:
        raise TypeError(f"results must be a list of sweeps and reports, got {results!r:.60}")
    for result in results:
        if not isinstance(result, Sweep | Report):
            raise TypeError(f"results must hold sweeps and reports, got {type(result).__name__}")
    check_one_cache_rule(result.cache_rule for result in results)
    if len({(one.rows, one.oracle_accuracy, one.final_accuracy) for one in results}) > 1:
        raise ValueError("results must come from the same rows, since they share one oracle")
    ax = _axes(ax, "mean rounds", "accuracy")
    handles, colours = [_oracle(ax, results[0])], {FixedDepth.__name__: NEUTRAL}
    for result in results:
        name = result.kind.__name__ if isinstance(result, Sweep) else result.policy
        unused = COLOURS[(len(colours) - 1) % len(COLOURS)]
        colour = colours.setdefault(name.partition("(")[0], unused)
        if isinstance(result, Report):
            handles.append(_point(ax, result, color=colour))
            continue
        spread = torch.linspace(0, len(result) - 1, MOST_POINTS, dtype=torch.float64, device="cpu")
        shown = result.mean_rounds.argsort()[spread.round().long().unique()]
        style = "-" if result.thresholds.is_floating_point() else ".-"
        x, y = result.mean_rounds[shown].tolist(), result.accuracy[shown].tolist()
        handles += ax.plot(x, y, style, color=colour, label=name)
    return _legend(ax, handles)
