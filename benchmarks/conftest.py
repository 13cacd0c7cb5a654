"""The fixtures that every benchmark uses. `python -m benchmarks` runs them and makes the tables."""

from time import perf_counter

import pytest
import torch

from benchmarks.memory import peak_bytes
from benchmarks.turns import fastest, time_in_turns

SLOW_SECONDS = 0.1
TURNS, TURN_SECONDS = 7, 0.05


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption(
        "--slow-baselines", action="store_true", help="also those that compile for minutes"
    )


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def measure(benchmark, device):
    """measure(job, contender, call) times one entry of a table's row.

    The contender "fastexit" is compared with the best of the others. `memory` also records the
    peak of what the call allocates.
    """

    def run(job, contender, call, *, memory=False):
        def finished_call():
            call()
            torch.cuda.synchronize()

        benchmark.group = job
        benchmark.extra_info["contender"] = contender
        start = perf_counter()
        timed = call if device == "cpu" else finished_call
        timed()
        slow = perf_counter() - start > SLOW_SECONDS
        if memory and benchmark.enabled:
            benchmark.extra_info["peak_bytes"] = peak_bytes(call, device)
        if slow:  # It needs no calibration, and has been warmed up.
            benchmark.pedantic(timed, rounds=3)
        else:
            benchmark(timed)

    return run


@pytest.fixture
def compare(benchmark, device):
    """compare(job, calls) times a table's whole row, from a call for each contender.

    The baselines are timed once. The two fastest then take turns with fastexit and the roofline.
    """

    def run(job, calls):
        if not benchmark.enabled:
            return
        figures = {
            name: {"seconds": fastest(call, device, TURN_SECONDS)} for name, call in calls.items()
        }
        baselines = sorted(calls.keys() - {"fastexit", "copy"}, key=lambda x: figures[x]["seconds"])
        finalists = {name: calls[name] for name in ("fastexit", "copy", *baselines[:2])}
        figures |= time_in_turns(benchmark, device, finalists, TURNS, TURN_SECONDS)
        for name in calls.keys() - {"copy"}:
            figures[name]["peak_bytes"] = peak_bytes(calls[name], device)
        benchmark.extra_info["jobs"] = {job: figures}

    return run
