"""Whole jobs of the engine, on trained models padded to Ouro-1.4B's layer shape, and on SmolLM2.

On a CPU the padded decoder has 2 layers, where a pass is no less bound by memory than with 24.
"""

import random
from functools import partial
from math import inf, log
from time import perf_counter

import fastexit as fx
import pytest
import torch
from torch import nn

from benchmarks.baselines.looping import generate_at_full_depth
from benchmarks.memory import peak_bytes
from benchmarks.own_models import PlainLayers, padded_deep_loop
from benchmarks.padded import OURO_1_4B, held_out_prompts, padded, trained
from benchmarks.turns import time_in_turns

PROMPT, TEMPERATURE = 16, 0.7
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
        self.first_token = inf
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

    def figures(self):
        return {
            "batch": len(self.made.index),
            "new_tokens": int((self.made.index >= 0).sum(1).max()),
            "passes": self.made.passes,
            "first_token": float(f"{self.first_token:.4g}"),
        }


def time_job(benchmark, device, job, calls, turns):
    found = time_in_turns(benchmark, device, calls, turns)
    if isinstance(calls["fastexit"], Call):
        found["fastexit"] |= calls["fastexit"].figures()
    benchmark.extra_info["jobs"] = {job: found}
    return found


def with_and_without_drafts(model, ids, new, **options):
    ways = {"fastexit": None, "speculate=False": False}
    return {name: Call(model, ids, new, speculate=x, **options) for name, x in ways.items()}


@pytest.mark.parametrize("batch", [1, 4, 16, 64], ids="batch{:02}".format)
def test_batches(benchmark, device, batch):
    model, ids = model_for(device), held_out_prompts(batch, PROMPT // 2).to(device)
    new = 32 if batch <= 4 else 12
    calls = with_and_without_drafts(model, ids, new, temperature=TEMPERATURE)
    calls["plain loop"] = partial(generate_at_full_depth, model, ids, new)
    time_job(benchmark, device, f"batches | batch {batch}", calls, 2 if batch < 64 else 1)


def test_a_deep_loop(benchmark, device):
    """A prelude, 16 rounds of 2 layers and a coda, in `examples/own_model.py`'s own code."""
    model, ids = padded_deep_loop(device), held_out_prompts(1, 4).to(device)
    calls = with_and_without_drafts(model, ids, 64, temperature=TEMPERATURE)
    time_job(benchmark, device, "deep loop | 16 rounds, bfloat16", calls, 2)
    assert device != "cpu" or calls["fastexit"].made.tokens.equal(
        calls["speculate=False"].made.tokens
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_of_ones_own(benchmark, device, dtype):
    decoder = model_for(device, dtype=getattr(torch, dtype))
    ids, models = held_out_prompts(1, PROMPT).to(device), (PlainLayers(decoder), decoder)
    own, ours = (Call(model, ids, 48, temperature=TEMPERATURE) for model in models)
    calls = {"fastexit": own, "LoopedDecoder": ours}
    time_job(benchmark, device, f"own model | {dtype}", calls, 4)
    assert dtype != "float32" or own.made.tokens.equal(ours.made.tokens)


def serve(model, jobs, **options):
    engine = fx.Engine(model, max_sequences=32, **options)
    for seed, (prompt, new) in enumerate(jobs):
        engine.add(prompt, new, temperature=TEMPERATURE, seed=seed)
    engine.run()


def mixed_requests(count, longest_prompt=12, most_new=16):
    draw, text = random.Random(0), held_out_prompts(64, 256).flatten().tolist()
    starts = [draw.randrange(len(text) - longest_prompt) for _ in range(count)]
    return [
        (text[start : start + draw.randint(2, longest_prompt)], draw.randint(2, most_new))
        for start in starts
    ]


def test_a_served_batch(benchmark, device):
    """The gate is a constant, with which `Sampled` runs 2 of 4 rounds on average."""
    model, jobs = model_for(device, dtype=torch.bfloat16), mixed_requests(256)
    nn.init.zeros_(model.model.early_exit_gate.weight)
    nn.init.constant_(model.model.early_exit_gate.bias, log((1 - STAY) / STAY))
    calls = {
        "fastexit": partial(
            serve, model, jobs, policy=fx.policies.Sampled(), cache_rule="copy_exit"
        ),
        "full depth": partial(serve, model, jobs),
    }
    time_job(benchmark, device, "serving | 256 requests, half the rounds", calls, 1)


@pytest.mark.parametrize("grown", ["requests", "prompt", "output"])
def test_ten_times_the_job(benchmark, device, grown):
    """On the unpadded model, where the engine's own work shows most."""
    model, text = trained().to(device), held_out_prompts(64, 256).flatten().tolist()
    model.max_positions = len(text)
    jobs = {
        "requests": lambda n: mixed_requests(64 * n),
        "prompt": lambda n: [(text[: 600 * n], 1)],
        "output": lambda n: [(text[:8], 100 * n)],
    }[grown]
    calls = {n: partial(serve, model, jobs(n)) for n in (1, 10)}
    found = time_in_turns(benchmark, device, calls, 2)
    peaks = {n: peak_bytes(call, device) for n, call in calls.items()} if grown == "prompt" else {}
    growth = {"time": found[10]["seconds"] / found[1]["seconds"]}
    growth |= {"memory": peaks[10] / peaks[1]} if peaks else {}
    figures = {name: round(factor, 1) for name, factor in growth.items()}
    benchmark.extra_info["jobs"] = {f"ten times | the {grown}": {"fastexit": figures}}


EDIT = """Copy this text exactly, but change "Monday" to "Friday".

The library opens at nine on Monday and closes at six. Members may borrow up to ten books at a \
time, and keep each one for three weeks. The reading room on the second floor is for quiet \
study. On Monday afternoons, volunteers help visitors with the computers and the printers."""


@pytest.mark.parametrize("task", ["editing", "a story"])
def test_copies_on_real_weights(benchmark, device, task):
    """SmolLM2 at one round, greedy. A story has little to copy, so it shows what copies cost."""
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(
        device
    )
    text = EDIT if task == "editing" else "Write a short story about a lighthouse keeper."
    ids = (
        transformers.AutoTokenizer.from_pretrained(name)
        .apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        .to(device)
    )
    theirs = partial(
        original.generate, ids, attention_mask=ids >= 0, max_new_tokens=60, do_sample=False
    )
    calls = with_and_without_drafts(
        fx.models.loop_layers(original, range(13, 17), rounds=1), ids, 60
    )
    calls |= {
        "transformers": theirs,
        "its prompt lookup": partial(theirs, prompt_lookup_num_tokens=10),
    }
    time_job(benchmark, device, f"SmolLM2 | {task}", calls, 2)
    expected = theirs()
    assert calls["fastexit"].made.tokens[:, : expected.shape[1]].equal(expected)
