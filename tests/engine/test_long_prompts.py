"""Memory grows with the length of a prompt, and not with its square."""

import pytest
import torch
from fastexit import policies
from fastexit.models import DecoderConfig, LoopedDecoder

from benchmarks.memory import peak_bytes
from tests.models.by_hand import RULES

CONFIG = DecoderConfig(
    vocab_size=64, hidden_size=8, mlp_size=8, layers=1, heads=2, kv_heads=1, rounds=2
)
ABOUT_HALF = policies.Sampled()  # A fresh gate is near 0.5.


def growth(call, device):
    """Of the peak, for three times the tokens."""
    short, long = (peak_bytes(lambda n=n: call(n), device) for n in (1000, 3000))
    return long / short


def padded(length, device):
    ids = torch.randint(64, (2, length), device=device)
    return ids, torch.arange(length, device=device) >= ids.new_tensor([[0], [length // 3]])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("prefill", ["full", "policy"])
def test_prefill(device, rule, prefill):
    model = LoopedDecoder(CONFIG).to(device)

    def generate(length):
        ids, mask = padded(length, device)
        options = {"policy": ABOUT_HALF, "cache_rule": rule, "prefill": prefill}
        model.generate(ids, 1, attention_mask=mask, **options)

    assert growth(generate, device) < 3.5


@pytest.mark.parametrize("rule", RULES)
def test_training(device, rule):
    model = LoopedDecoder(CONFIG).to(device)

    def train(length):
        found = model(*padded(length, device), policy=ABOUT_HALF, cache_rule=rule)
        assert 0.1 < found.index[0].float().mean() < 0.9
        found.states.nansum().backward()

    assert growth(train, device) < 3.5
