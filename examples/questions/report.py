"""The study's figures, table and plot. As a program, it plots several runs side by side."""

import argparse
import json
from pathlib import Path

import fastexit as fx
from fastexit.policies import FixedDepth, Policy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from examples.findings import markdown

TRAINED, BEST = "model's depth", "best depth"


def figures(rules: dict[str, Policy], data: fx.Recording) -> dict:
    """Each difference is from the fixed depth that the validation questions chose."""
    found = {}
    for name, rule in rules.items():
        result = fx.compare(rule, rules[BEST], data)
        found[name] = {
            "policy": result.policy.policy,
            "accuracy": result.policy.accuracy,
            "interval": result.policy.intervals["accuracy"],
            "difference": result.accuracy_difference,
            "difference_interval": result.intervals["accuracy_difference"],
            "mean_rounds": result.policy.mean_rounds,
        }
    best = fx.evaluate(rules[BEST], data)
    depths = [fx.evaluate(FixedDepth(k + 1), data) for k in range(len(best.round_accuracy))]
    return {
        "questions": best.rows,
        "round_accuracy": best.round_accuracy,
        "round_intervals": [one.intervals["accuracy"] for one in depths],
        "round_loss": best.round_loss,
        "oracle": best.oracle_accuracy,
        "oracle_interval": best.intervals["oracle_accuracy"],
        "chance_oracle": best.accuracy + best.chance_oracle_gap,
        "rules": found,
    }


def read(folder: Path, name: str) -> dict:
    return json.loads((folder / f"{name}.json").read_text())


def _percent(value: float, interval: list[float], sign: str = "") -> str:
    value, low, high = (f"{100 * x:{sign}.1f}" for x in (value, *interval))
    return f"{value} ({low} to {high})"


def table(folder: Path) -> str:
    validation, test, timing = (read(folder, name) for name in ("validation", "test", "timing"))
    lines = [["rule", "validation, %", "test, %", "difference", "rounds", "speed-up"]]
    for name, found in test["rules"].items():
        difference = _percent(found["difference"], found["difference_interval"], "+")
        lines.append(
            [
                name,
                f"{100 * validation['rules'][name]['accuracy']:.1f}",
                _percent(found["accuracy"], found["interval"]),
                "" if name == BEST else difference,
                f"{found['mean_rounds']:.2f}",
                f"{timing[TRAINED]['seconds'] / timing[name]['seconds']:.2f}x",
            ]
        )
    oracle = _percent(test["oracle"], test["oracle_interval"])
    for name, key in ("oracle", "oracle"), ("oracle by luck", "chance_oracle"):
        shown = oracle if key == "oracle" else f"{100 * test[key]:.1f}"
        lines.append([name, f"{100 * validation[key]:.1f}", shown, "", "", ""])
    return markdown(lines)


def _draw(ax: Axes, test: dict) -> None:
    depths, rules = range(1, len(test["round_accuracy"]) + 1), dict(test["rules"])
    ax.axhline(test["oracle"], color="black", ls="--", lw=1, label="oracle")
    ax.axhline(test["chance_oracle"], color="black", ls=":", lw=1, label="oracle by luck")
    ax.plot(depths, test["round_accuracy"], ".-", color="0.35", label="fixed depth")
    ax.fill_between(depths, *zip(*test["round_intervals"], strict=True), color="0.9", zorder=0)
    ax.axvline(rules.pop(TRAINED)["mean_rounds"], color="0.6", lw=1, label=TRAINED)
    for (name, found), marker in zip(rules.items(), "soD^vP", strict=False):
        point = found["mean_rounds"], found["accuracy"]
        ax.plot(*point, marker, markersize=8, markerfacecolor="none", label=name)
    ax.set(xlabel="mean rounds")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.spines[["top", "right"]].set_visible(False)


def plot(runs: dict[str, Path], path: Path) -> None:
    """A panel for each output folder, under its title. The band is each depth's 95% interval."""
    figure = Figure(figsize=(2 + 4.5 * len(runs), 4.2), layout="constrained")
    axes = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    legend = {}
    for ax, (title, folder) in zip(axes, runs.items(), strict=True):
        _draw(ax, read(folder, "test"))
        ax.set_title(title, parse_math=False)
        legend |= {line.get_label(): line for line in ax.lines}
    axes[0].set_ylabel("accuracy")
    figure.legend(legend.values(), legend, loc="outside right center", edgecolor="none")
    figure.savefig(path, dpi=100)
    print(f"\nPlot: {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    options = parser.parse_args()
    plot({folder.name.replace("-", " "): folder for folder in options.folders}, options.image)
