"""Tables of every run of the study in a folder: the mean over seeds, and its range."""

import argparse
import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import mean

from examples.findings import markdown
from examples.study.objectives import OBJECTIVES

BANDS = (4, 8, 12, 16, 24, 36)  # The longest length in each line of a table.


def spread(values, scale: float = 100, digits: int = 1) -> str:
    values = [scale * value for value in values]
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, mean, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def figures(reports: list[dict]) -> list[str]:
    return [
        spread(report["accuracy"] for report in reports),
        spread(report["oracle_gap"] for report in reports),
        spread((report["mean_rounds"] for report in reports), 1, 2),
        spread(min(part["accuracy"] for part in report["by"].values()) for report in reports),
    ]


def policy_table(runs: list[dict]) -> str:
    """Every policy, on the models of one objective."""
    lines = [["policy", "accuracy, %", "oracle gap", "rounds", "worst subset, %"]]
    calibrated = len(runs[0]["policies"]) - len(OBJECTIVES[runs[0]["objective"]].as_published)
    for k, reports in enumerate(zip(*(run["policies"] for run in runs), strict=True)):
        name = reports[0]["policy"]
        lines.append([name.partition("(")[0] if k < calibrated else name, *figures(reports)])
    return markdown(lines)


def objective_table(groups: dict[tuple[str, str], list[dict]]) -> str:
    lines = [["task", "objective", "seeds", "policy", "accuracy, %", "oracle gap", "rounds"]]
    for names, runs in groups.items():
        own, heading = OBJECTIVES[names[1]].kind.__name__, [*names, str(len(runs))]
        for kind in dict.fromkeys([own, "EntropyBelow", "FixedDepth"]):
            reports = [
                next(one for one in run["policies"] if one["policy"].startswith(kind))
                for run in runs
            ]
            lines.append([*heading, kind, *figures(reports)[:3]])
            heading = [""] * len(heading)
    return markdown(lines)


def depth_table(groups: dict[tuple[str, str], list[dict]]) -> str:
    lines = [["task", "objective", "trained depth, %", "4 times that, %", "frozen policy, %"]]
    for names, runs in groups.items():
        deep, trained = [run["deep"] for run in runs], len(runs[0]["policies"][0]["round_accuracy"])
        fixed = [spread(one["round_accuracy"][k] for one in deep) for k in (trained - 1, -1)]
        lines.append([*names, *fixed, spread(one["accuracy"] for one in deep)])
    return markdown(lines)


def time_table(groups: dict[tuple[str, str], list[dict]]) -> str:
    lines = [["task", "objective", "CPU time of training, s"]]
    for names, runs in groups.items():
        if seconds := [run["training_seconds"] for run in runs if run.get("training_seconds")]:
            lines.append([*names, spread(seconds, 1)])
    return markdown(lines)


def length_table(runs: list[dict]) -> str:
    """The frozen policy beside the oracle, on the lengths of training and beyond them."""
    lines = [["length", "policy, %", "oracle, %", "trained depth, %", "policy's rounds"]]
    trained = len(runs[0]["policies"][1]["round_accuracy"])
    by_length = [run["policies"][1]["by"] | run["longer"]["by"] for run in runs]
    bands = groupby(sorted(by_length[0], key=int), lambda length: bisect_left(BANDS, int(length)))
    for _, [*lengths] in bands:
        band = [[found[length] for length in lengths if length in found] for found in by_length]
        accuracies = (
            itemgetter("accuracy"),
            itemgetter("oracle_accuracy"),
            lambda report: report["round_accuracy"][trained - 1],
        )
        cells = [spread(pooled(reports, figure) for reports in band) for figure in accuracies]
        rounds = spread((pooled(reports, itemgetter("mean_rounds")) for reports in band), 1)
        lines.append([f"{lengths[0]} to {lengths[-1]}", *cells, rounds])
    return markdown(lines)


def pooled(reports: list[dict], figure: Callable[[dict], float]) -> float:
    return sum(figure(one) * one["rows"] for one in reports) / sum(one["rows"] for one in reports)


def summarize(folder: Path) -> str:
    runs = [json.loads(path.read_text()) for path in folder.glob("*/findings.json")]
    if not runs:
        raise SystemExit(f"{folder} holds no runs: start with python -m examples.study")
    groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run["task"], [*OBJECTIVES].index(run["objective"]))):
        groups[run["task"], run["objective"]].append(run)
    parts = [objective_table(groups), depth_table(groups), time_table(groups)]
    for (task, objective), found in groups.items():
        parts.append(f"{task}, {objective}, {len(found)} seeds\n\n{policy_table(found)}")
        if found[0].get("longer"):
            parts.append(length_table(found))
    return "\n\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/study"))
    print(summarize(parser.parse_args().folder))
