"""Decoding with early exit against full depth, prefill and cache upkeep included.

The weights are random. The gate is a constant, set so that `Sampled` runs 2 of 4 rounds on average.
"""

from functools import cache, partial
from math import log

import fastexit as fx
import pytest
import torch
from fastexit.models import DecoderConfig, LoopedDecoder
from fastexit.models.passes import new_cache

from benchmarks.peers.looping import generate_at_full_depth
from benchmarks.turns import time_in_turns

OURO_1_4B = DecoderConfig(
    vocab_size=49152, hidden_size=2048, mlp_size=5632, layers=24, heads=16, rounds=4
)
# The readout keeps its share of the weights, and the layers are still too large for a CPU's caches.
SCALED_DOWN = DecoderConfig(
    vocab_size=2048, hidden_size=512, mlp_size=1408, layers=4, heads=4, rounds=4
)
PROMPT, NEW_TOKENS = 8, 32
STAY = 0.5437  # 1 + STAY + STAY² + STAY³ = 2
RULES = ["full", "copy_exit", "skip", "share_first"]


@cache
def random_model(device):
    with torch.device(device):
        model = LoopedDecoder(SCALED_DOWN if device == "cpu" else OURO_1_4B).eval()
    torch.nn.init.zeros_(model.model.early_exit_gate.weight)
    torch.nn.init.constant_(model.model.early_exit_gate.bias, log((1 - STAY) / STAY))
    return model if device == "cpu" else model.bfloat16()


def generate(model, ids, rule):
    policy = fx.policies.Sampled(generator=torch.Generator(ids.device).manual_seed(0))
    return model.generate(ids, NEW_TOKENS, policy=policy, cache_rule=rule)


@pytest.mark.parametrize("batch", [1, 8, 64], ids="batch{:02}".format)
def test_generate(benchmark, device, batch):
    model, rounds = random_model(device), {}
    ids = torch.randint(model.config.vocab_size, (batch, PROMPT), device=device)
    agree = generate_at_full_depth(model, ids, 2) == model.generate(ids, 2).tokens
    assert agree[:, PROMPT:].float().mean() > 0.8  # Random weights give near ties.

    def run(rule):
        index = generate(model, ids, rule).index
        rounds[rule] = 4 if rule == "full" else index.double().mean().item() + 1

    calls = {"fixed depth": partial(generate_at_full_depth, model, ids, NEW_TOKENS)}
    calls |= {rule: partial(run, rule) for rule in RULES}
    found = time_in_turns(benchmark, device, calls, 3 if batch > 8 else 4)
    benchmark.extra_info["jobs"] = jobs = {}
    like, length = model.lm_head.weight.to("meta"), PROMPT + NEW_TOKENS - 1
    for rule in RULES:
        ours = found[rule] | {
            "ideal": round(4 / rounds[rule], 3),
            "batch": batch,
            "new_tokens": NEW_TOKENS,
            "cache_bytes": new_cache(model.config, rule, 4, batch, length, like).nbytes,
        }
        jobs[f"decoding | batch {batch}, {rule}"] = {
            "fastexit": ours,
            "fixed depth": found["fixed depth"],
        }
