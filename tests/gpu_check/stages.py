"""The stages, the most valuable first. The default ones' shares are their seconds of 8 minutes."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.gpu_check.runner import PASSES, TIMINGS, Stage

# Each process has a CUDA context, and they take turns on the one card.
MOST_PROCESSES = 8


def lacking(*modules: str) -> list[str]:
    return [module for module in modules if find_spec(module) is None]


def find_sanitizer() -> str | None:
    """On the PATH, or in the toolkit that the build finds."""
    homes = [os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in [*homes, "/opt/cuda"])]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def make_stages(out: Path, tests: list[str], rehearse: bool) -> list[Stage]:
    device, kernels = ("cpu", "baseline") if rehearse else ("cuda", "cuda")
    processes = 1 if rehearse else min(os.cpu_count() or 1, MOST_PROCESSES)
    few_threads = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    sanitizer = find_sanitizer()

    def program(name: str, *arguments: str) -> list[list[str]]:
        return [[sys.executable, "-m", f"tests.gpu_check.{name}", *arguments]]

    def pytest(marks: str, *options: str) -> list[list[str]]:
        return [
            [
                *(
                    sys.executable,
                    "-m",
                    "pytest",
                    "-q",
                    "--tb=short",
                    "-m",
                    marks,
                    *options,
                    *tests,
                ),
                *("-p", "tests.gpu_check.plugin", "-p", "no:cacheprovider"),
                *(f"--shard={shard}", f"--shards={processes}"),
            ]
            for shard in range(processes)
        ]

    def checks(name: str, share: float, commands: list[list[str]], **options: bool) -> Stage:
        return Stage(name, share, commands, few_threads, lacking("pytest"), **options)

    def sanitized(tool: str, share: float) -> Stage:
        # With descriptors captured, the sanitizer's report would die with the process.
        commands = pytest("kernel and not slow", f"--on={kernels}", "--capture=sys")
        options = "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fastexit"
        uncached = {}
        if tool == "memcheck":
            # Inside one of the caching allocator's blocks, a stray access would be a valid one.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            # Libraries probe with calls that may fail, and every launch of ours is checked anyway.
            options += "--report-api-errors", "no"
        return Stage(
            tool,
            share,
            [[str(sanitizer), *options, *command] for command in commands],
            few_threads | uncached,
            lacking("pytest") + ["compute-sanitizer"] * (sanitizer is None),
            may_be_partial=True,
        )

    build_tools = [] if rehearse else lacking("pip", "pybind11", "scikit_build_core")
    offline = {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    # A bad access fails every later test of its process, so a file's tests stay together.
    agreement = pytest("kernel and not slow", f"--on={kernels}", "--whole-files")
    above_kernels = pytest("not (kernel or gpu or slow or install)", f"--on={device}")
    return [
        Stage("build", 140, program("build", device), offline, build_tools),
        checks("agreement", 55, agreement),
        checks("graphs", 35, pytest("gpu and not slow")),
        checks("passes", 35, program("passes", device, str(out / PASSES))),
        checks("timings", 90, program("timings", device, str(out / TIMINGS))),
        sanitized("memcheck", 40),
        sanitized("racecheck", 30),
        sanitized("synccheck", 25),
        checks("models", 30, above_kernels, may_be_partial=True),
        checks("slow", 100, pytest("slow", f"--on={kernels}", "--whole-files"), is_default=False),
        Stage(
            "benchmarks",
            600,
            program("full_benchmarks", device),
            missing=lacking("pytest_benchmark"),
            is_default=False,
        ),
    ]
