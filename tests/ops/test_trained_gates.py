"""The kernels against the float64 reference, on the gates and losses of a trained looped model.

The model reads bytes, and was trained on Python's help text. FASTEXIT_TEST_TEXT names a file to
read in place of the piece of that text that Python ships.
"""

import os
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import fastexit as fx
import pytest
import torch
from fastexit.models import LoopedDecoder
from torch.nn.functional import cross_entropy

from tests.gate_jobs import assert_relatively_close, assert_rows_close, rounding, rounds_first

MODEL = Path(__file__).parents[1] / "data" / "trained-lm"
TOKENS = 128


@cache
@torch.no_grad()
def gates_and_losses():
    path = os.environ.get("FASTEXIT_TEST_TEXT")
    text = (
        Path(path).read_bytes() if path else topics["specialnames"].encode("ascii", "ignore")[:2100]
    )
    ids = torch.tensor(list(text)).unfold(0, TOKENS + 1, TOKENS)
    found = LoopedDecoder.from_pretrained(MODEL).trajectory(ids[:, :-1])
    targets = ids[:, 1:, None].expand_as(found.gate_logits)
    return found.gate_logits, cross_entropy(found.logits.movedim(-1, 1), targets, reduction="none")


def both_passes(ops, expected_loss, gates, losses):
    gates, losses = (x.detach().requires_grad_() for x in (gates, losses))
    h = ops.halt(logits=gates, threshold=0.5, act_eps=0.01)
    ponder = ((h.mass + h.act_weights) * losses.detach()).sum() + h.expected_rounds.sum()
    loss = expected_loss(losses, logits=gates, exit_entropy_weight=0.1, reduction="sum")
    grads = torch.autograd.grad(ponder, gates) + torch.autograd.grad(loss, (gates, losses))
    return h, ops.threshold_exit(logits=gates, threshold=0.5), loss, grads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, rounds_first])
def test_both_passes_match_the_reference(backend, layout, dtype):
    gates, losses = (layout(x.to(backend.device)) for x in gates_and_losses())
    gates = gates.to(dtype)
    h, index, loss, grads = both_passes(fx, fx.losses.expected_loss, gates, losses)
    exact, exact_index, exact_loss, exact_grads = both_passes(
        fx.reference, fx.reference.expected_loss, gates.double(), losses.double()
    )
    tolerance = rounding(torch.float32, gates.shape[-1])
    assert len(exact_index.unique()) > 1
    assert index.equal(exact_index) and index.equal(h.threshold_index)
    assert h.act_index.equal(exact.act_index)
    for name in ("reach", "mass", "cdf", "expected_rounds"):
        assert_relatively_close(getattr(h, name), getattr(exact, name), tolerance)
    assert_rows_close(h.act_weights, exact.act_weights, tolerance)
    assert_relatively_close(loss, exact_loss, tolerance)
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_rows_close(grad, exact_grad, 4 * tolerance, floor=0.1)
