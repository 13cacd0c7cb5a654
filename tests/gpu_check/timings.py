"""Times the headline jobs beside a copy and torch.compile. The table is saved after each figure.

python -m tests.gpu_check.timings DEVICE TABLE
"""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from benchmarks.contenders import Function
from tests.gpu_check.build import launches
from tests.gpu_check.jobs import Call, Job, make_jobs
from tests.gpu_check.runner import NOT_REACHED, UNFINISHED, markdown, report_check, seconds_left

SAMPLES = 15
EVICTION_BYTES, EVICTION_READS = 2**29, 8
BYTES_A_COMPILER = 6 * 2**30
SHARE_FOR_COMPILING = 0.6


def seconds_on_gpu(prepare: Callable[[], Call]) -> float:
    """Reading a large buffer first leaves nothing of the inputs in L2, and no line to write back.

    It also keeps the card busy while the host queues the call, so the events time the card alone.
    """
    other = torch.ones(EVICTION_BYTES // 4, device="cuda")
    samples = []
    for _ in range(SAMPLES):
        call = prepare()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(EVICTION_READS):
            other.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1000)
    return median(samples)


def seconds_on_cpu(prepare: Callable[[], Call]) -> float:
    call, start = prepare(), perf_counter()
    call()
    return perf_counter() - start


def check_agreement(job: Job, contender: Function) -> None:
    """A gate within rounding of a tie may move an exit, so a few values may differ."""
    trusted = next(iter(job.baselines.values()))
    found, wanted = (job.prepare(function)()[job.checked] for function in (contender, trusted))
    for place, (output, value) in enumerate(zip(found, wanted, strict=True)):
        assert output.shape == value.shape, f"output {place} has shape {output.shape}"
        output, value = output.detach().float(), value.detach().float()
        close = torch.isclose(output, value, rtol=1e-2, atol=1e-4 * value.abs().max().item())
        assert (share := close.float().mean().item()) > 0.999, f"{share} of output {place} agrees"


def compiled(baseline: Function, device: str) -> Function:
    # Static shapes are the compiler's best case. A kernel is tuned anew in each process, so that
    # no choice that was made while several shared the card is timed.
    options = {"options": {"autotune_local_cache": False}}
    torch.compiler.reset()
    return torch.compile(
        baseline,
        fullgraph=True,
        dynamic=False,
        **(options if device == "cuda" else {"backend": "eager"}),
    )


def fill_compiler_cache(device: str, number: int, baseline: str) -> None:
    job = make_jobs(device)[number]
    job.prepare(compiled(job.baselines[baseline], device))()


def compile_side_by_side(jobs: list[Job], device: str) -> list[tuple[Job, str]]:
    """The baselines that compiled in time. One after another, they would outlast the stage."""
    processes = 1
    if device == "cuda":
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0] // BYTES_A_COMPILER
        processes = max(min(os.cpu_count() or 1, room), 1)
    reserve = (1 - SHARE_FOR_COMPILING) * seconds_left()
    baselines = [
        (number, baseline) for number, job in enumerate(jobs) for baseline in job.baselines
    ]
    with multiprocessing.get_context("spawn").Pool(min(processes, len(baselines))) as pool:
        pending = {one: pool.apply_async(fill_compiler_cache, (device, *one)) for one in baselines}
        for result in pending.values():
            result.wait(max(seconds_left() - reserve, 0))
        return [
            (jobs[number], baseline) for (number, baseline), one in pending.items() if one.ready()
        ]


class Timings:
    def __init__(self, device: str, path: Path) -> None:
        self.device, self.path, self.jobs = device, path, make_jobs(device)
        self.time = seconds_on_gpu if device == "cuda" else seconds_on_cpu
        self.seconds: dict[str, dict[str, float]] = {job.name: {} for job in self.jobs}

    def run(self) -> None:
        for job in self.jobs:
            for contender in ("copy", "fastexit", *job.baselines):
                report_check(f"{job.name}: {contender}", NOT_REACHED)
        for job in self.jobs:
            self.record(job, "copy", partial(self.time_copy, job))
            self.record(job, "fastexit", partial(self.time_kernel, job))
        for job, baseline in compile_side_by_side(self.jobs, self.device):
            self.record(job, baseline, partial(self.time_baseline, job, baseline))

    def time_copy(self, job: Job) -> float:
        source, target = torch.rand(2, job.size // 8, device=self.device)
        return self.time(lambda: partial(target.copy_, source))

    def time_kernel(self, job: Job) -> float:
        check_agreement(job, job.ours)
        call, before = job.prepare(job.ours), launches(self.device)
        call()
        assert launches(self.device) > before, "no kernel ran"
        return self.time(partial(job.prepare, job.ours))

    def time_baseline(self, job: Job, name: str) -> float:
        baseline = compiled(job.baselines[name], self.device)
        check_agreement(job, baseline)
        return self.time(partial(job.prepare, baseline))

    def record(self, job: Job, contender: str, measure: Callable[[], float]) -> None:
        check = f"{job.name}: {contender}"
        report_check(check, UNFINISHED)
        try:
            self.seconds[job.name][contender] = seconds = measure()
        except Exception:  # The other figures are still worth having.
            print(f"{check} failed\n{traceback.format_exc()}")
            report_check(check, "failed")
        else:
            print(f"{check}: {seconds * 1e6:.1f} us")
            report_check(check, "passed")
        self.path.write_text(self.table(), "utf-8")

    def cells(self, job: Job) -> list[str]:
        found = self.seconds[job.name]
        ours, copy = found.get("fastexit"), found.get("copy")
        baselines = {name: found[name] for name in job.baselines if name in found}
        each = [
            f"{name} {found[name] * 1e6:.0f}" if name in found else f"{name} -"
            for name in job.baselines
        ]
        return [
            job.name,
            f"{ours * 1e6:.0f}" if ours else "-",
            f"{copy * 1e6:.0f}" if copy else "-",
            f"{job.size / ours / 1e9:.0f}" if ours else "-",
            f"{copy / ours:.0%}" if ours and copy else "-",
            ", ".join(each),
            f"{min(baselines.values()) / ours:.2f}" if ours and baselines else "-",
        ]

    def table(self) -> str:
        title = "A rehearsal on the CPU, whose figures mean nothing"
        if self.device == "cuda":
            title = f"{torch.cuda.get_device_name()}, medians of {SAMPLES} calls with a cold L2"
        head = "job", "us", "copy, us", "GB/s", "of copy", "torch.compile, us", "speed-up"
        return (
            f"{title}; torch {torch.__version__}\n\n{markdown([head, *map(self.cells, self.jobs)])}"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    Timings(sys.argv[1], Path(sys.argv[2])).run()
