"""Labelled trajectories for the tests of this folder."""

from math import inf, nan

import fastexit as fx
import torch

EXAMPLE = fx.Signals(gate_probs=torch.tensor([[0.2, 0.5, 0.75, 1.0]]))
EXAMPLE_CORRECT = torch.tensor([[False, True, True, False]])


def hard_rows(rows, rounds=5, gate="logits", dtype=torch.float32, device="cpu"):
    """Half of the values are tenths, which tie, and some are extreme or NaN."""

    def values(extremes, low=0, high=1):
        x = torch.rand(rows, rounds, dtype=torch.float64) * (high - low) + low
        x = torch.where(torch.rand_like(x) < 0.5, x.round(decimals=1), x)
        odd = torch.tensor([nan, *extremes]).double()[torch.randint(len(extremes) + 1, x.shape)]
        return torch.where(torch.rand_like(x) < 0.1, odd, x).to(device, dtype)

    gates = values([0, 1, 1e-9]) if gate == "probs" else values([-inf, inf, 120, 20, -120], -3, 2)
    signals = fx.Signals(
        **{f"gate_{gate}": gates},
        **{name: values([0, inf]) for name in ("entropy", "kl", "distance", "relative_change")},
        **{name: values([0, 1]) for name in ("confidence", "margin")},
        cosine=values([-1, 1], -1, 1),
        answer=torch.randint(2, (rows, rounds), device=device),
    )
    return fx.Recording(signals, torch.rand(rows, rounds, device=device) < 0.6)
