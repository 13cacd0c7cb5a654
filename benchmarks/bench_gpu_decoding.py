"""A decoded token on a GPU, at Ouro-1.4B's whole shape. Its time leaves out the prompt."""

from functools import cache, partial
from math import inf
from time import perf_counter

import fastexit as fx
import pytest
import torch

from benchmarks.baselines.graphed import GraphedDecoder, run_layer
from benchmarks.bench_decoder import TEMPERATURE, model_for
from benchmarks.own_models import PlainLayers
from benchmarks.padded import held_out_prompts, trained
from benchmarks.turns import fastest

PROMPT, NEW_TOKENS, TURNS = 64, 64, 3
BASELINE = "compiled, in a CUDA graph"


@cache
def full_size_model():
    return model_for("cuda")


def decode(engine, prompts, temperature):
    """Each request's tokens, and what a token of every request took after the first."""
    requests = [
        engine.add(ids, NEW_TOKENS, temperature=temperature, seed=seed, eos_token_id=[])
        for seed, ids in enumerate(prompts)
    ]
    while not all(request.tokens for request in requests):
        engine.step()
    left = NEW_TOKENS - sum(len(request.tokens) for request in requests) / len(requests)
    passes, start = engine.passes, perf_counter()
    engine.run()
    seconds, passes = (perf_counter() - start) / left, (engine.passes - passes) / left
    return [request.tokens for request in requests], seconds, passes


def reading_seconds(model):
    """Of as many bytes as every round's layers and the head have."""
    layers = sum(x.nbytes for x in model.model.layers.parameters())
    values = torch.rand((model.rounds * layers + model.lm_head.weight.nbytes) // 4, device="cuda")
    return fastest(values.sum, "cuda", 0.05)


@pytest.mark.parametrize("batch", [1, 4, 16, 64])
def test_a_token(benchmark, device, batch):
    if device == "cpu":
        pytest.skip("needs a GPU")
    model, prompts = full_size_model(), held_out_prompts(batch, PROMPT).to(device)
    layer = torch.compile(run_layer, fullgraph=True, dynamic=False)
    plain = GraphedDecoder(model, batch, PROMPT + NEW_TOKENS, layer)
    engine = partial(fx.Engine, max_sequences=batch)
    # The baseline is greedy, which is cheaper. Greedy text would flatter the drafts.
    jobs = {
        "greedy, no drafts": (engine(model, speculate=False), 0.0),
        "sampled": (engine(model), TEMPERATURE),
    }
    if batch == 1:
        jobs["sampled, own model"] = engine(PlainLayers(model)), TEMPERATURE
    best = {name: (inf, 0) for name in (*jobs, BASELINE)}

    def turn():
        plain.read(prompts)
        torch.cuda.synchronize()
        start = perf_counter()
        expected = torch.tensor(plain.decode(NEW_TOKENS - 1))[:, PROMPT : PROMPT + 8]
        best[BASELINE] = min(best[BASELINE], ((perf_counter() - start) / (NEW_TOKENS - 1), 4))
        for name, (own, temperature) in jobs.items():
            tokens, *figures = decode(own, prompts.tolist(), temperature)
            best[name] = min(best[name], tuple(figures))
            # In bfloat16 a close call can go either way, and the text then goes its own.
            agrees = (torch.tensor(tokens)[:, :8] - expected) % trained().vocab_size == 0
            assert temperature or agrees.float().mean() > 0.7

    benchmark.pedantic(turn, rounds=TURNS)
    others = {
        BASELINE: {"seconds": float(f"{best.pop(BASELINE)[0]:.4g}")},
        "copy": {"seconds": reading_seconds(model)},
    }
    benchmark.extra_info["jobs"] = {
        f"a token | batch {batch}, {name}": {
            "fastexit": {"seconds": float(f"{seconds:.4g}"), "passes_a_token": round(passes, 2)},
            **others,
        }
        for name, (seconds, passes) in best.items()
    }
