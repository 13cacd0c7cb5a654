"""Inputs for the fused head, and its objective written with torch's own cross-entropy."""

import fastexit as fx
import pytest
import torch
from fastexit.ops import head_chunks
from torch.nn.functional import cross_entropy, linear

VOCABULARY = 83
LEAVES = ("states", "weight", "bias", "logits")


@pytest.fixture
def small_chunks(monkeypatch):
    """A few rows each, so that chunks begin and end inside a round, and tiles inside a chunk."""
    monkeypatch.setattr(head_chunks, "LEAST_CHUNK_BYTES", 0)
    monkeypatch.setattr(head_chunks, "_TILE_ROWS", 32)


def make_head(device="cpu", dtype=torch.float32, rows=(3, 5), rounds=4, hidden=16, ignored=0.2):
    """The keywords of a call. The floats are leaves that want gradients."""
    floats = {
        "states": torch.randn(*rows, rounds, hidden),
        "weight": torch.randn(VOCABULARY, hidden) / 4,
        "bias": torch.randn(VOCABULARY),
        "logits": torch.randn(*rows, rounds),
    }
    targets = torch.randint(VOCABULARY, rows).masked_fill(torch.rand(rows) < ignored, -100)
    leaves = {name: x.to(device, dtype).requires_grad_() for name, x in floats.items()}
    return {**leaves, "targets": targets.to(device)}


def widened(head):
    return {
        name: x.detach().double().requires_grad_(x.requires_grad) if name in LEAVES else x
        for name, x in head.items()
    }


def round_losses(states, weight, targets, bias=None):
    logits = linear(states, weight, bias)
    each = targets[..., None].expand(logits.shape[:-1])
    flat = cross_entropy(logits.flatten(0, -2), each.flatten(), reduction="none")
    return flat.view(each.shape)


def plain_loss(states, weight, targets, bias=None, mask=True, **options):
    losses = round_losses(states, weight, targets, bias)
    return fx.reference.expected_loss(losses, mask=(targets != -100) & mask, **options)


def both_passes(function, head, factor=1.0, **options):
    """The loss, then the gradients of the leaves that want one."""
    loss = function(**head, **options)
    leaves = [head[name] for name in LEAVES if name in head and head[name].requires_grad]
    return [loss.detach(), *torch.autograd.grad((factor * loss).sum(), leaves)]


def assert_near(found, expected, tolerance=1e-5):
    """Relative to each tensor's largest value, so that zeros do not pass for tiny gradients."""
    for ours, theirs in zip(found, expected, strict=True):
        theirs = theirs.detach().double()
        atol = tolerance * theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=atol)
