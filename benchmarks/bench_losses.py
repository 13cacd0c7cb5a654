"""`expected_loss`, forward and backward, against plain PyTorch."""

from functools import partial
from itertools import product
from math import prod

import fastexit as fx
import pytest
import torch

from benchmarks.contenders import contenders, pick
from benchmarks.gates import DTYPES, job_name, large_rows, make_logits
from benchmarks.peers import losses as peers

PEERS = {"scans": peers.loss_with_scans, "loop": peers.loss_with_loop}
JOBS = [("training", 4, "float32"), *product(["large"], (4, 16), DTYPES)]


def expected_loss(losses, logits):
    return fx.losses.expected_loss(losses, logits=logits, exit_entropy_weight=peers.ENTROPY_WEIGHT)


def both_passes(forward, losses, logits):
    loss = forward(losses, logits)
    return loss, *torch.autograd.grad(loss, (losses, logits))


@pytest.mark.parametrize(
    "size, rounds, dtype, contender", [(*job, name) for job in JOBS for name in contenders(PEERS)]
)
def test_expected_loss(measure, measure_floor, device, size, rounds, dtype, contender):
    rows = (8, 4096) if size == "training" else large_rows(2**24, rounds, device)
    job = job_name("expected_loss", rows, rounds, f"{dtype} gates")
    if contender == "copy":  # Each input is read in both passes, and its gradient is written.
        return measure_floor(job, prod(rows) * rounds * 3 * (DTYPES[dtype].itemsize + 4))
    logits = make_logits(rows, rounds, dtype, "rounds last", device).detach().requires_grad_()
    losses = torch.rand(logits.shape, device=device, requires_grad=True)
    forward = pick(contender, expected_loss, PEERS)
    trusted = expected_loss if forward is not expected_loss else peers.loss_with_scans
    for found, wanted in zip(
        *(both_passes(f, losses, logits) for f in (forward, trusted)), strict=True
    ):
        assert (found - wanted).abs().max() <= 0.01 * wanted.abs().max()
    measure(job, contender, partial(both_passes, forward, losses, logits), memory=True)
