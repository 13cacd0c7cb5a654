"""The three rules that choose a round from an exit distribution."""

import torch
from torch import Tensor

from fastexit._core.gates import is_bad_threshold, is_bad_uniform
from fastexit.reference.distribution import Distribution, sum_before


def choose(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`where` for bool tensors, which onnxruntime lacks."""
    return (condition & first) | (~condition & second)


def first_round(exits: Distribution, fires: Tensor) -> Tensor:
    """The first round that fires, or else the last."""
    return torch.where(fires, exits.round, exits.last).minimum(exits.last).amin(-1)


def tie_slack(exits: Distribution) -> Tensor | float:
    """How far rounding may have moved a sum or product of probabilities written in decimal."""
    dtype = exits.forced.dtype
    return 0.0 if exits.logits else (exits.round + 1).to(dtype) * torch.finfo(dtype).eps


def threshold_index(exits: Distribution, threshold: float | Tensor) -> Tensor:
    gates = exits.forced
    if isinstance(threshold, Tensor):
        threshold = threshold.to(torch.promote_types(threshold.dtype, gates.dtype))[..., None]
        limit = torch.where(is_bad_threshold(threshold), torch.nan, 1 - threshold).to(gates.dtype)
    else:
        limit = gates.new_full((1,), 1 - threshold)
    survival = exits.reach() * exits.chances(gates)[1]
    may_end = choose(limit == 0, gates == exits.always, gates > exits.never)
    return first_round(exits, may_end & (survival <= limit + tie_slack(exits)))


def sample_index(exits: Distribution, uniform: Tensor) -> Tensor:
    dtype = exits.forced.dtype
    sample = uniform.to(torch.promote_types(uniform.dtype, dtype))[..., None]
    sample = torch.where(is_bad_uniform(sample), torch.nan, sample)
    survival = exits.reach() * exits.chances(exits.forced)[1]
    # The same test twice: each form is precise at its own end of [0, 1).
    low, high = exits.cdf("force") > sample.to(dtype), survival < (1 - sample).to(dtype)
    return first_round(exits, choose(sample < 0.5, low, high))


def act_outputs(exits: Distribution, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the index and the remainder."""
    gates = exits.forced
    stop, _ = exits.chances(gates.detach())
    crossed = 1 - sum_before(stop) - stop <= eps + tie_slack(exits)
    index = first_round(exits, crossed & (gates > exits.never))
    before, _ = exits.chances(torch.where(exits.round < index[..., None], gates, exits.never))
    remainder = 1 - before.sum(-1)
    return (
        torch.where(exits.round == index[..., None], remainder[..., None], before),
        index,
        remainder,
    )
