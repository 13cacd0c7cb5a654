"""Decoding beside llama.cpp, on the trained model padded to 6 of Ouro-1.4B's layers.

Both sample at one temperature, from the same prompts, on the same threads. They take turns, and a
figure is the mean over the turns. Decoding times leave out the prompt and the first token.
"""

from collections import Counter
from copy import deepcopy
from functools import partial
from statistics import mean
from time import perf_counter

import fastexit as fx
import pytest
import torch
from fastexit.ops.decode import decode_linear
from torch import nn

from benchmarks.padded import held_out_prompts, padded, trained
from benchmarks.turns import fastest

pytest.importorskip("gguf")
pytest.importorskip("llama_cpp")
ao = pytest.importorskip("torchao.quantization")

from benchmarks.baselines import llama_cpp  # noqa: E402

LAYERS, PROMPT, TEMPERATURE = 6, 16, 0.7
RIVALS = {"bfloat16": ("BF16",), "int8": ("Q8_0", "Q4_K_M")}


def padded_model(layers=LAYERS):
    """A bias rules the repeats of the vocabulary out, or no text would match its context."""
    model = padded(trained(), layers, torch.bfloat16, "cpu")
    bias = torch.zeros(model.config.vocab_size, dtype=torch.bfloat16)
    bias[trained().config.vocab_size :] = -1e4
    model.lm_head.bias = nn.Parameter(bias)
    return model


@pytest.fixture(autouse=True)
def on_the_cpu(device):
    if device != "cpu":
        pytest.skip("this comparison is for CPUs")


@pytest.fixture(scope="module")
def models():
    model = padded_model()
    ao.quantize_(int8 := deepcopy(model), ao.Int8WeightOnlyConfig(set_inductor_config=False))
    return {"bfloat16": model, "int8": int8}


