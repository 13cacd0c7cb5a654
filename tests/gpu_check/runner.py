"""Runs stages against the clock. It imports no torch, so nothing on the GPU can stop it."""

import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SUMMARY, LOG = "summary.md", "log.txt"
TABLES = PASSES, TIMINGS = "passes.md", "timings.md"
# What a stage's processes are told: where to report on their checks, and when they are killed.
OUTCOMES, DEADLINE = "GPU_CHECK_OUTCOMES", "GPU_CHECK_DEADLINE"
NOT_REACHED, UNFINISHED = "not reached", "unfinished"
SHOWN_LINES = 30


@dataclass(frozen=True)
class Stage:
    name: str
    share: float
    """Of the time that is left, against the shares of the stages still to come."""
    commands: Sequence[Sequence[str]]
    """They run side by side, and report each of their checks with `report_check`."""
    environment: Mapping[str, str] = field(default_factory=dict)
    missing: Sequence[str] = ()
    """What it needs and this machine lacks."""
    is_default: bool = True
    may_be_partial: bool = False
    """It runs as many of its checks as fit."""


class Result(NamedTuple):
    stage: str
    status: str
    seconds: str
    detail: str


def report_check(check: str, outcome: str) -> None:
    """A check's last outcome counts. It is on disk at once, for a process that is then killed."""
    with open(os.environ[OUTCOMES], "a", encoding="utf-8") as file:
        file.write(f"{outcome}\t{check}\n")


def seconds_left() -> float:
    return float(os.environ[DEADLINE]) - time.time()


def markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def _end(process: subprocess.Popen) -> None:
    """With all that it started: a compiler or a worker left behind would spoil the next stage."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver.
        process.wait(2)


def _execute(stage: Stage, limit: float, scratch: Path) -> list[int | None]:
    """Each command's exit status, or None if it ran out of time."""
    deadline = time.time() + limit
    told = {OUTCOMES: str(scratch / "outcomes"), DEADLINE: str(deadline), "PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:
        processes = []
        for number, command in enumerate(stage.commands):
            output = stack.enter_context((scratch / f"{number}.log").open("wb"))
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **stage.environment, **told},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            stack.callback(_end, process)
            processes.append(process)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.time(), 0))
        return [process.poll() for process in processes]


def _judge(stage: Stage, codes: list[int | None], outcomes: dict[str, str]) -> tuple[str, str]:
    counts = Counter(outcomes.values())
    notes = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    if counts["failed"] or any(codes):
        status = "failed"
        notes += [f"exit status {code}" for code in set(codes) if code and not counts["failed"]]
    elif None in codes or (counts[NOT_REACHED] and not (stage.may_be_partial and counts["passed"])):
        status = "timed out"
    elif not counts["passed"]:
        status, notes = "failed", [*notes, "nothing was checked"]
    else:
        status = "partial" if counts[NOT_REACHED] else "passed"
    culprits = [check for check, outcome in outcomes.items() if outcome in ("failed", UNFINISHED)]
    return status, ", ".join(notes) + "".join(f"; first: {check:.90}" for check in culprits[:1])


def _run_stage(stage: Stage, limit: float, log: Path) -> Result:
    if stage.missing:
        return Result(stage.name, "not run", "", f"needs {', '.join(stage.missing)}")
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, log.open("a", encoding="utf-8") as file:
        scratch = Path(folder)
        (scratch / "outcomes").touch()
        try:
            codes = _execute(stage, limit, scratch)
        except OSError as error:
            return Result(stage.name, "not run", "", str(error))
        finally:
            outputs = {
                int(path.stem): path.read_text("utf-8", errors="replace")
                for path in scratch.glob("*.log")
            }
            for number, output in sorted(outputs.items()):
                file.write(f"==== {stage.name}: {' '.join(stage.commands[number])}\n{output}\n")
        lines = (scratch / "outcomes").read_text("utf-8").splitlines()
    for number in [number for number, code in enumerate(codes) if code != 0][:1]:
        print(*outputs[number].splitlines()[-SHOWN_LINES:], sep="\n")
    outcomes = {check: outcome for outcome, _, check in (line.partition("\t") for line in lines)}
    status, detail = _judge(stage, codes, outcomes)
    return Result(stage.name, status, f"{time.monotonic() - start:.0f} of {limit:.0f}", detail)


def _summary(results: list[Result], out: Path) -> str:
    tables = [(out / name).read_text("utf-8") for name in TABLES if (out / name).exists()]
    return "\n".join([*tables, markdown([Result._fields, *results])])


def run_stages(
    stages: Sequence[Stage], out: Path, seconds: float, limits: Mapping[str, float]
) -> bool:
    """Whether all went well. Time that one stage leaves goes to the later ones."""
    out.mkdir(parents=True, exist_ok=True)
    for name in (SUMMARY, LOG, *TABLES):  # An earlier run's must not pass for this one's.
        (out / name).unlink(missing_ok=True)
    results = [Result(stage.name, NOT_REACHED, "", "") for stage in stages]
    deadline = time.monotonic() + seconds
    with suppress(KeyboardInterrupt):
        for place, stage in enumerate(stages):
            part = stage.share / sum(later.share for later in stages[place:])
            limit = limits.get(stage.name, max(deadline - time.monotonic(), 0) * part)
            print(f"{stage.name}: up to {limit:.0f} s", flush=True)
            results[place] = result = _run_stage(stage, limit, out / LOG)
            print(f"{stage.name}: {result.status} ({result.detail})", flush=True)
            (out / SUMMARY).write_text(_summary(results, out), "utf-8")
    print(f"\nThe results are in {out}\n\n{_summary(results, out)}", end="", flush=True)
    return all(result.status in ("passed", "partial") for result in results)
