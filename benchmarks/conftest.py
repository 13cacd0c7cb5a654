"""The fixtures that every benchmark uses. `python -m benchmarks` runs them and makes the tables."""

from functools import partial
from time import perf_counter

import pytest
import torch

from benchmarks.memory import peak_bytes

SLOW_SECONDS = 0.1


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption(
        "--slow-peers", action="store_true", help="also those that compile for minutes"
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
def measure_floor(measure, device):
    """measure_floor(job, size) times a copy that reads and writes `size` bytes in all."""

    def run(job, size):
        source, target = torch.ones(2, size // 8, device=device)
        measure(job, "copy", partial(target.copy_, source))

    return run