@pytest.fixture(scope="module")
def rivals(models, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("gguf"), ("BF16", "Q8_0", "Q4_K_M")
    llama_cpp.write_gguf(models["bfloat16"], folder / "BF16")
    for kind in kinds[1:]:
        llama_cpp.quantize(folder / "BF16", folder / kind, kind)
    loaded = {kind: llama_cpp.LlamaCpp(folder / kind) for kind in kinds}
    for rival in loaded.values():
        run_rival(rival, [[0]], 2)  # Maps the file's pages.
    yield loaded
    for kind, rival in loaded.items():
        rival.close()
        (folder / kind).unlink()


def run_rival(rival, prompts, new):
    ready, first, *rest = (perf_counter() for _ in rival.steps(prompts, new, TEMPERATURE))
    return {"prompt": first - ready} | ({"step": (rest[-1] - first) / len(rest)} if rest else {})


def run_ours(model, prompts, new, **options):
    """A step gives every sequence one token."""
    engine = fx.Engine(model, **options)
    add = partial(engine.add, max_new_tokens=new, temperature=TEMPERATURE, eos_token_id=[])
    start, requests = perf_counter(), [add(ids) for ids in prompts]
    while not all(request.tokens for request in requests):
        engine.step()
    first, passes = perf_counter(), engine.passes
    steps = new - mean(len(request.tokens) for request in requests)
    engine.run()
    found = {"step": perf_counter() - first, "passes": engine.passes - passes} if steps else {}
    return {"prompt": first - start} | {name: total / steps for name, total in found.items()}


def in_turns(benchmark, calls, turns):
    """Each call gets the prompts of a turn, and returns figures. Gives their means."""
    totals, supply = {name: Counter() for name in calls}, iter(turns)

    def turn():
        prompts = next(supply)
        for name, call in calls.items():
            totals[name].update(call(prompts))

    benchmark.pedantic(turn, rounds=len(turns))
    return {name: {k: x / len(turns) for k, x in own.items()} for name, own in totals.items()}


def seconds(value):
    return {"seconds": float(f"{value:.4g}")}


def compare(benchmark, table, models, rivals, turns, new):
    """A job for each of the rivals. Its time is that of a step, or with one token of the prompt."""
    calls = {name: partial(run_ours, model, new=new) for name, model in models.items()}
    calls |= {kind: partial(run_rival, rival, new=new) for kind, rival in rivals.items()}
    found, figure = in_turns(benchmark, calls, turns), "step" if new > 1 else "prompt"
    ours = {name: seconds(found[name][figure]) for name in models}
    for name in models if new > 1 else ():
        ours[name]["passes_a_token"] = round(found[name]["passes"], 3)
    benchmark.extra_info["jobs"] = {
        f"{table} | {name} beside {kind}": {
            "fastexit": ours[name],
            f"llama.cpp {kind}": seconds(found[kind][figure]),
        }
        for name, kinds in RIVALS.items()
        for kind in kinds
    }


def test_one_sequence(benchmark, models, rivals):
    turns = held_out_prompts(6, PROMPT)[:, None].tolist()
    compare(benchmark, "a token of one sequence", models, rivals, turns, 40)


def test_a_prompt(benchmark, models, rivals):
    turns = held_out_prompts(64, 16).reshape(2, 1, 512).tolist()
    compare(benchmark, "a prompt of 512 tokens", models, rivals, turns, 1)


def test_16_sequences(benchmark, models, rivals):
    turns = held_out_prompts(32, 4).reshape(2, 16, 4).tolist()
    compare(benchmark, "a token for each of 16 sequences", models, rivals, turns, 9)


def matrix_bytes(module):
    return sum(getattr(x, "qdata", x).nbytes for x in module.parameters() if x.dim() == 2)


def started(model, prompts, **options):
    engine = fx.Engine(model, **options)
    requests = [engine.add(ids, 99, temperature=TEMPERATURE, eos_token_id=[]) for ids in prompts]
    while not all(request.tokens for request in requests):
        engine.step()
    return engine


def pass_job(benchmark, model, prompts, cache_bytes=0):
    """Without drafts, so each sequence is one row, and a token's passes share one readout.

    The read is the quicker of torch's sum and our matmul of one row, which reads several streams.
    """
    engine, rounds = started(model, prompts, speculate=False), model.config.rounds
    size = matrix_bytes(model.model.layers) + cache_bytes + matrix_bytes(model.lm_head) // rounds
    memory = torch.ones(size // 4096, 1024)
    reads = memory.sum, partial(decode_linear, torch.ones(1, 1024), memory)

    def run_passes():
        for _ in range(rounds):
            engine.step()

    calls = {
        "fastexit": lambda _: {"seconds": fastest(run_passes, "cpu") / rounds},
        **{way: lambda _, way=way: {"seconds": fastest(way, "cpu")} for way in reads},
    }
    before, found = engine.passes, in_turns(benchmark, calls, range(12))
    assert engine.passes == before + 12 * rounds
    read = min(found[way]["seconds"] for way in reads)
    return {"fastexit": seconds(found["fastexit"]["seconds"]), "copy": seconds(read)}


@pytest.mark.parametrize("rows", [1, 4, 8])
@pytest.mark.parametrize("weights", RIVALS)
def test_a_pass(benchmark, models, weights, rows):
    job = pass_job(benchmark, models[weights], held_out_prompts(rows, 4).tolist())
    benchmark.extra_info["jobs"] = {f"a pass | {weights}, {rows} row{'s' * (rows > 1)}": job}


def test_a_long_context(benchmark):
    """On 2 layers, as the prompt takes long. The read covers the keys and values too."""
    model, length = padded_model(2), 2000
    ids = held_out_prompts(64, 32).flatten()[:length].tolist()
    config = model.config
    cache_bytes = 4 * config.layers * length * config.kv_heads * config.head_dim
    job = pass_job(benchmark, model, [ids], cache_bytes)
    benchmark.extra_info["jobs"] = {"a pass | bfloat16, 1 row, 2,000 tokens of context": job}


@torch.no_grad()
def test_every_draft_wrong(benchmark):
    """The layers add nothing and each round rolls the state, so a random head never agrees."""
    model = padded(trained(), 2, torch.bfloat16, "cpu")
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.embed_tokens.weight.normal_()
    model.model.norm.weight.fill_(1)
    model.model.norm.register_forward_hook(lambda _, __, state: state.roll(1, -1))
    model.lm_head.weight.normal_(std=0.06)
    ways = {"fastexit": None, "speculate=False": False}
    calls = {name: partial(run_ours, model, new=32, speculate=x) for name, x in ways.items()}
    found = in_turns(benchmark, calls, held_out_prompts(6, PROMPT)[:, None].tolist())
    assert found["fastexit"]["passes"] > 0.9 * model.config.rounds
    job = {name: seconds(own["step"]) for name, own in found.items()}
    benchmark.extra_info["jobs"] = {"every draft wrong | bfloat16": job}
