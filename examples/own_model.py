"""Writes a looped model with a prelude and a coda, trains it, and decodes it with speculation.

python -m examples.own_model        # about two minutes on one core
"""

import argparse
from time import perf_counter

import fastexit as fx
import torch
from torch import Tensor, nn
from tqdm import trange

from examples.byte_model import PROMPT, as_ids, as_text, split_text

ROUNDS, WINDOW, BATCH, STEPS = 16, 128, 8, 400


class Block(nn.Module):
    """A transformer layer on packed tokens, [tokens, width]. Only its attention is fastexit's."""

    def __init__(self, width: int, heads: int, mlp: int) -> None:
        super().__init__()
        self.heads, self.norm, self.mlp_norm = (
            heads,
            nn.RMSNorm(width, 1e-6),
            nn.RMSNorm(width, 1e-6),
        )
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = nn.Linear(width, mlp), nn.Linear(width, mlp)
        self.down = nn.Linear(mlp, width)

    def forward(self, x: Tensor, layer: int, ctx: fx.Context) -> Tensor:
        normed, linears = self.norm(x), (self.query, self.key, self.value)
        query, key, value = (linear(normed).unflatten(1, (self.heads, -1)) for linear in linears)
        # A short window in the prelude finds a byte's neighbours sooner than positions alone would.
        window = 4 if ctx.stage == "prelude" else None
        x = x + self.out(ctx.attend(layer, query, key, value, window=window).flatten(1))
        normed = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Sandwich(fx.LoopedModel):
    """As in Huginn, each round is fed the prelude's result again."""

    def __init__(
        self,
        width: int = 64,
        heads: int = 2,
        mlp: int = 160,
        layers: int = 1,
        vocabulary: int = 256,
    ) -> None:
        super().__init__(ROUNDS, max_positions=WINDOW)
        self.embed, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(WINDOW, width)
        self.prelude, self.coda = Block(width, heads, mlp), Block(width, heads, mlp)
        self.core = nn.ModuleList(Block(width, heads, mlp) for _ in range(layers))
        self.adapter = nn.Linear(2 * width, width)
        self.norm, self.final_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.lm_head = nn.Linear(width, vocabulary)

    def run_prelude(self, ids: Tensor, ctx: fx.Context) -> tuple[Tensor, Tensor]:
        inputs = self.prelude(self.embed(ids) + 0.2 * self.positions(ctx.positions), 0, ctx)
        return torch.zeros_like(inputs), inputs

    def run_round(self, state: tuple[Tensor, Tensor], ctx: fx.Context) -> tuple[Tensor, Tensor]:
        x = self.adapter(torch.cat(state, 1))
        for layer, block in enumerate(self.core):
            x = block(x, layer, ctx)
        return self.norm(x), state[1]

    def run_coda(self, state: tuple[Tensor, Tensor], ctx: fx.Context) -> Tensor:
        return self.final_norm(self.coda(state[0], 0, ctx))


def train(steps: int = STEPS) -> Sandwich:
    torch.manual_seed(0)
    model, windows = Sandwich(), split_text()[0].unfold(0, WINDOW, 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, cycle_momentum=False)
    for _ in (bar := trange(steps, desc="training", unit="step")):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        # Trained at random depths, as Huginn is, the loop settles, and early rounds draft well.
        loss = model(ids, labels=ids, max_rounds=int(torch.randint(4, ROUNDS + 1, ()))).loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return model.eval()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS, help=f"default: {STEPS}")
    model, prompt, made = train(parser.parse_args(arguments).steps), as_ids(PROMPT)[None], []
    for name, speculate in {"every round in turn": False, "with speculation": None}.items():
        options = {"temperature": 0.6, "generator": torch.manual_seed(0), "speculate": speculate}
        start = perf_counter()
        made.append(model.generate(prompt, 100, **options))
        print(f"{name}: {perf_counter() - start:.2f} s, {made[-1].passes} passes")
    print(f"the same bytes: {made[0].tokens.equal(made[1].tokens)}")
    print(ascii(as_text(made[1].tokens[0])))


if __name__ == "__main__":
    torch.set_num_threads(1)  # The ops are so small that threads mostly wait for each other.
    main()
