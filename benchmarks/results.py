"""Results files: results/<setup>/<suite>.json holds one run of bench_<suite>.py."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fastexit as fx
import torch

FOLDER = Path(__file__).parent / "results"
Suite = dict[str, Any]
# Contenders that do only what no implementation can avoid.
ROOFLINES = ("copy", "matmuls")


@dataclass(frozen=True)
class Row:
    """One job. A job's name is "table | row", and each contender has its seconds and peak bytes."""

    table: str
    name: str
    contenders: dict[str, dict[str, float]]

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.contenders if name not in ("fastexit", *ROOFLINES)]

    @property
    def best_baseline(self) -> str:
        return min(self.baselines, key=self.seconds)

    @property
    def speed_up(self) -> float:
        return self.seconds(self.best_baseline) / self.seconds("fastexit")

    def seconds(self, contender: str) -> float:
        return self.contenders[contender]["seconds"]


def rows_of(suite: Suite) -> list[Row]:
    return [row_of(suite, job) for job, found in suite["jobs"].items() if "fastexit" in found]


def row_of(suite: Suite, job: str) -> Row:
    return Row(*job.partition(" | ")[::2], suite["jobs"][job])


def condense(run: dict[str, Any], device: str) -> dict[str, Suite]:
    """The fastest round of each entry in pytest-benchmark's output, by suite."""
    info = fx.build_info()
    processor = run["machine_info"]["cpu"]["brand_raw"]
    machine = {
        "hardware": f"{processor}, {info.instruction_set}, {torch.get_num_threads()} threads"
        if device == "cpu"
        else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "compiler": info.compiler,
    }
    suites: dict[str, Suite] = {}
    for entry in run["benchmarks"]:
        name = Path(entry["fullname"].partition("::")[0]).stem.removeprefix("bench_")
        jobs = suites.setdefault(name, {**machine, "jobs": {}})["jobs"]
        if "jobs" in entry["extra_info"]:  # Timed in turns.
            jobs |= entry["extra_info"]["jobs"]
            continue
        figures = {"seconds": float(f"{entry['stats']['min']:.4g}"), **entry["extra_info"]}
        jobs.setdefault(entry["group"], {})[figures.pop("contender")] = figures
    return suites


def save(suite: Suite, setup: str, name: str) -> None:
    """Keeps the stored jobs that this run left out, if they are from the same hardware."""
    path = FOLDER / setup / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and (stored := load(setup, name))["hardware"] == suite["hardware"]:
        suite = {**suite, "jobs": stored["jobs"] | suite["jobs"]}
    path.write_text(json.dumps(suite, indent=1) + "\n")


def load(setup: str, name: str) -> Suite:
    return json.loads((FOLDER / setup / f"{name}.json").read_text())
