"""The headline jobs, made of the benchmarks' own inputs, calls and baselines."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import bench_halting, bench_losses, bench_signals
from benchmarks.contenders import Function
from benchmarks.gates import job_name, large_rows, make_logits

Call = Callable[[], Sequence[Tensor]]


class Job(NamedTuple):
    name: str
    size: int
    """The fewest bytes that it reads and writes."""
    ours: Function
    baselines: Mapping[str, Function]
    """The first, run eagerly, is what every contender has to agree with."""
    prepare: Callable[[Function], Call]
    """Does what is not timed, and returns the call that is."""
    checked: slice = slice(None)


def _gate_rows(gates: int, rounds: int, device: str) -> tuple[int, int]:
    return large_rows(gates, rounds, device) if device == "cuda" else (2, 64)


def _name(op: str, rows: tuple[int, ...], rounds: int, dtype: str) -> str:
    return job_name(op, rows, rounds, dtype).replace(" |", ",")


def _differentiated(forward: Function) -> Function:
    """A compiled backward pass would otherwise read zeros for each output that is not used."""
    return lambda *args: [
        x for k, x in enumerate(forward(*args)) if k in bench_halting.DIFFERENTIATED
    ]


def _halt_jobs(device: str) -> list[Job]:
    rows, baselines = _gate_rows(2**22, 4, device), bench_halting.HALT_BASELINES
    logits = partial(make_logits, rows, 4, "float32", "rounds last", device)

    def backward(forward: Function) -> Call:
        leaf = logits().detach().requires_grad_()
        outputs = forward(leaf, -1)
        draws = torch.Generator(device).manual_seed(0)
        grads = [torch.rand(x.shape, device=device, generator=draws) for x in outputs]
        return partial(torch.autograd.grad, outputs, leaf, grads)

    return [
        Job(
            _name("halt", rows, 4, "float32"),
            prod(rows) * 104,
            bench_halting.halt,
            baselines,
            lambda forward: partial(forward, logits(), -1),
        ),
        Job(
            _name("halt's backward pass", rows, 4, "float32"),
            prod(rows) * 72,
            _differentiated(bench_halting.halt),
            {name: _differentiated(baseline) for name, baseline in baselines.items()},
            backward,
        ),
    ]


def _threshold_job(rounds: int, device: str) -> Job:
    rows = _gate_rows(2**24, rounds, device)
    logits = partial(make_logits, rows, rounds, "bfloat16", "rounds last", device)
    return Job(
        _name("threshold_exit", rows, rounds, "bfloat16"),
        prod(rows) * (2 * rounds + 8),
        bench_halting.threshold_exit,
        bench_halting.THRESHOLD_BASELINES,
        lambda forward: partial(forward, logits(), -1),
    )


def _loss_job(device: str) -> Job:
    rows = _gate_rows(2**23, 4, device)

    def prepare(forward: Function) -> Call:
        logits = make_logits(rows, 4, "float32", "rounds last", device).detach()
        losses = logits.flip(0).sin().abs()
        leaves = losses.requires_grad_(), logits.requires_grad_()
        return partial(bench_losses.both_passes, forward, *leaves)

    name = _name("expected_loss, both passes", rows, 4, "float32")
    return Job(name, prod(rows) * 96, bench_losses.expected_loss, bench_losses.BASELINES, prepare)


def _readout_job(device: str) -> Job:
    rows, vocabulary = (2048, 49152) if device == "cuda" else (4, 512)
    return Job(
        _name("readout_signals with KL", (rows,), vocabulary, "bfloat16"),
        rows * (4 * vocabulary + 24),
        bench_signals.readout_signals,
        bench_signals.READOUT_BASELINES,
        lambda forward: partial(forward, *bench_signals.make_pair(rows, vocabulary, device)),
        checked=slice(1, None),  # topk breaks a tie for the answer in its own way.
    )


def make_jobs(device: str) -> list[Job]:
    """On a GPU each moves 300 MB or more, several times its L2 cache. A rehearsal's are tiny."""
    thresholds = [_threshold_job(rounds, device) for rounds in (4, 6, 32)]
    return [*_halt_jobs(device), *thresholds, _loss_job(device), _readout_job(device)]
