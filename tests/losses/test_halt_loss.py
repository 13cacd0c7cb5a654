"""`halt_loss` against torch's binary cross-entropy."""

import math

import pytest
import torch
from fastexit.losses import expected_loss, gate_loss, halt_loss
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("form", ["logits", "probs"])
def test_values_and_gradients(device, form, reduction):
    logits = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    is_right = torch.rand(3, 5, device=device) < 0.5
    gate = {form: logits if form == "logits" else logits.sigmoid()}
    found = halt_loss(is_right, **gate, reduction=reduction)
    expected = binary_cross_entropy_with_logits(logits, is_right.double(), reduction=reduction)
    assert_close(*((x, torch.autograd.grad(x.sum(), logits)) for x in (found, expected)))


@pytest.mark.parametrize("padding", [-100, math.nan, math.inf])
def test_certain_gates_and_masked_rows(padding):
    logits = torch.tensor([math.inf, -math.inf, math.nan, -200], requires_grad=True)
    is_right, mask = torch.tensor([1, 0, padding, 1]), torch.tensor([1, 1, 0, 1])
    loss = halt_loss(is_right, logits=logits, mask=mask)
    assert_close(
        (loss, *torch.autograd.grad(3 * loss, logits)),
        (torch.tensor(200 / 3), torch.tensor([0.0, 0, 0, -1])),
    )


def test_no_rows_and_half_precision():
    loss = halt_loss(torch.ones(0), logits=torch.ones(0, dtype=torch.bfloat16))
    assert loss == 0 and loss.dtype is torch.float32


def test_it_trains_the_gate_on_one_round_where_the_others_point_to_it():
    logits, losses = torch.zeros(2, 1, requires_grad=True), torch.ones(2, 1)
    for other in (expected_loss, gate_loss):
        assert not torch.autograd.grad(other(losses, logits=logits), logits)[0].any()
        assert "`halt_loss`" in other.__doc__
    loss = halt_loss(torch.tensor([True, False]), logits=logits[:, 0])
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[-0.25], [0.25]]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"is_right": torch.ones(2, 1)}, ValueError, r"shape of logits, \[2\], got \[2, 1\]"),
        ({"is_right": torch.tensor([0.5, 1])}, ValueError, "only 0 and 1"),
        ({"is_right": [1, 0]}, TypeError, "is_right must be a tensor"),
        ({"probs": torch.ones(2)}, TypeError, "exactly one of"),
        ({"logits": None, "probs": torch.tensor([0.5, 2])}, ValueError, "pass them as logits="),
        ({"mask": torch.ones(3)}, ValueError, "mask must have one value a row"),
        ({"reduction": "max"}, ValueError, "reduction"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        halt_loss(**{"is_right": torch.ones(2), "logits": torch.ones(2)} | change)


def test_a_probability_that_has_rounded_to_one():
    logits = torch.tensor([7.0, 0.0], dtype=torch.bfloat16, requires_grad=True)
    loss = halt_loss(torch.tensor([False, True]), probs=logits.sigmoid())
    loss.backward()
    assert 3 < loss < 100 and logits.grad.tolist() == [0, -0.25]
