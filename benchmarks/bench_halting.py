"""`halt` and `threshold_exit` against plain PyTorch."""

from functools import partial
from itertools import product
from math import prod

import fastexit as fx
import pytest
import torch

from benchmarks.contenders import contenders, pick
from benchmarks.gates import DTYPES, LAYOUTS, job_name, large_rows, make_logits
from benchmarks.peers import halting as peers

HALT_PEERS = {"scans": peers.halt_with_scans, "loop": peers.halt_with_loop}
THRESHOLD_PEERS = {"scans": peers.threshold_with_scans, "loop": peers.threshold_with_loop}
ROUNDS = (4, 6, 32, 256)
SIZES = {"decode": ((64, 1), 4), "training": ((8, 4096), 4)}
SIZES |= {f"large{rounds}": (None, rounds) for rounds in ROUNDS}
# Every peer is compiled for every job, so only the large forward jobs take all four forms.
TWO_FORMS = [("float32", "rounds last"), ("bfloat16", "rounds first")]
HALT_JOBS = [
    (passes, size, *form)
    for passes in ("forward", "backward")
    for size, (rows, _) in SIZES.items()
    for form in (product(DTYPES, LAYOUTS) if passes == "forward" and not rows else TWO_FORMS)
]
# Of the outputs below: mass, expected rounds, ACT weights and ACT remainder.
DIFFERENTIATED = (1, 3, 5, 7)


def halt(logits, dim):
    h = fx.halt(logits=logits, dim=dim, threshold=peers.THRESHOLD, act_eps=peers.ACT_EPS)
    return (
        h.reach, h.mass, h.cdf, h.expected_rounds,
        h.threshold_index, h.act_weights, h.act_index, h.act_remainder,
    )  # fmt: skip


def threshold_exit(logits, dim):
    return (fx.threshold_exit(logits=logits, dim=dim, threshold=peers.THRESHOLD),)


def assert_agree(outputs, expected):
    """A gate within rounding of a tie may move an exit, so a few values may differ."""
    for output, value in zip(outputs, expected, strict=True):
        assert output.shape == value.shape
        sample, wanted = (x.detach()[..., :64].float() for x in (output, value))
        assert torch.isclose(sample, wanted, rtol=1e-2, atol=1e-4).float().mean() > 0.999


def skip_if_slow_to_compile(request, rounds, contender):
    if (rounds, contender) == (256, "loop, compiled") and not request.config.option.slow_peers:
        pytest.skip("compiles for many minutes")


def with_backward(forward, logits, dim, grads):
    outputs = forward(logits, dim)
    return torch.autograd.grad([outputs[k] for k in DIFFERENTIATED], logits, grads)


@pytest.mark.parametrize(
    "passes, size, dtype, layout, contender",
    [(*job, contender) for job in HALT_JOBS for contender in contenders(HALT_PEERS)],
)
def test_halt(request, measure, measure_floor, device, passes, size, dtype, layout, contender):
    rows, rounds = SIZES[size]
    skip_if_slow_to_compile(request, rounds, contender)
    rows = rows or large_rows(2**24, rounds, device)
    backward = passes == "backward"
    table = "halt, forward and backward" if backward else "halt"
    job = job_name(table, rows, rounds, dtype, layout)
    gate_bytes = DTYPES[dtype].itemsize
    if contender == "copy":
        row_bytes = rounds * (gate_bytes + 16) + 24 + backward * (rounds * (2 * gate_bytes + 8) + 8)
        return measure_floor(job, prod(rows) * row_bytes)

    logits, dim = make_logits(rows, rounds, dtype, layout, device), LAYOUTS[layout]
    forward = pick(contender, halt, HALT_PEERS)
    trusted = halt if forward is not halt else peers.halt_with_scans
    if backward:
        logits = logits.detach().requires_grad_()
        outputs = halt(logits, dim)
        grads = [torch.full_like(outputs[k], 0.1 * k) for k in DIFFERENTIATED]
        forward, trusted = (partial(with_backward, f, grads=grads) for f in (forward, trusted))
    assert_agree(forward(logits, dim), trusted(logits, dim))
    measure(job, contender, partial(forward, logits, dim), memory=True)


@pytest.mark.parametrize(
    "rounds, layout, contender", list(product(ROUNDS, LAYOUTS, contenders(THRESHOLD_PEERS)))
)
def test_threshold_exit(request, measure, measure_floor, device, rounds, layout, contender):
    skip_if_slow_to_compile(request, rounds, contender)
    rows = large_rows(2**25, rounds, device)
    job = job_name("threshold_exit", rows, rounds, "bfloat16", layout)
    if contender == "copy":
        return measure_floor(job, prod(rows) * (2 * rounds + 8))
    logits, dim = make_logits(rows, rounds, "bfloat16", layout, device), LAYOUTS[layout]
    call = pick(contender, threshold_exit, THRESHOLD_PEERS)
    trusted = threshold_exit if call is not threshold_exit else peers.threshold_with_scans
    assert_agree(call(logits, dim), trusted(logits, dim))
    measure(job, contender, partial(call, logits, dim), memory=True)


@pytest.mark.parametrize(
    "rows, rounds",
    [((1000, 4096), 4), ((10000, 4096), 4), ((10, 4096), 400), ((10, 4096), 4000)],
    ids=str,
)
def test_ten_times_the_size(measure, device, rows, rounds):
    logits = make_logits(rows, rounds, "bfloat16", "rounds last", device)
    job = job_name("halt at ten times the size", rows, rounds, "bfloat16", "rounds last")
    measure(job, "fastexit", partial(halt, logits, -1), memory=True)
