"""Whole calls of `generate`, on the example's trained model padded to Ouro-1.4B's layer shape.

Batch 1 has all 24 layers. The other jobs have 2 on a CPU, where a pass is no less bound by memory.
"""

from functools import partial
from math import inf, log
from time import perf_counter

import fastexit as fx
import pytest
import torch

from benchmarks.padded import OURO_1_4B, held_out_prompts, padded, trained
from benchmarks.peers.looping import generate_at_full_depth
from benchmarks.turns import time_in_turns

PROMPT, TEMPERATURE = 16, 0.8
FULL = {"policy": fx.policies.CdfThreshold(0.5), "cache_rule": "full"}
STAY = 0.5437  # 1 + STAY + STAY² + STAY³ = 2


def model_for(device, layers=2, dtype=torch.float32):
    if device != "cpu":
        layers, dtype = OURO_1_4B.layers, torch.bfloat16
    model, ids = padded(trained(), layers, dtype, device), held_out_prompts(1, PROMPT)
    with torch.no_grad():
        expected = trained()(ids).logits.softmax(-1)
        found = model(ids.to(device)).logits[..., : expected.shape[-1]].float().softmax(-1)
    assert (found.cpu() - expected).abs().max() < (1e-3 if dtype is torch.float32 else 0.1)
    return model


class Call:
    """One contender. As its own streamer, it notes when the first token comes."""

    def __init__(self, model, ids, new, **options):
        self.first_token, self._model = inf, model
        self._generate = partial(model.generate, ids, new, streamer=self, **options)

    def __call__(self):
        torch.manual_seed(0)
        self._times = []
        self.made = self._generate()
        self.first_token = min(self.first_token, self._times[1] - self._times[0])

    def put(self, _):
        self._times.append(perf_counter())

    def end(self):
        pass


