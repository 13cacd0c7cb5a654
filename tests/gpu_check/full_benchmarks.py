"""Every benchmark suite, one at a time, so that a failure or the time limit costs one table."""

import subprocess
import sys

from tests.gpu_check.runner import NOT_REACHED, ROOT, UNFINISHED, report_check

if __name__ == "__main__":
    suites = sorted(path.stem.removeprefix("bench_") for path in ROOT.glob("benchmarks/bench_*.py"))
    for suite in suites:
        report_check(suite, NOT_REACHED)
    for suite in suites:
        report_check(suite, UNFINISHED)
        command = [sys.executable, "-m", "benchmarks", "--device", sys.argv[1], "--suite", suite]
        report_check(suite, "failed" if subprocess.run(command).returncode else "passed")
