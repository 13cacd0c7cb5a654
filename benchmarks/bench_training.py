"""A looped language model's whole training step, both passes, against the plain recipe."""

from functools import partial

import torch
from fastexit.models import DecoderConfig, LoopedDecoder

from benchmarks.memory import peak_bytes
from benchmarks.peers import training as peers
from benchmarks.turns import time_in_turns

CONFIG = DecoderConfig(
    vocab_size=49152, hidden_size=512, mlp_size=1408, layers=4, heads=4, rounds=4
)
BATCH, TOKENS, TURNS = 4, 256, 3


def fused_loss(model, ids):
    return model(ids, labels=ids).loss


def layers_alone(model, ids):
    return sum(state.sum() for state in peers.states_of(model, ids))


def step(loss_of, model, ids):
    """The gradients are made afresh, so they count towards the peak."""
    loss = loss_of(model, ids)
    return loss, *torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def test_step(benchmark, device):
    with torch.device(device):
        model, ids = LoopedDecoder(CONFIG), torch.randint(CONFIG.vocab_size, (BATCH, TOKENS))
    model.objective["exit_entropy_weight"] = peers.ENTROPY_WEIGHT
    losses = {"fastexit, eager": fused_loss, "plain, eager": peers.plain_loss}
    for name, loss_of in list(losses.items()):
        compiled = torch.compile(loss_of, fullgraph=True, dynamic=False)
        losses[name.replace("eager", "compiled")] = compiled
    calls = {name: partial(step, loss_of, model, ids) for name, loss_of in losses.items()}

    expected = calls["plain, eager"]()
    for name in calls.keys() - {"plain, eager"}:
        for found, wanted in zip(calls[name](), expected, strict=True):
            assert (found - wanted).norm() <= 1e-3 * wanted.norm(), name
    if not benchmark.enabled:
        return
    del expected
    calls["layers"] = partial(step, layers_alone, model, ids)
    figures = time_in_turns(benchmark, device, calls, TURNS)
    for name, call in calls.items():
        figures[name]["peak_bytes"] = peak_bytes(call, device)
    benchmark.extra_info["jobs"] = {
        f"training step | {mode}": {
            "fastexit": figures[f"fastexit, {mode}"]
            | {"layers_seconds": figures["layers"]["seconds"]},
            "plain": figures[f"plain, {mode}"],
        }
        for mode in ("eager", "compiled")
    }
