"""Runs the benchmarks and prints their tables. Other arguments, such as -k, go to pytest."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import results, tables
from benchmarks.roofline import ALWAYS_FRESH_BYTES

FOLDER = Path(__file__).parent
SUITES = sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py"))
# By default glibc returns freed memory to the system, by thresholds that move with the history of
# the process. Page faults then decide a race, and differently in each run.
STEADY_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_MMAP_THRESHOLD_": str(ALWAYS_FRESH_BYTES),
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
parser.add_argument("--save", metavar="SETUP", help="write benchmarks/results/SETUP/<suite>.json")
parser.add_argument(
    "--default-malloc", action="store_true", help="let glibc trim its heap, to see what that costs"
)
options, rest = parser.parse_known_args()

with tempfile.TemporaryDirectory() as folder:
    output = Path(folder) / "run.json"
    command = [
        *(sys.executable, "-m", "pytest", "-q", f"--device={options.device}"),
        *(str(FOLDER / f"bench_{suite}.py") for suite in options.suite or SUITES),
        *("--benchmark-min-rounds=3", "--benchmark-max-time=0.25", "--benchmark-quiet"),
        f"--benchmark-json={output}",
        *rest,
    ]
    environment = os.environ | ({} if options.default_malloc else STEADY_MALLOC)
    # A contender that fails its check must not appear in a table.
    if status := subprocess.run(command, env=environment).returncode:
        sys.exit(status)
    suites = results.condense(json.loads(output.read_text()), options.device)

for name, suite in suites.items():
    suite["malloc"] = "default" if options.default_malloc else "no trimming"
    if options.save:
        results.save(suite, options.save, name)
    rows = results.rows_of(suite)
    for table in dict.fromkeys(row.table for row in rows):
        print(f"\n{table} ({suite['hardware']})\n")
        print(tables.markdown([tables.cells(row) for row in rows if row.table == table]))
