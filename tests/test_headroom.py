"""The built sm_90 code runs in simulation, agrees with the reference, and is counted."""

import subprocess
import sys
from pathlib import Path

import fastexit as fx
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(
    not any(x.startswith("90") for x in fx.build_info().cuda_architectures)
    or not (ROOT / "build" / "dev").exists(),
    reason="needs the objects of `make build`, for sm_90",
)
@pytest.mark.parametrize(
    "job, row_bytes, least",
    [
        ("halt, 6 rounds last, bfloat16", "132", 1.8),  # Only the register tile comes near this.
        ("expected_loss, both passes, 16 rounds first, bfloat16", "288", 0.9),  # The medium tile.
    ],
)
def test_a_job_is_checked_and_counted(job, row_bytes, least):
    command = [sys.executable, "-m", "benchmarks.headroom", "-k", job]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    name, size, per_byte, headroom, *_ = printed.splitlines()[-1].strip("| ").split(" | ")
    assert "A bound, not a measurement" in printed
    assert (name, size) == (job, row_bytes) and float(headroom) > least
    assert float(per_byte) * float(headroom) == pytest.approx(9.87, rel=0.01)
