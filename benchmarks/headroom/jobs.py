"""The jobs whose instructions are counted."""

from collections.abc import Callable
from functools import partial
from itertools import product
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.baselines.halting import ACT_EPS, THRESHOLD
from benchmarks.baselines.losses import ENTROPY_WEIGHT
from benchmarks.gates import DTYPES, LAYOUTS, make_logits

VOCABULARY = 49152
FILLED_READOUTS = 64


class Job(NamedTuple):
    name: str
    run: Callable[[ModuleType, int], list[Tensor]]
    """From fastexit or its reference, and a number of rows."""
    row_bytes: int
    """The fewest that it must move."""
    launches: slice = slice(None)
    """Those that count."""
    rows: tuple[int, int] = (289, 2**21)
    """To check on, and to count on."""


def _gates(rows, rounds, dtype, layout):
    return make_logits((rows,), rounds, dtype, layout, "cpu").detach().requires_grad_()


def _halt(ops, rows, form, backward=False):
    logits = _gates(rows, *form)
    h = ops.halt(logits=logits, dim=LAYOUTS[form[2]], threshold=THRESHOLD, act_eps=ACT_EPS)
    if not backward:
        return [x for x in vars(h).values() if x is not None]
    outputs = h.mass, h.expected_rounds, h.act_weights, h.act_remainder
    grads = [torch.linspace(-1, 1, x.numel()).view(x.shape) for x in outputs]
    return list(torch.autograd.grad(outputs, logits, grads))


def _threshold(ops, rows, form):
    return [
        ops.threshold_exit(logits=_gates(rows, *form), dim=LAYOUTS[form[2]], threshold=THRESHOLD)
    ]


def _loss(ops, rows, form):
    logits = _gates(rows, *form)
    losses = torch.linspace(0, 3, logits.numel()).view(logits.shape).requires_grad_()
    options = {"exit_entropy_weight": ENTROPY_WEIGHT, "dim": LAYOUTS[form[2]], "reduction": "sum"}
    loss = getattr(ops, "losses", ops).expected_loss(losses, logits=logits, **options)
    return [loss, *torch.autograd.grad(loss, (losses, logits))]


def _readout(ops, rows, dtype):
    """Only the rows that are simulated are ever touched."""
    now, before = torch.empty(2, rows, VOCABULARY, dtype=DTYPES[dtype])
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, min(rows, FILLED_READOUTS), VOCABULARY, generator=generator)
    now[:FILLED_READOUTS], before[:FILLED_READOUTS] = 3 * noise[0], 3 * noise[0] + 0.3 * noise[1]
    signals = ops.readout_signals(now, before)
    return [signals.answer, signals.confidence, signals.margin, signals.entropy, signals.kl]


def gate_jobs(rounds: int, dtype: str, layout: str = "rounds last") -> dict[str, Job]:
    form, gates = (rounds, dtype, layout), rounds * DTYPES[dtype].itemsize
    floats, rows = 4 * rounds, (289, 2**21) if rounds <= 8 else (72, 2**17)
    jobs = {
        "halt": (_halt, gates + 4 * floats + 24, slice(None)),
        "halt, backward": (partial(_halt, backward=True), 2 * (gates + floats) + 8, slice(1, None)),
        "threshold_exit": (_threshold, gates + 8, slice(None)),
        "expected_loss, both passes": (_loss, 3 * (gates + floats), slice(None)),
    }
    return {
        op: Job(f"{op}, {rounds} {layout}, {dtype}", partial(run, form=form), size, launches, rows)
        for op, (run, size, launches) in jobs.items()
    }


def readout_job(dtype: str) -> Job:
    name = f"readout_signals with KL, {VOCABULARY} logits, {dtype}"
    size = 2 * VOCABULARY * DTYPES[dtype].itemsize + 24
    return Job(name, partial(_readout, dtype=dtype), size, rows=(1, 4096))


JOBS = [
    *gate_jobs(4, "float32").values(),
    *gate_jobs(4, "bfloat16").values(),
    *gate_jobs(4, "float32", "rounds first").values(),
    *gate_jobs(4, "bfloat16", "rounds first").values(),
    *gate_jobs(6, "bfloat16").values(),
    gate_jobs(8, "float32")["halt"],
    *(job for form in product((16, 32), DTYPES, LAYOUTS) for job in gate_jobs(*form).values()),
    readout_job("bfloat16"),
    readout_job("float32"),
]
