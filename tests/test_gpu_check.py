"""The GPU check, rehearsed on the CPU, so that a visit to a GPU is not spent on its own faults."""

import os
import select
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.gpu_check import plugin, runner, stages, timings
from tests.gpu_check.runner import Stage

# Passes memcheck, finds a race, and hangs in synccheck.
SANITIZER = """#!/bin/sh
case $2 in
  memcheck) shift 8; exec "$@";;
  racecheck) echo "Race reported"; exit 1;;
  synccheck) cp "$OUT/summary.md" "$OUT/so-far.md"; sleep 600;;
esac
"""


def rows_of(table):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return {row[0]: row[1:] for row in cells[2:]}


def gpu_check(*arguments, **environment):
    command = ["make", "-s", "gpu-check", "VENV=", f"PYTHON={sys.executable}"]
    return subprocess.run(
        [*command, f"CHECK=--rehearse {' '.join(arguments)}"],
        cwd=runner.ROOT,
        env={**os.environ, "MAKEFLAGS": "", **environment},
        capture_output=True,
        text=True,
    )


def test_the_whole_script(tmp_path):
    # `make build` must not replace the module that the other tests have loaded.
    python = tmp_path / "site" / "pip" / "__main__.py"
    python.parent.mkdir(parents=True)
    (python.parent / "__init__.py").touch()
    python.write_text("import sys; print('pip', *sys.argv[1:])")
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    out, tests = tmp_path / "results", "tests/losses/test_expected_loss.py"
    run = gpu_check(
        "--limit=synccheck=1",
        *(f"--tests={tests}::{name}" for name in ("test_saturated_gate", "test_the_priors_tail")),
        "--tests=tests/evaluation/test_curves.py::test_counts",
        "--tests=tests/ops/test_halt_in_torch.py::test_a_side_stream_behind_a_slow_producer",
        OUT=str(out),
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]),
        CUDA_VISIBLE_DEVICES="",
    )
    summary, log = (out / "summary.md").read_text(), (out / "log.txt").read_text()
    assert run.returncode and run.stdout.endswith(summary)
    _, passes, _, figures, results = summary.split("\n\n")
    assert {name: (row[0], row[2]) for name, row in rows_of(results).items()} == {
        "build": ("passed", "2 passed"),
        "agreement": ("passed", "4 passed"),
        "passes": ("passed", "3 passed"),
        "timings": ("passed", "28 passed"),
        "graphs": ("failed", "1 skipped, nothing was checked"),
        "memcheck": ("passed", "4 passed"),
        "racecheck": ("failed", "exit status 1"),
        "synccheck": ("timed out", ""),
        "models": ("passed", "1 passed"),
    }, log
    assert len(rows_of(figures)) == 7 and list(rows_of(passes)) == ["1", "16"]
    assert not any("-" in cell for row in rows_of(figures).values() for cell in row)
    assert "pip install" in log and "Race reported" in log
    so_far = rows_of((out / "so-far.md").read_text().split("\n\n")[-1])
    assert (so_far["racecheck"][0], so_far["models"][0]) == ("failed", "not reached")


def test_an_unknown_stage_is_refused(tmp_path):
    assert "no stage 'timing': choose from build," in gpu_check("timing", OUT=str(tmp_path)).stderr


def test_the_default_stages_share_eight_minutes(tmp_path):
    default = [one for one in stages.make_stages(tmp_path, [], False) if one.is_default]
    assert [stage.name for stage in default[:4]] == ["build", "agreement", "graphs", "passes"]
    assert sum(stage.share for stage in default) == 480


def results_of(folder, *some, seconds=100, **limits):
    went_well = runner.run_stages(some, folder, seconds, limits)
    return went_well, rows_of((folder / "summary.md").read_text())


def test_a_missing_tool_costs_only_its_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "find_sanitizer", lambda: None)
    monkeypatch.setitem(sys.modules, "pytest_benchmark", None)
    monkeypatch.setitem(sys.modules, "pybind11", None)
    lacking = [stage for stage in stages.make_stages(tmp_path, [], False) if stage.missing]
    went_well, found = results_of(tmp_path, *lacking, Stage("absent", 1, [["./no-such-program"]]))
    assert not went_well and {row[0] for row in found.values()} == {"not run"}
    assert list(found) == ["build", "memcheck", "racecheck", "synccheck", "benchmarks", "absent"]
    assert "pybind11" in found["build"][2] and found["memcheck"][2] == "needs compute-sanitizer"


