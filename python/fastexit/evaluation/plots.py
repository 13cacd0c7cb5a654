"""Plots of reports and sweeps. They need matplotlib, which is the `plot` extra."""

import re
from collections.abc import Sequence
from math import isclose, isfinite, nan
from typing import TYPE_CHECKING, Any

import torch

from fastexit.evaluation.curves import Sweep
from fastexit.evaluation.recording import check_one_cache_rule
from fastexit.evaluation.reports import Metric, Report, choose_metric
from fastexit.policies import FixedDepth

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 2000
NEUTRAL = "0.35"
COLOURS = [f"C{k}" for k in range(10) if k != 7]  # C7 is a grey like that of fixed depth.


def _axes(ax: "Axes | None", x: str, y: str) -> "Axes":
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.set(xlabel=x, ylabel=y)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if y != "loss":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.3)
    ax.set_axisbelow(True)
    return ax


def _metric(metric: Metric | None, source: Report | Sweep) -> Metric:
    return choose_metric(metric, source.accuracy is not None, source.loss is not None)


def _shown(value: float, metric: Metric) -> str:
    return f"{value:#.4g}" if metric == "loss" else f"{value:.1%}"


def _oracle(ax: "Axes", source: Report | Sweep, metric: Metric) -> list[Any]:
    """Nothing, where some rounds never ran."""
    if (value := getattr(source, f"oracle_{metric}")) is None:
        return []
    rule = "" if source.cache_rule is None else f" (cache rule {source.cache_rule})"
    label = f"oracle{rule}: {_shown(value, metric)}"
    return [ax.axhline(value, color="black", ls="--", lw=1, label=label)]


def _legend(ax: "Axes", handles: list[Any]) -> "Axes":
    # Names may be the user's: a leading underscore must not hide one, nor "$" start a formula.
    legend = ax.legend(handles, [" "] * len(handles), fontsize="small", edgecolor="none")
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False, usetex=False)
    return ax


def _name(report: Report) -> str:
    """A calibrated threshold has seventeen digits, which would crowd the plot."""
    return re.sub(r"\d\.\d{7,}", lambda number: f"{float(number[0]):.6g}", report.policy)


def _point(ax: "Axes", report: Report, metric: Metric, **style: Any) -> Any:
    value, (low, high) = getattr(report, metric), report.intervals[metric]
    error = [[max(value - low, 0)], [max(high - value, 0)]] if isfinite(high - low) else None
    label = f"{_name(report)}: {_shown(value, metric)}"
    style |= {"fmt": "D", "markeredgecolor": "white", "capsize": 3, "zorder": 3}
    return ax.errorbar(report.mean_rounds, value, error, label=label, **style)


def _check_report(report: object) -> None:
    if not isinstance(report, Report):
        raise TypeError(f"report must be what evaluate returns, got {type(report).__name__}")


def plot_rounds(
    report: Report, *, metric: Metric | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The figure of each round and the oracle's, with the policy at its mean rounds.

    `metric` is "accuracy" or "loss". By default it is the first of those that the report has.
    """
    _check_report(report)
    metric = _metric(metric, report)
    ax = _axes(ax, "rounds", metric)
    values = [nan if x is None else x for x in getattr(report, f"round_{metric}")]
    curve = ax.plot(range(1, len(values) + 1), values, ".-", color=NEUTRAL, label="fixed depth")
    oracle = _oracle(ax, report, metric)
    return _legend(ax, [*oracle, *curve, _point(ax, report, metric, color="C0")])


def plot_exits(report: Report, *, ax: "Axes | None" = None) -> "Axes":
    """The share of rows that exit at each round."""
    _check_report(report)
    ax = _axes(ax, "exit round", "share of rows")
    rounds = range(1, len(report.exit_histogram) + 1)
    ax.margins(y=0.15)
    return _legend(ax, [ax.bar(rounds, report.exit_histogram, label=_name(report))])


def _check_same_rows(results: Sequence[Sweep | Report], metric: Metric) -> None:
    known = [one for one in results if getattr(one, f"oracle_{metric}") is not None]
    figures = [[getattr(x, f"{name}_{metric}") for x in known] for name in ("oracle", "final")]
    # A sweep and a report add their losses in different orders.
    is_same = all(isclose(x, each[0], rel_tol=1e-9) for each in figures for x in each)
    if not is_same or len({one.rows for one in results}) > 1:
        raise ValueError("results must come from the same rows, since they share one oracle")


def plot_tradeoff(
    results: Sequence[Sweep | Report], *, metric: Metric | None = None, ax: "Axes | None" = None
) -> "Axes":
    """`metric` against mean rounds: a line for each sweep, and a point for each report.

    A report takes the colour of its class's sweep. All must come from the same rows, which may
    have been recorded once for each policy. `metric` is `plot_rounds`'s.
    """
    if not isinstance(results, Sequence) or not results:
        raise TypeError(f"results must be a list of sweeps and reports, got {results!r:.60}")
    for result in results:
        if not isinstance(result, Sweep | Report):
            raise TypeError(f"results must hold sweeps and reports, got {type(result).__name__}")
    check_one_cache_rule(result.cache_rule for result in results)
    for result in results:
        metric = _metric(metric, result)
    assert metric is not None
    _check_same_rows(results, metric)
    ax = _axes(ax, "mean rounds", metric)
    whole = max(results, key=lambda one: getattr(one, f"oracle_{metric}") is not None)
    handles, colours = _oracle(ax, whole, metric), {FixedDepth.__name__: NEUTRAL}
    for result in results:
        name = result.kind.__name__ if isinstance(result, Sweep) else result.policy
        unused = COLOURS[(len(colours) - 1) % len(COLOURS)]
        colour = colours.setdefault(name.partition("(")[0], unused)
        if isinstance(result, Report):
            handles.append(_point(ax, result, metric, color=colour))
            continue
        spread = torch.linspace(0, len(result) - 1, MAX_POINTS, dtype=torch.float64, device="cpu")
        shown = result.mean_rounds.argsort()[spread.round().long().unique()]
        style = "-" if result.thresholds.is_floating_point() else ".-"
        x, y = result.mean_rounds[shown].tolist(), getattr(result, metric)[shown].tolist()
        handles += ax.plot(x, y, style, color=colour, label=name)
    return _legend(ax, handles)
