"""A looped language model's whole training step, both passes, against the plain recipe."""

from functools import partial

import torch
from fastexit.models import DecoderConfig, LoopedDecoder

from benchmarks.baselines import training as baselines
from benchmarks.bench_head import bare_matmuls
from benchmarks.memory import checked_peaks
from benchmarks.turns import time_in_turns

CONFIG = DecoderConfig(
    vocab_size=49152, hidden_size=512, mlp_size=1408, layers=4, heads=4, rounds=4
)
TURNS = 5


def fused_loss(model, ids):
    return model(ids, labels=ids).loss


def layers_alone(model, ids):
    return sum(state.sum() for state in baselines.states_of(model, ids))


def step(loss_of, model, ids):
    """The gradients are made afresh, so they count towards the peak."""
    loss = loss_of(model, ids)
    return loss, *torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def test_step(benchmark, device):
    shape, dtype = ((4, 256), torch.float32) if device == "cpu" else ((16, 1024), torch.bfloat16)
    with torch.device(device):
        model, ids = LoopedDecoder(CONFIG).to(dtype), torch.randint(CONFIG.vocab_size, shape)
    model.objective["exit_entropy_weight"] = baselines.ENTROPY_WEIGHT
    losses = {"fastexit, eager": fused_loss, "plain, eager": baselines.plain_loss}
    for name, loss_of in list(losses.items()):
        compiled = torch.compile(loss_of, fullgraph=True, dynamic=False)
        losses[name.replace("eager", "compiled")] = compiled
    calls = {name: partial(step, loss_of, model, ids) for name, loss_of in losses.items()}

    for name in ("fastexit, compiled", "plain, compiled"):
        calls[name]()  # So that its peak is not the compiler's.
    peaks = checked_peaks(calls, device, 1e-3 if dtype is torch.float32 else 0.1)
    if not benchmark.enabled:
        return

    states = torch.randn(ids.numel(), CONFIG.rounds, CONFIG.hidden_size).to(device, dtype)
    rooflines = {
        "layers": partial(step, layers_alone, model, ids),
        "head": bare_matmuls(states, model.lm_head.weight, len(states) * CONFIG.rounds, True),
    }
    figures = time_in_turns(benchmark, device, calls | rooflines, TURNS)
    parts = {name: figures[name]["seconds"] for name in rooflines}
    benchmark.extra_info["jobs"] = {
        f"step | {mode}": {
            **{
                name.partition(",")[0]: figures[name] | {"peak_bytes": peaks[name]}
                for name in calls
                if name.endswith(mode)
            },
            "matmuls": {"seconds": round(sum(parts.values()), 4), **parts},
        }
        for mode in ("eager", "compiled")
    }
