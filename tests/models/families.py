"""The models that tests/engine/test_every_model.py runs. Each is small, in float64 and in eval."""

from functools import partial

import fastexit as fx
import torch
from torch import nn

from tests.models.by_hand import TINY, tiny_model, trained_model
from tests.models.hf_models import hf_model


class Block(nn.Module):
    """Written as users do: biases, three axes, grouped keys, and values of another size."""

    def __init__(self, width, window=None, scale=None):
        super().__init__()
        self.norm, self.options = nn.LayerNorm(width), {"window": window, "scale": scale}
        self.query, self.key, self.value = (nn.Linear(width, size) for size in (16, 8, 12))
        self.out = nn.Linear(24, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x, layer, ctx):
        normed, tokens = self.norm(x[None]), x.shape[0]
        query = 3 * self.query(normed).view(tokens, 4, 4)
        key, value = self.key(normed).view(tokens, 2, 4), self.value(normed).view(tokens, 2, 6)
        x = x + 3 * self.out(ctx.attend(layer, query, key, value, **self.options).flatten(1))
        return x + self.mlp(x)


class Sandwich(fx.LoopedModel):
    """A prelude, a loop that is fed its input again, and a coda. Each one attends."""

    def __init__(self, rounds=4, width=16, noise=0.0, gate=True, **options):
        super().__init__(rounds, **options)
        self.embed, self.depth = nn.Embedding(64, width), nn.Embedding(64, width)
        self.prelude, self.coda = Block(width, window=3), Block(width, scale=0.3)
        self.core = nn.ModuleList([Block(width), Block(width, window=5)])
        self.adapter, self.norm = nn.Linear(2 * width, width), nn.LayerNorm(width)
        self.gate = nn.Linear(width, 1) if gate else None
        self.lm_head, self.noise = nn.Linear(width, 64), noise

    def run_prelude(self, ids, ctx):
        embedded = self.embed(ids)
        inputs = self.prelude(embedded + ctx.positions[:, None].to(embedded.dtype).sin(), 0, ctx)
        start = self.noise * ctx.rand(inputs.shape[1]) if self.noise else torch.zeros_like(inputs)
        return start.to(inputs.dtype), inputs

    def run_round(self, state, ctx):
        x = self.adapter(torch.cat(state, 1)) + 0.3 * self.depth(ctx.round_index)
        for layer, block in enumerate(self.core):
            x = block(x, layer, ctx)
        return self.norm(x), state[1]

    def run_coda(self, state, ctx):
        return self.coda(state[0], 0, ctx)

    def exit_signals(self, state):
        return None if self.gate is None else fx.Signals(gate_logits=self.gate(state[0])[:, 0])


def sandwich(device="cpu", **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Sandwich(**options).to(device, torch.float64).eval()


def checkpoint(name, device="cpu"):
    folder = TINY.with_name(f"{name}-tiny")
    return fx.models.from_pretrained(folder, dtype=torch.float64, device=device)


def looped_qwen(device="cpu"):
    return fx.models.loop_layers(hf_model("qwen2").to(device), range(1, 3), rounds=3, gate=True)


# Each has a vocabulary of at least 64, and draws nothing from ctx.rand.
FAMILIES = {
    "ouro": tiny_model,
    "trained": trained_model,
    "nanbeige": partial(checkpoint, "nanbeige"),
    "huginn": partial(checkpoint, "huginn"),
    "loop_layers": looped_qwen,
    "sandwich": sandwich,
}
