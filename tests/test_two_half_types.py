"""Tensors of one half type under the other's autocast, where torch's own `cat` refuses them."""

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.models import LoopedDecoder
from torch.testing import assert_close

from tests.models.by_hand import RULES, TINY, padded_prompts, tiny_model

HALVES = torch.float16, torch.bfloat16
pytestmark = pytest.mark.parametrize("own, other", [HALVES, HALVES[::-1]], ids=["f16", "bf16"])


@pytest.mark.parametrize("rule", RULES)
def test_the_decoder(device, own, other, rule):
    model = LoopedDecoder.from_pretrained(TINY, dtype=own, device=device)
    ids, mask = padded_prompts([9, 1, 6], device)
    options = {"attention_mask": mask, "policy": policies.CdfThreshold(0.6), "cache_rule": rule}
    with torch.autocast(device, other):
        found = model(ids, **options)
        made = [
            model.generate(ids, 4, prefill=how, eos_token_id=[], **options)
            for how in ("full", "policy")
        ]
    first = tiny_model(device)(ids, **options).logits[:, :, 0]
    assert (found.states.dtype, found.logits.dtype) == (own, other)
    assert (found.logits[:, :, 0] - first).norm() < 0.05 * first.norm()
    assert found.index[mask].unique().numel() > 1 and all(one.index.min() >= 0 for one in made)
    fx.select_states(found.logits, found.index).float().square().mean().backward()
    grad = model.model.layers[0].self_attn.k_proj.weight.grad
    assert grad.isfinite().all() and grad.any()


@pytest.mark.parametrize("kind", [fx.ExpertChoiceRouter, fx.TokenChoiceRouter])
def test_the_routers(device, own, other, kind):
    router = kind(1, 3).to(device)
    router.score.weight.data = torch.tensor([[-1.0], [0.5], [1]], device=device)
    # Both half types hold these values, and no two scores are near a tie.
    state = torch.tensor([[1.0, -2, 4, 0.5, -1, 3]], device=device)[..., None]
    mask = state[..., 0] != 3
    wanted = router(state, lambda x, *_: x, mask)
    with torch.autocast(device, other):
        found = router.to(own)(state.to(own), lambda x, *_: x.to(other), mask)
    assert found.index.equal(wanted.index) and found.index.max() == 2
    assert_close(found.state, wanted.state.to(own), rtol=0.02, atol=0)


def test_signals_and_recordings(device, own, other):
    values = torch.rand(5, 2, device=device).to(own)
    with torch.autocast(device, other):
        signals = fx.Signals.stack([fx.Signals(entropy=x) for x in values.unbind(1)])
        mixed = fx.Signals.stack([fx.Signals(kl=values), fx.Signals(kl=values.to(other))])
        rows = fx.record(lambda _: fx.Recording(signals, values > 0.5), range(2))
    assert_close(rows.signals.entropy, values.cpu().repeat(2, 1), rtol=0, atol=0)
    assert_close(mixed.kl[..., 0], values.float(), rtol=0, atol=0)


def test_the_losses(device, own, other):
    losses, z = torch.rand(2, 5, 4, device=device).to(own)
    for loss in (fx.losses.expected_loss, fx.losses.gate_loss, fx.reference.expected_loss):
        with torch.autocast(device, other):
            found = loss(losses, logits=z.to(other))
        assert_close(found, loss(losses.float(), logits=z.to(other).float()))
