"""`halt` and `threshold_exit` against plain PyTorch."""

from functools import partial
from itertools import product
from math import prod

import fastexit as fx
import pytest
import torch

from benchmarks.baselines import halting as baselines
from benchmarks.contenders import contenders
from benchmarks.gates import DTYPES, LAYOUTS, job_name, large_rows, make_logits
from benchmarks.roofline import roofline

HALT_BASELINES = {"scans": baselines.halt_with_scans, "loop": baselines.halt_with_loop}
THRESHOLD_BASELINES = {
    "scans": baselines.threshold_with_scans,
    "loop": baselines.threshold_with_loop,
}
ROUNDS = (4, 6, 32, 256)
SIZES = {"decode": ((64, 1), 4), "training": ((8, 4096), 4), "medium": ((64, 4096), 4)}
SIZES |= {f"large{rounds}": (None, rounds) for rounds in ROUNDS}
# Every baseline is compiled for every job, so only the large forward jobs take all four forms.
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
    h = fx.halt(logits=logits, dim=dim, threshold=baselines.THRESHOLD, act_eps=baselines.ACT_EPS)
    return (
        h.reach, h.mass, h.cdf, h.expected_rounds,
        h.threshold_index, h.act_weights, h.act_index, h.act_remainder,
    )  # fmt: skip


def threshold_exit(logits, dim):
    return (fx.threshold_exit(logits=logits, dim=dim, threshold=baselines.THRESHOLD),)


def assert_agree(outputs, expected):
    """A gate within rounding of a tie may move an exit, so a few values may differ."""
    for output, value in zip(outputs, expected, strict=True):
        assert output.shape == value.shape
        sample, wanted = (x.detach()[..., :64].float() for x in (output, value))
        assert torch.isclose(sample, wanted, rtol=1e-2, atol=1e-4).float().mean() > 0.999


def slow_to_compile(request, rounds):
    return ["loop, compiled"] * (rounds == 256 and not request.config.option.slow_baselines)


def checked_calls(functions, logits, dim):
    calls = {name: partial(function, logits, dim) for name, function in functions.items()}
    expected = calls["fastexit"]()
    for call in calls.values():
        assert_agree(call(), expected)
    return calls


def with_backward(forward, logits, dim, grads):
    outputs = forward(logits, dim)
    return torch.autograd.grad([outputs[k] for k in DIFFERENTIATED], logits, grads)


@pytest.mark.parametrize("passes, size, dtype, layout", HALT_JOBS)
def test_halt(request, compare, device, passes, size, dtype, layout):
    rows, rounds = SIZES[size]
    rows = rows or large_rows(2**24, rounds, device)
    logits, dim = make_logits(rows, rounds, dtype, layout, device), LAYOUTS[layout]
    functions = contenders(halt, HALT_BASELINES, slow_to_compile(request, rounds))
    table, read, written = "halt", logits.nbytes, [x.nbytes for x in halt(logits, dim)]
    if passes == "backward":
        logits = logits.detach().requires_grad_()
        outputs = halt(logits, dim)
        grads = [torch.full_like(outputs[k], 0.1 * k) for k in DIFFERENTIATED]
        functions = {name: partial(with_backward, f, grads=grads) for name, f in functions.items()}
        table, read = "halt, forward and backward", 2 * read + sum(x.nbytes for x in grads)
        written.append(logits.nbytes)
    calls = checked_calls(functions, logits, dim) | {"copy": roofline(read, written, device)}
    compare(job_name(table, rows, rounds, dtype, layout), calls)


@pytest.mark.parametrize("rounds, layout", list(product(ROUNDS, LAYOUTS)))
def test_threshold_exit(request, compare, device, rounds, layout):
    rows = large_rows(2**25, rounds, device)
    logits, dim = make_logits(rows, rounds, "bfloat16", layout, device), LAYOUTS[layout]
    functions = contenders(threshold_exit, THRESHOLD_BASELINES, slow_to_compile(request, rounds))
    calls = checked_calls(functions, logits, dim)
    calls["copy"] = roofline(logits.nbytes, [8 * prod(rows)], device)
    compare(job_name("threshold_exit", rows, rounds, "bfloat16", layout), calls)


@pytest.mark.parametrize(
    "rows, rounds",
    [((1000, 4096), 4), ((10000, 4096), 4), ((10, 4096), 400), ((10, 4096), 4000)],
    ids=str,
)
def test_ten_times_the_size(measure, device, rows, rounds):
    logits = make_logits(rows, rounds, "bfloat16", "rounds last", device)
    job = job_name("halt at ten times the size", rows, rounds, "bfloat16", "rounds last")
    measure(job, "fastexit", partial(halt, logits, -1), memory=True)
