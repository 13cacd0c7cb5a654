"""One round of each exit rule. Each maps (gates, memory) to (next memory, stop)."""

from math import inf

import torch
from torch import Tensor

from fastexit._core.checks import result_dtype
from fastexit._core.gates import is_bad_probability
from fastexit.reference.distribution import stop_and_stay
from fastexit.reference.exit_rules import choose


class Round:
    """One round's gates, with those before `min_rounds` ignored."""

    def __init__(self, gates: Tensor, logits: bool, index: int | Tensor, min_rounds: int) -> None:
        gates = gates.to(result_dtype(gates.dtype))
        index = torch.zeros_like(gates) + index
        never, always = (-inf, inf) if logits else (0.0, 1.0)
        if not logits:
            gates = torch.where(is_bad_probability(gates), torch.nan, gates)
        self.is_ignored = index < min_rounds - 1
        gates = torch.where(self.is_ignored, never, gates)
        self.has_mass, self.is_certain = gates > never, gates == always
        self.stop, self.stay = stop_and_stay(gates, logits)
        self.tie_slack = (index + 1) * (0 if logits else torch.finfo(gates.dtype).eps)

    def unpack(self, memory: Tensor) -> tuple[Tensor, ...]:
        return memory.to(self.stop.dtype).unbind(-1)


def threshold_round(now: Round, memory: Tensor, threshold: float) -> tuple[list[Tensor], Tensor]:
    (reach,) = now.unpack(memory.detach())
    survival = reach * now.stay.detach()
    may_end = now.is_certain if threshold == 1 else now.has_mass
    return [survival], may_end & (survival <= (1 - threshold) + now.tie_slack)


def sample_round(now: Round, memory: Tensor, _: float) -> tuple[list[Tensor], Tensor]:
    reach, cdf, sample = now.unpack(memory.detach())
    survival = reach * now.stay.detach()
    cdf = (cdf + reach * now.stop.detach() + now.is_certain).clamp(max=1)
    return [survival, cdf, sample], choose(sample < 0.5, cdf > sample, survival < 1 - sample)


def act_round(now: Round, memory: Tensor, eps: float) -> tuple[list[Tensor], Tensor]:
    earlier_remainder, earlier_stop = now.unpack(memory)
    remainder = earlier_remainder - earlier_stop
    return [remainder, now.stop], now.has_mass & (remainder - now.stop <= eps + now.tie_slack)
