"""The kernel that turns a chunk of logits into its losses and, in place, its gradient."""

from math import inf, log, nan

import pytest
import torch
from fastexit._core.checks import FLOAT_DTYPES, result_dtype
from fastexit.ops.head_chunks import cross_entropy_in_place
from fastexit.reference import head as reference
from torch.nn.functional import cross_entropy
from torch.testing import assert_close


@pytest.fixture
def kernel(ops):
    """kernel(logits, targets, weights) gives the losses and what became of the logits."""
    fill = reference.cross_entropy_in_place if ops.name == "reference" else cross_entropy_in_place

    def run(logits, targets, weights, offset=0, padding=0):
        wide, (rows, vocabulary) = result_dtype(logits.dtype), logits.shape
        room = logits.new_full((rows, offset + vocabulary + padding), 7, device=ops.device)
        chunk = room[:, offset : offset + vocabulary].copy_(logits)
        losses = torch.full((rows,), nan, dtype=wide, device=ops.device)
        if weights is not None:
            weights = torch.as_tensor(weights).to(ops.device, wide)
        fill(chunk, torch.as_tensor(targets).to(ops.device), weights, losses)
        assert (room[:, :offset] == 7).all() and (room[:, offset + vocabulary :] == 7).all()
        return losses.cpu(), chunk.cpu()

    return run


# Less than a vector; a bundle, a vector and a remainder; several blocks or warps.
@pytest.mark.parametrize("vocabulary", [2, 83, 4104])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_against_autograd(kernel, dtype, vocabulary):
    logits = 2 * torch.randn(4, vocabulary)
    logits[1] = logits[1].sort().values  # The top rises all along the row.
    logits, weights = logits.to(dtype), torch.tensor([1, 0.3, -2, 1000])
    targets = torch.tensor([0, vocabulary - 1, vocabulary // 2, 1])
    exact = logits.double().clone().requires_grad_()
    expected = cross_entropy(exact, targets, reduction="none")
    expected.backward(weights.double())

    losses, gradient = kernel(logits, targets, weights)
    fine = 1e-12 if dtype is torch.float64 else 4e-6
    assert_close(losses.double(), expected.detach(), rtol=fine, atol=fine / 10)
    rtol, subnormal = max(fine, torch.finfo(dtype).eps), 2**-24 * (dtype is torch.float16)
    cancelled = torch.zeros_like(exact).scatter(1, targets[:, None], fine / 10) * weights[:, None]
    allowed = rtol * exact.grad.abs() + cancelled.abs() + subnormal
    assert ((gradient.double() - exact.grad).abs() <= allowed).all()

    untouched = kernel(logits, targets, None)
    assert untouched[0].equal(losses) and untouched[1].equal(logits)


def test_a_row_longer_than_the_largest_block_takes(kernel):
    logits = torch.zeros(1, 50257)
    logits[0, -1] = log(50256)
    losses, gradient = kernel(logits, [50256], [2.0])
    assert_close(losses, torch.tensor([log(2)]), rtol=1e-4, atol=0)
    assert_close(gradient[0], torch.tensor([1 / 50256] * 50256 + [-1]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_has_the_same_bits_in_any_batch_and_alignment(backend, dtype):
    logits = torch.randn(24, 1000, device=backend.device).to(dtype)
    targets, weights = torch.arange(24, device=backend.device), logits[:, 0].float().clone()
    alone = logits.new_empty(1001)[None, 1:].copy_(logits[-1])
    losses, loss = torch.empty_like(weights), weights.new_empty(1)
    cross_entropy_in_place(logits, targets, weights, losses)
    cross_entropy_in_place(alone, targets[-1:], weights[-1:], loss)
    assert loss.equal(losses[-1:]) and alone.equal(logits[-1:])


@pytest.mark.parametrize("offset, padding", [(0, 5), (1, 0), (8, 13)])
def test_nothing_beside_a_row_is_written(kernel, offset, padding):
    logits, rest = torch.randn(3, 83).bfloat16(), ([0, 82, 40], [1.0, 0.0, 1.0])
    assert_close(kernel(logits, *rest, offset, padding), kernel(logits, *rest))


def test_a_masked_vocabulary(kernel):
    logits = torch.full((2, 5000), -inf)
    logits[:, -2:] = -1e30
    losses, gradient = kernel(logits, [4999, 0], [1.0, 1.0])
    assert_close(losses, torch.tensor([log(2), inf]))
    assert gradient[:, [0, -2, -1]].tolist() == [[0, 0.5, -0.5], [-1, 0.5, 0.5]]
    assert not gradient[:, 1:-2].any()


def test_the_widest_float16_logits(kernel):
    losses, gradient = kernel(torch.tensor([[65504, -65504]]).half(), [1], [1.0])
    assert losses.tolist() == [131008] and gradient.tolist() == [[1, -1]]


def test_a_confident_bfloat16_row_keeps_its_gradient(kernel):
    _, gradient = kernel(torch.tensor([[8, 0]]).bfloat16(), [0], [1.0])
    assert_close(gradient.float(), torch.tensor([[-3.3535e-4, 3.3535e-4]]), rtol=0.01, atol=0)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_rows_without_a_softmax_or_a_target(kernel, weight):
    logits = torch.zeros(6, 3000)
    logits[0, 2500], logits[1, 7], logits[2] = nan, inf, -inf
    losses, gradient = kernel(logits, [0, 0, 0, -1, 3000, 0], [weight] * 5 + [1.0])
    assert losses[:5].isnan().all() and losses[5].item() == pytest.approx(log(3000))
    assert gradient[:5].isnan().all() if weight else not gradient[:5].any()
    assert gradient[5].isfinite().all()


def test_a_nearly_closed_gate_gives_no_subnormal_gradient(backend):
    logits = -torch.arange(100.0, device=backend.device)[None]
    weights, losses = backend.tensor([1e-20]), backend.tensor([0.0])
    expected = 1e-20 * logits.softmax(-1)
    cross_entropy_in_place(logits, backend.tensor([0]), weights, losses)
    assert_close(logits[:, 1:20], expected[:, 1:20], rtol=1e-5, atol=0)
    assert not logits[:, 30:].any()
