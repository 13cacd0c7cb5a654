"""Freezing policies on validation rows, and showing them on test rows."""

import re
from pathlib import Path

import fastexit as fx
from fastexit import policies
from fastexit.evaluation import Comparison, plot_exits, plot_rounds, plot_tradeoff

LABEL_FREE = (
    policies.EntropyBelow,
    policies.MarginAtLeast,
    policies.ConfidenceAtLeast,
    policies.Patience,
    policies.KlBelow,
    policies.EntropyChangeBelow,
    policies.RelativeChangeBelow,
    policies.CosineAtLeast,
)


def freeze(kinds, validation: fx.Recording, drop: float, group=None) -> list[policies.Policy]:
    """The cheapest policy of each class within `drop` of the best fixed depth, or else its best."""
    # Where more rounds hurt, full depth would be too easy a standard.
    best = fx.calibrate(policies.FixedDepth, validation, group=group)
    # The studies fit their validation rows, and report on test rows what that costs.
    constraint = {"max_accuracy_drop": drop, "baseline": best, "confidence": None}
    frozen = []
    for kind in kinds:
        try:
            frozen.append(fx.calibrate(kind, validation, **constraint, group=group))
        except ValueError:
            frozen.append(fx.calibrate(kind, validation, group=group))
    return frozen


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def markdown_table(results: list[Comparison]) -> str:
    lines = [
        ["policy", "accuracy", "oracle gap", "rounds", f"against {results[0].baseline.policy}"]
    ]
    for result in results:
        report, (low, high) = result.policy, result.intervals["accuracy_difference"]
        lines.append(
            [
                re.sub(r"\d\.\d{7,}", lambda number: f"{float(number[0]):.5g}", report.policy),
                f"{report.accuracy:.2%}",
                f"{report.oracle_gap:.2%}",
                f"{report.mean_rounds:.2f}",
                f"{result.accuracy_difference:+.2%} ({low:+.2%} to {high:+.2%})",
            ]
        )
    return markdown(lines)


def save_plots(
    chosen: policies.Policy, frozen: list[policies.Policy], test: fx.Recording, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplot_mosaic("ab;cb", width_ratios=[2, 3])
    report = fx.evaluate(chosen, test)
    plot_rounds(report, ax=axes["a"]).set_title("Each round")
    plot_exits(report, ax=axes["c"]).set_title("Exits")
    curves = [fx.sweep(type(policy), test) for policy in frozen]
    plot_tradeoff([*curves, report], ax=axes["b"]).set_title("Every threshold, on the test rows")
    figure.savefig(path, dpi=100)
    print(f"\nPlots: {path}")
