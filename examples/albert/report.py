"""The study's table and plot, from the files that its stages wrote."""

import json
from pathlib import Path

import fastexit as fx
from fastexit.evaluation import Comparison, plot_tradeoff
from matplotlib.figure import Figure

from examples.findings import markdown

FULL = "all rounds"


def figures(result: Comparison) -> dict:
    kept = "policy", "rows", "accuracy", "mean_rounds", "oracle_accuracy", "round_accuracy"
    return {name: getattr(result.policy, name) for name in kept} | {
        "difference": result.accuracy_difference,
        "interval": result.intervals["accuracy_difference"],
    }


def read(folder: Path, name: str) -> dict:
    return json.loads((folder / f"{name}.json").read_text())


def speed_up(timing: dict, name: str) -> float:
    return timing[FULL]["seconds"] / timing[name]["seconds"]


def equal_depth(found: dict) -> str:
    """In hindsight, the least fixed depth that is right as often as the rule."""
    depths = enumerate(found["round_accuracy"], 1)
    half_a_sentence = 0.5 / found["rows"]
    return next((str(k) for k, own in depths if own > found["accuracy"] - half_a_sentence), "none")


def table(folder: Path) -> str:
    dev, test, timings = (read(folder, name) for name in ("dev", "test", "timing"))
    lines = [["rule", "dev rounds", "accuracy, %", "difference", "rounds", "equal depth"]]
    lines[0] += [f"batch {rows}" for rows in timings]
    for name, found in test.items():
        low, high = (100 * end for end in found["interval"])
        difference = f"{100 * found['difference']:+.2f} ({low:+.1f} to {high:+.1f})"
        line = [name, f"{dev[name]['mean_rounds']:.2f}", f"{100 * found['accuracy']:.2f}"]
        line += ["" if name == FULL else difference, f"{found['mean_rounds']:.2f}"]
        line.append(equal_depth(found))
        for timing in timings.values():
            seconds = f"{timing[name]['seconds']:.1f} s"
            line.append(seconds if name == FULL else f"{speed_up(timing, name):.2f}x")
        lines.append(line)
    return markdown(lines)


def plot(folder: Path, rules: dict[str, fx.policies.Policy], test: fx.Recording) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    tradeoff, speed = figure.subplots(1, 2, width_ratios=[3, 2])
    rules = {name: policy for name, policy in rules.items() if name != FULL}
    curves = [fx.sweep(type(policy), test) for policy in rules.values()]
    plot_tradeoff([*curves, *(fx.evaluate(one, test) for one in rules.values())], ax=tradeoff)
    tradeoff.set_title("Every setting on test, and those chosen on dev")

    timings = read(folder, "timing")
    width = 0.8 / len(timings)
    for k, (rows, timing) in enumerate(timings.items()):
        places = [place - 0.4 + (k + 0.5) * width for place in range(len(rules))]
        heights = [speed_up(timing, name) for name in rules]
        bars = speed.bar(places, heights, width, color=f"C{4 + 5 * k}", label=f"batch {rows}")
        speed.bar_label(bars, fmt="%.2f")
    speed.set_xticks(range(len(rules)), rules)
    speed.set(title="Measured on the test sentences", ylabel=f"speed-up over {FULL}")
    speed.margins(y=0.2)
    speed.spines[["top", "right"]].set_visible(False)
    speed.legend(ncols=len(timings), edgecolor="none")
    figure.savefig(folder / "plots.png", dpi=100)
    print(f"\nPlots: {folder / 'plots.png'}")
