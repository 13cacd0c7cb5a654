"""Trains a small Mixture-of-Recursions model with each router, and decodes with its cache rule.

    python -m examples.routers

The task is to repeat a string of random symbols.
"""

import argparse

import fastexit as fx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SYMBOLS, LENGTH, WIDTH, HEADS, ROUNDS = 12, 8, 32, 2, 3
ROUTERS = {
    "expert choice": (fx.ExpertChoiceRouter, "skip"),
    "token choice": (fx.TokenChoiceRouter, "share_first"),
}


class Block(nn.Module):
    """One transformer layer on packed tokens, [tokens, WIDTH]."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend) -> Tensor:
        query, key, value = self.project(x).unflatten(1, (3, HEADS, -1)).unbind(1)
        x = x + attend(0, query, key, value).flatten(1)
        return x + self.mlp(x)


class RoutedModel(nn.Module):
    def __init__(self, router: type[nn.Module], cache_rule: str) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(2 * LENGTH, WIDTH)
        self.router, self.block, self.cache_rule = router(WIDTH, ROUNDS), Block(), cache_rule
        self.readout = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def new_cache(self, batch: int) -> fx.KVCache:
        return fx.KVCache(
            self.cache_rule,
            rounds=ROUNDS,
            layers=1,
            batch=batch,
            max_tokens=2 * LENGTH,
            heads=HEADS,
            head_dim=WIDTH // HEADS,
            dtype=self.places.weight.dtype,
        )

    def forward(
        self, tokens: Tensor, cache: fx.KVCache | None = None, start: int = 0
    ) -> tuple[Tensor, fx.RouterResult]:
        """`tokens` continue the sequences in `cache` from position `start`."""
        cache = cache or self.new_cache(len(tokens))

        def block(x: Tensor, round_index: int, rows: Tensor, positions: Tensor) -> Tensor:
            return self.block(x, cache.attention(round_index, rows, start + positions))

        places = self.places(start + torch.arange(tokens.shape[1]))
        routed = self.router((self.symbols(tokens) + places) / 10, block)
        return self.readout(routed.state), routed


def train(model: RoutedModel, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        string = torch.randint(SYMBOLS, (32, LENGTH))
        logits, routed = model(string.repeat(1, 2)[:, :-1])
        loss = F.cross_entropy(logits[:, -LENGTH:].flatten(0, 1), string.flatten()) + routed.loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def decode(model: RoutedModel, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """The next LENGTH tokens, one at a time, and the rounds that each took."""
    model.eval()  # Expert choice becomes causal.
    cache, start, tokens, made, rounds = model.new_cache(len(prompts)), 0, prompts, [], []
    for _ in range(LENGTH):
        logits, routed = model(tokens, cache, start)
        start, tokens = start + tokens.shape[1], logits[:, -1:].argmax(-1)
        made.append(tokens)
        rounds.append(routed.index[:, -1:] + 1)
    return torch.cat(made, 1), torch.cat(rounds, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    for name, (router, cache_rule) in ROUTERS.items():
        torch.manual_seed(0)
        model = RoutedModel(router, cache_rule)
        train(model, steps)
        strings = torch.randint(SYMBOLS, (256, LENGTH))
        made, rounds = decode(model, strings)
        print(
            f"{name}, {cache_rule}: {(made == strings).all(1).float().mean():.1%} of strings "
            f"repeated exactly, at {rounds.float().mean():.2f} of {ROUNDS} rounds a token"
        )


if __name__ == "__main__":
    main()
