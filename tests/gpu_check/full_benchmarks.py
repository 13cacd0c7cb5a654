"""Every benchmark suite, one at a time, so that a failure or the time limit costs one table."""

import subprocess
import sys

from tests.gpu_check.runner import NOT_REACHED, ROOT, UNFINISHED, tally

if __name__ == "__main__":
    suites = sorted(path.stem.removeprefix("bench_") for path in ROOT.glob("benchmarks/bench_*.py"))
    for suite in suites:
        tally(suite, NOT_REACHED)
    for suite in suites:
        tally(suite, UNFINISHED)
        command = [sys.executable, "-m", "benchmarks", "--device", sys.argv[1], "--suite", suite]
        tally(suite, "failed" if subprocess.run(command).returncode else "passed")