def decoding_job(found, calls, ours, peers):
    """`peers` maps a column to the call that it shows."""
    batch, new = calls[ours].made.index.shape
    figures = {
        "batch": batch,
        "new_tokens": new,
        "passes": calls[ours].made.passes,
        "prefill": found["prefill"]["seconds"],
        "first_token": float(f"{calls[ours].first_token:.4g}"),
    }
    return {"fastexit": found[ours] | figures} | {name: found[key] for name, key in peers.items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_sequence(benchmark, device, dtype):
    """Without overlap, every job here runs all four rounds, so one timing of that serves."""
    if device != "cpu" and dtype == "float32":
        pytest.skip("a GPU serves this model in bfloat16")
    model = model_for(device, OURO_1_4B.layers, getattr(torch, dtype))
    ids, new = held_out_prompts(1, PROMPT).to(device), 64
    jobs = {
        "greedy": {},
        "sampled": {"temperature": TEMPERATURE},
        "greedy, threshold under full": FULL,
    }
    calls = {name: Call(model, ids, new, **options) for name, options in jobs.items()}
    calls["in turn"] = Call(model, ids, new, speculate=False)
    calls["plain"] = partial(generate_at_full_depth, model, ids, new)
    calls["prefill"] = Call(model, ids, 1)
    found = time_in_turns(benchmark, device, calls, 1 if device == "cpu" else 3)
    if device == "cpu":  # Elsewhere a product's rounding may depend on its rows.
        assert calls["greedy"].made.tokens.equal(calls["in turn"].made.tokens)
    peers = {"plain loop": "plain", "speculate=False": "in turn"}
    benchmark.extra_info["jobs"] = {
        f"one sequence | {dtype}, {name}": decoding_job(found, calls, name, peers) for name in jobs
    }


@pytest.mark.parametrize("batch", [1, 4, 16, 64], ids="batch{:02}".format)
def test_batches(benchmark, device, batch):
    model, ids, new = model_for(device), held_out_prompts(batch, PROMPT).to(device), 32
    kinds = {"greedy": 0.0, "sampled": TEMPERATURE}
    calls = {
        (kind, speculate): Call(model, ids, new, temperature=temperature, speculate=speculate)
        for kind, temperature in kinds.items()
        for speculate in (None, False)
    }
    calls["plain"] = partial(generate_at_full_depth, model, ids, new)
    calls["prefill"] = Call(model, ids, 1)
    found = time_in_turns(benchmark, device, calls, {1: 3, 4: 2}.get(batch, 1))
    benchmark.extra_info["jobs"] = {
        f"batches | batch {batch}, {kind}": decoding_job(
            found, calls, (kind, None), {"plain loop": "plain", "speculate=False": (kind, False)}
        )
        for kind in kinds
    }


@pytest.mark.parametrize("batch", [2, 8, 16], ids="batch{:02}".format)
def test_where_the_gain_ends(benchmark, device, batch):
    model, ids = model_for(device), held_out_prompts(batch, PROMPT).to(device)
    names = {"fastexit": True, "speculate=False": False}
    calls = {name: Call(model, ids, 32, speculate=x) for name, x in names.items()}
    found = time_in_turns(benchmark, device, calls, 1)
    benchmark.extra_info["jobs"] = {f"always overlapping | batch {batch}": found}


@torch.no_grad()
def with_known_guesses(model, are_right):
    """Without layers, a final norm of -1 flips the state, so no two rounds in a row agree."""
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.norm.weight.fill_(1 if are_right else -1)
    return model


@pytest.mark.parametrize("batch", [1, 4], ids="batch{:02}".format)
def test_wrong_guesses(benchmark, device, batch):
    model = with_known_guesses(model_for(device), False)
    ids, names = held_out_prompts(batch, PROMPT).to(device), {"fastexit": None, "False": False}
    calls = {name: Call(model, ids, 32, speculate=x) for name, x in names.items()}
    found = time_in_turns(benchmark, device, calls, 12)
    assert calls["fastexit"].made.passes > 0.9 * calls["False"].made.passes
    found["speculate=False"] = found.pop("False")
    benchmark.extra_info["jobs"] = {f"wrong guesses | batch {batch}": found}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pass(benchmark, device, dtype):
    """The time after the first token, over the passes. Every guess is right."""
    model = with_known_guesses(model_for(device, 4, getattr(torch, dtype)), True)
    ids, weights = held_out_prompts(1, PROMPT).to(device), list(model.model.layers.parameters())
    calls = {
        "full pipeline": Call(model, ids, 30, speculate=True),
        "one token": Call(model, ids, 9, speculate=False),
    }

    @torch.no_grad()
    def read_for_a_token():
        for weight in [*weights * model.config.rounds, model.lm_head.weight]:
            weight.view(torch.float32).sum()

    found = time_in_turns(benchmark, device, calls | {"read": read_for_a_token}, 5)
    read = {"seconds": found["read"]["seconds"] / model.config.rounds}
    benchmark.extra_info["jobs"] = {
        f"a pass | {dtype}, {name}": {
            "fastexit": {"seconds": (found[name]["seconds"] - call.first_token) / call.made.passes},
            "copy": read,
        }
        for name, call in calls.items()
    }


@pytest.mark.parametrize("temperature", [0.0, TEMPERATURE], ids=["greedy", "sampled"])
def test_fewest_passes(benchmark, device, temperature):
    """On the unpadded model, each of 16 prompts alone. For draws, no trajectory gives a bound."""
    model, new, passes, fewest = trained().double(), 128, 0, 0

    def count():
        nonlocal passes, fewest
        for ids in held_out_prompts(16, PROMPT).split(1):
            made = model.generate(ids, new, temperature=temperature, speculate=True)
            with torch.no_grad():
                answers = model(made.tokens[:, :-1]).signals.answer[0, PROMPT:]
            unsettled = (answers != answers[:, -1:]) * torch.arange(1, 5)
            passes += made.passes
            fewest += int((unsettled.amax(1)[:-1] + 1).sum()) + 4

    benchmark.pedantic(count, rounds=1)
    model.float()
    figures = {"passes a token": passes, **({} if temperature else {"fewest": fewest})}
    figures = {name: round(total / 16 / (new - 1), 3) for name, total in figures.items()}
    name = "sampled" if temperature else "greedy"
    benchmark.extra_info["jobs"] = {f"passes | {name}": {"fastexit": figures}}


@pytest.mark.parametrize("batch", [1, 64], ids="batch{:02}".format)
def test_early_exit(benchmark, device, batch):
    """The gate is a constant, with which `Sampled` runs 2 of 4 rounds on average."""
    model, ids, new = model_for(device), held_out_prompts(batch, 8).to(device), 32
    torch.nn.init.zeros_(model.model.early_exit_gate.weight)
    torch.nn.init.constant_(model.model.early_exit_gate.bias, log((1 - STAY) / STAY))
    options = {"policy": fx.policies.Sampled(), "cache_rule": "copy_exit"}
    calls = {
        prefill: Call(model, ids, new, prefill=prefill, **options) for prefill in ("full", "policy")
    }
    fixed = {"fixed depth": partial(generate_at_full_depth, model, ids, new)}
    found = time_in_turns(benchmark, device, calls | fixed, 2)
    benchmark.extra_info["jobs"] = {
        f'early exit | batch {batch}, prefill="{prefill}"': {
            "fastexit": found[prefill],
            "fixed depth": found["fixed depth"],
        }
        for prefill in calls
    }