def test_a_timed_out_stage_leaves_no_process_behind(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    hanging = Stage("hangs", 1, [["sh", "-c", f"(echo up; sleep 600) > '{pipe}' & wait"]])
    assert results_of(tmp_path, hanging, hangs=1)[1]["hangs"][0] == "timed out"
    assert os.read(reader, 9) == b"up\n"
    assert select.select([reader], [], [], 10)[0] and os.read(reader, 9) == b""  # No writer lives.
    os.close(reader)


def test_unused_time_goes_to_later_stages(tmp_path):
    _, found = results_of(tmp_path, *(Stage(name, 1, [["true"]]) for name in "ab"), seconds=1000)
    assert found["a"][1].endswith("of 500") and int(found["b"][1].split()[-1]) > 900


CHECKS = """
import os, pytest
def test_right(): pass
@pytest.mark.skipif("FAIL" not in os.environ, reason="")
def test_wrong(): assert 1 + 1 == 3
def test_uses_up_the_time(): os.environ["GPU_CHECK_DEADLINE"] = "0"
def test_late(): pass
"""


@pytest.mark.parametrize(
    "options, status, detail",
    [
        ({"may_be_partial": True}, "partial", "1 not reached, 2 passed, 1 skipped"),
        ({}, "timed out", "1 not reached, 2 passed, 1 skipped"),
        ({"may_be_partial": True, "environment": {"FAIL": "1"}}, "failed", "::test_wrong"),
    ],
)
def test_checks_stop_before_the_limit_and_are_counted(tmp_path, options, status, detail):
    (tmp_path / "test_checks.py").write_text(CHECKS)
    command = [sys.executable, "-m", "pytest", "-p", plugin.__name__, f"--rootdir={tmp_path}"]
    stage = Stage("checks", 1, [[*command, str(tmp_path)]], **options)
    went_well, found = results_of(tmp_path, stage)
    assert found["checks"][0] == status and found["checks"][2].endswith(detail)
    assert went_well == (status == "partial")


class Item(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize("whole_files", [False, True])
def test_the_tiles_go_first_and_every_test_runs_once(whole_files):
    names = [f"test_{name}.py::t[{case}]" for name in ("a", "b", "tiles") for case in range(3)]
    items = plugin.by_value([Item(nodeid=name, path=Path(name.split("::")[0])) for name in names])
    assert [names.index(item.nodeid) for item in items] == [6, 0, 3, 7, 8, 1, 4, 2, 5]
    parts = [plugin.part_of(items, shard, 4, whole_files) for shard in range(4)]
    assert sorted(item.nodeid for part in parts for item in part) == names


@pytest.mark.parametrize("fault", ["wrong", "not the kernel"])
def test_no_timing_is_shown_for_a_failed_check(tmp_path, monkeypatch, fault):
    monkeypatch.setenv(runner.OUTCOMES, str(tmp_path / "outcomes"))
    table = timings.Timings("cpu", tmp_path / "timings.md")
    for job in table.jobs:
        baseline = next(iter(job.baselines.values()))

        def wrong(first, *others, ours=job.ours):
            return ours(first * 0.9, *others)

        broken = job._replace(ours=wrong if fault == "wrong" else baseline)
        table.record(broken, "fastexit", lambda job=broken: table.time_kernel(job))
    assert {row[0] for row in rows_of(table.table().split("\n\n")[1]).values()} == {"-"}
    assert (tmp_path / "outcomes").read_text().count("failed\t") == 7


def test_the_events_enclose_the_call_alone(monkeypatch):
    order = []

    class Event(SimpleNamespace):
        def record(self):
            order.append("event")

        def synchronize(self):
            order.append("wait")

        def elapsed_time(self, end):
            return 2.0  # Milliseconds.

    def prepare():
        order.append("prepare")
        return lambda: order.append("call")

    evictor = SimpleNamespace(sum=lambda: order.append("evict"))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch, "ones", lambda *_, device: evictor)
    assert timings.seconds_on_gpu(prepare) == 0.002
    one = ["prepare", *["evict"] * timings.EVICTION_READS, "event", "call", "event", "wait"]
    assert order == one * timings.SAMPLES
