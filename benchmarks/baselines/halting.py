"""The halting arithmetic as a user would write it in PyTorch: with scans, and with a loop.

Both compute in float32 and give what `fastexit.halt` gives, in the layout of their input.
"""

import torch
from torch import Tensor

THRESHOLD = 0.8
ACT_EPS = 0.01


def exit_distribution(logits: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stop chance, reach and survival, with the last round forced."""
    rounds = logits.shape[dim]
    one = torch.ones_like(logits.narrow(dim, 0, 1), dtype=torch.float32)
    stop = torch.cat([logits.narrow(dim, 0, rounds - 1).float().sigmoid(), one], dim)
    survival = (1 - stop).cumprod(dim)
    return stop, torch.cat([one, survival.narrow(dim, 0, rounds - 1)], dim), survival


def halt_with_scans(logits: Tensor, dim: int) -> tuple[Tensor, ...]:
    stop, reach, survival = exit_distribution(logits, dim)
    cdf = 1 - survival
    total = stop.cumsum(dim)
    running = total < 1 - ACT_EPS
    act_index = running.sum(dim, keepdim=True)
    weights = stop * running
    remainder = 1 - weights.sum(dim, keepdim=True)
    return (
        reach,
        stop * reach,
        cdf,
        reach.sum(dim),
        (cdf < THRESHOLD).sum(dim),
        weights.scatter(dim, act_index, remainder),
        act_index.squeeze(dim),
        remainder.squeeze(dim),
    )


def halt_with_loop(logits: Tensor, dim: int) -> tuple[Tensor, ...]:
    stops = logits.float().sigmoid().unbind(dim)
    reach = remainder = torch.ones_like(stops[0])
    expected = torch.zeros_like(reach)
    index = act_index = torch.zeros_like(reach, dtype=torch.int64)
    running = torch.ones_like(reach, dtype=torch.bool)
    rounds = []
    for stop in stops[:-1]:
        survival = reach * (1 - stop)
        goes_on = running & (remainder - stop > ACT_EPS)
        weight = torch.where(goes_on, stop, remainder * running)
        rounds.append((reach, reach * stop, 1 - survival, weight))
        expected = expected + reach
        index = index + (survival > 1 - THRESHOLD)
        act_index = act_index + goes_on
        remainder = remainder - stop * goes_on
        reach, running = survival, goes_on
    rounds.append((reach, reach, torch.ones_like(reach), remainder * running))
    reaches, mass, cdf, weights = (torch.stack(column, dim) for column in zip(*rounds, strict=True))
    return reaches, mass, cdf, expected + reach, index, weights, act_index, remainder


def threshold_with_scans(logits: Tensor, dim: int) -> tuple[Tensor]:
    stay = (-logits.narrow(dim, 0, logits.shape[dim] - 1).float()).sigmoid()
    return ((stay.cumprod(dim) > 1 - THRESHOLD).sum(dim),)


def threshold_with_loop(logits: Tensor, dim: int) -> tuple[Tensor]:
    first, *middle, _ = logits.unbind(dim)
    survival = (-first.float()).sigmoid()
    index = (survival > 1 - THRESHOLD).long()
    for logit in middle:
        survival = survival * (-logit.float()).sigmoid()
        index = index + (survival > 1 - THRESHOLD)
    return (index,)
