"""`expected_loss`, forward and backward, against plain PyTorch."""

from functools import partial
from itertools import product

import fastexit as fx
import pytest
import torch

from benchmarks.baselines import losses as baselines
from benchmarks.contenders import contenders
from benchmarks.gates import DTYPES, job_name, large_rows, make_logits
from benchmarks.roofline import roofline

BASELINES = {"scans": baselines.loss_with_scans, "loop": baselines.loss_with_loop}
JOBS = [("training", 4, "float32"), *product(["large"], (4, 16), DTYPES)]


def expected_loss(losses, logits):
    return fx.losses.expected_loss(
        losses, logits=logits, exit_entropy_weight=baselines.ENTROPY_WEIGHT
    )


def both_passes(forward, losses, logits):
    loss = forward(losses, logits)
    return loss, *torch.autograd.grad(loss, (losses, logits))


@pytest.mark.parametrize("size, rounds, dtype", JOBS)
def test_expected_loss(compare, device, size, rounds, dtype):
    rows = (8, 4096) if size == "training" else large_rows(2**24, rounds, device)
    logits = make_logits(rows, rounds, dtype, "rounds last", device).detach().requires_grad_()
    losses = torch.rand(logits.shape, device=device, requires_grad=True)
    functions = contenders(expected_loss, BASELINES)
    calls = {name: partial(both_passes, f, losses, logits) for name, f in functions.items()}
    expected = calls["fastexit"]()
    for call in calls.values():
        for found, wanted in zip(call(), expected, strict=True):
            assert (found - wanted).abs().max() <= 0.01 * wanted.abs().max()
    # Each input is read in both passes, and its gradient is written.
    sizes = [logits.nbytes, losses.nbytes]
    calls["copy"] = roofline(2 * sum(sizes), sizes, device)
    compare(job_name("expected_loss", rows, rounds, f"{dtype} gates"), calls)
