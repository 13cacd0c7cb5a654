"""Builds, checks and times the CUDA kernels, the most valuable stage first."""

import argparse
import os
import signal
import sys
from pathlib import Path

from tests.gpu_check.runner import ROOT, run_stages
from tests.gpu_check.stages import make_stages

DEFAULT_MINUTES, MINUTES_FOR_ALL = 8, 60


def stage_limit(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    return name, float(seconds)


parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
parser.add_argument("stages", nargs="*", help="names of stages, or all")
parser.add_argument(
    "--out",
    type=lambda text: Path(text).expanduser().resolve(),
    default=os.environ.get("OUT") or str(ROOT / "build" / "gpu-check"),
    help="the folder for the results (default: $OUT, or else build/gpu-check)",
)
parser.add_argument(
    "--minutes",
    type=float,
    help=f"for the whole run (default: {DEFAULT_MINUTES}, or {MINUTES_FOR_ALL} for all)",
)
parser.add_argument(
    "--limit",
    type=stage_limit,
    action="append",
    default=[],
    metavar="STAGE=SECONDS",
    help="in place of that stage's share of the time",
)
parser.add_argument("--tests", action="append", metavar="PATH", help="default: tests")
parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny inputs")
options = parser.parse_intermixed_args()

stages = make_stages(options.out, options.tests or ["tests"], options.rehearse)
names, limits = [stage.name for stage in stages], dict(options.limit)
everything = "all" in options.stages
if unknown := sorted({*options.stages, *limits} - {*names, "all"}):
    parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(names)} and all")
if not everything:
    wanted = options.stages or [stage.name for stage in stages if stage.is_default]
    stages = [stage for stage in stages if stage.name in wanted]
minutes = options.minutes or (MINUTES_FOR_ALL if everything else DEFAULT_MINUTES)

# A stage has process groups of its own, which would outlive a run that is simply terminated.
signal.signal(signal.SIGTERM, signal.default_int_handler)
sys.exit(0 if run_stages(stages, options.out, 60 * minutes, limits) else 1)
