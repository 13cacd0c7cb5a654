"""`mix_states`, `interpolate_states` and `select_states` against plain PyTorch."""

from functools import lru_cache, partial

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close

from benchmarks.baselines import states as baselines
from benchmarks.contenders import contenders
from benchmarks.roofline import roofline

ROUNDS, HIDDEN = 4, 2048
BASELINES = {
    "mix_states": {
        "sum": baselines.mix_with_sum,
        "matmul": baselines.mix_with_matmul,
        "loop": baselines.mix_with_loop,
    },
    "interpolate_states": {"loop": baselines.interpolate_with_loop},
    "select_states": {
        "gather": baselines.select_with_gather,
        "rows": baselines.select_with_rows,
        "where": baselines.select_with_where,
    },
}
# The op, its rows on the CPU, how the states come, and whether half of the weights are zero.
FORWARD = [
    ("mix_states", 4096, "stacked", False),
    ("mix_states", 4096, "stacked", True),
    ("mix_states", 4096, "list", False),
    ("mix_states", 4096, "list", True),
    ("mix_states", 16384, "stacked", False),
    ("mix_states", 8, "stacked", False),
    ("interpolate_states", 4096, "list", False),
    ("select_states", 4096, "stacked", False),
    ("select_states", 4096, "list", False),
]
WITH_BACKWARD = [(op, 4096, "stacked" if op == "mix_states" else "list", False) for op in BASELINES]
CASES = [
    (direction, *job)
    for direction, jobs in [("forward", FORWARD), ("forward and backward", WITH_BACKWARD)]
    for job in jobs
]


@lru_cache(maxsize=1)
def make_states(rows, device):
    return torch.randn(rows, ROUNDS, HIDDEN, dtype=torch.bfloat16, device=device)


def make_weights(rows, half_zero, device):
    weights = torch.rand(rows, ROUNDS, device=device)
    if half_zero:  # As ACT leaves them: rows run one, two or three of the four rounds.
        weights *= torch.arange(ROUNDS, device=device) <= torch.randint(3, (rows, 1), device=device)
    return weights / weights.sum(-1, keepdim=True)


def with_backward(forward, grad, states, chooser):
    inputs = [*(states if isinstance(states, list) else [states]), chooser]
    return torch.autograd.grad(
        forward(states, chooser), [x for x in inputs if x.requires_grad], grad
    )


def sample(result):
    """Scaled, since a weight's gradient is a long sum."""
    heads = [x[:8].float() for x in (result if isinstance(result, tuple) else [result])]
    return [head / head.abs().max().clamp(min=1) for head in heads]


@pytest.mark.parametrize("direction, op, rows, form, half_zero", CASES)
def test_states(compare, device, direction, op, rows, form, half_zero):
    rows *= 8 if device != "cpu" and rows > 8 else 1
    backward, selects = direction != "forward", op == "select_states"
    job = f"{direction} | {op}, {rows} rows, {form}{', half zero' * half_zero}"
    states = make_states(rows, device).detach()
    if form == "list":
        states = [state.contiguous().requires_grad_(backward) for state in states.unbind(-2)]
    else:
        states.requires_grad_(backward)
    if selects:
        chooser = torch.randint(ROUNDS, (rows,), device=device)
    else:
        chooser = make_weights(rows, half_zero, device).requires_grad_(backward)
    functions = contenders(getattr(fx, op), BASELINES[op]) | {
        "reference": getattr(fx.reference, op)
    }
    if backward:
        grad = torch.randn(rows, HIDDEN, dtype=torch.bfloat16, device=device)
        functions = {name: partial(with_backward, f, grad) for name, f in functions.items()}
    calls = {name: partial(function, states, chooser) for name, function in functions.items()}
    expected = sample(calls.pop("reference")())
    for call in calls.values():
        assert_close(sample(call()), expected, rtol=0, atol=0.02)

    state = rows * HIDDEN * 2
    read, written = state * (1 if selects else ROUNDS // 2 if half_zero else ROUNDS), [state]
    if backward:
        read += state * (1 if selects else 1 + ROUNDS)
        written += [state] * ROUNDS if form == "list" else [state * ROUNDS]
    compare(job, calls | {"copy": roofline(read, written, device)})
