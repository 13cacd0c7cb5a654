"""Counts the instructions that the built sm_90 kernels issue for each byte that they must move.

Headroom is what an H100 could issue while it copies a byte, over that count. It is a bound, not a
measurement: under 1 a kernel cannot reach copy bandwidth, and over 1 promises nothing.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from torch.testing import assert_close
from tqdm import tqdm

from benchmarks.headroom.device import ROOT, Device
from benchmarks.headroom.jobs import JOBS, Job
from benchmarks.headroom.warps import SECTOR_BYTES

# 132 multiprocessors with 4 schedulers of 32 lanes at 1.755 GHz issue 29.6 T instructions a
# second, and copy 3.0 TB.
H100_INSTRUCTIONS_A_BYTE = 29.6 / 3.0
SAMPLED_BLOCKS = 8


def count(device: Device, job: Job) -> dict[str, float]:
    import fastexit as fx  # After the device has replaced its native module.

    few, many = job.rows
    for found, wanted in zip(job.run(fx, few), job.run(fx.reference, few), strict=True):
        assert_close(found, wanted, rtol=1e-2 if found.itemsize == 2 else 1e-4, atol=1e-5)
    with device.counting(SAMPLED_BLOCKS) as launches:
        job.run(fx, many)
    counted = launches[job.launches]
    counts = sum((counts for _, counts in counted), Counter())
    return {
        "bytes": job.row_bytes,
        "instructions": round(counts["instructions"] / many, 1),
        "headroom": round(
            H100_INSTRUCTIONS_A_BYTE * job.row_bytes * many / counts["instructions"], 2
        ),
        "registers": max(kernel.registers for kernel, _ in counted),
        "local_accesses": round(counts["local accesses"] / many, 1),
        "store_fill": round(counts["bytes stored"] / counts["sectors stored"] / SECTOR_BYTES, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.headroom", description=__doc__)
    parser.add_argument("-k", default="", help="only the jobs whose names hold this")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "dev")
    parser.add_argument("--save", action="store_true", help="write benchmarks/results/sm_90/")
    options = parser.parse_args()
    if not (chosen := [job for job in JOBS if options.k in job.name]):
        parser.error(f"no job's name holds {options.k!r}")
    with tempfile.TemporaryDirectory() as folder:
        device = Device(options.build, Path(folder))
        jobs = {job.name: count(device, job) for job in tqdm(chosen, disable=None)}

    import fastexit as fx

    from benchmarks import results, tables

    suite = {"hardware": f"sm_90, nvcc {fx.build_info().cuda_version}", "jobs": jobs}
    if options.save:
        results.save(suite, "sm_90", "headroom")
    print(f"A bound, not a measurement ({suite['hardware']})\n")
    print(tables.markdown([tables.headroom_cells(*job) for job in jobs.items()]))
