"""The exit distribution that gates define. The rounds axis is last throughout.

Products are loops because `cumprod`'s backward pass divides by its input. Values that must not
count are replaced before they meet any arithmetic, since `where` alone would still multiply their
NaN derivatives by zero.
"""

from math import inf

import torch
from torch import Tensor

from fastexit._core.checks import result_dtype
from fastexit._core.gates import Gates, is_bad_probability


def running_product(factors: Tensor) -> Tensor:
    """Each round's product of the factors before it."""
    products = [torch.ones_like(factors[..., 0])]
    for factor in factors.unbind(-1)[:-1]:
        products.append(products[-1] * factor)
    return torch.stack(products, -1)


def sum_before(terms: Tensor) -> Tensor:
    """Each round's sum of the terms before it."""
    return torch.cat([torch.zeros_like(terms[..., :1]), terms[..., :-1]], -1).cumsum(-1)


def minus_magnitude(x: Tensor) -> Tensor:
    """-|x|, without the zero derivative that `abs` has at 0."""
    return torch.where(x < 0, x, -x)


def log_or_minus_infinity(x: Tensor) -> Tensor:
    """log x, with derivative 0 at 0."""
    return torch.where(x == 0, -inf, torch.where(x == 0, 1, x).log())


def stop_and_stay(gates: Tensor, logits: bool) -> tuple[Tensor, Tensor]:
    """The chances of stopping and of staying."""
    if not logits:
        return gates, 1 - gates
    # The derivative of sigmoid rounds to 0 for large arguments, so it only sees negative ones.
    unlikely = minus_magnitude(gates).sigmoid()
    stop = torch.where(gates < 0, unlikely, 1 - unlikely)
    return stop, torch.where(gates < 0, 1 - unlikely, unlikely)


class Distribution:
    def __init__(self, gates: Gates) -> None:
        values = gates.values.to(result_dtype(gates.values.dtype))
        self.logits = gates.logits
        self.never, self.always = (-inf, inf) if gates.logits else (0.0, 1.0)
        if not gates.logits:
            values = torch.where(is_bad_probability(values), torch.nan, values)

        rounds = values.shape[-1]
        self.round = torch.arange(rounds, device=values.device)
        limit = rounds if gates.max_rounds is None else min(gates.max_rounds, rounds)
        self.last = torch.full((*values.shape[:-1], 1), limit - 1, device=values.device)
        if gates.budgets is not None:
            self.last = (gates.budgets.long()[..., None].clamp(min=1) - 1).minimum(self.last)
        self.first = self.last.clamp(max=gates.min_rounds - 1)
        self.window = (self.round >= self.first) & (self.round <= self.last)

        self.unforced = torch.where(self.window, values, self.never)
        self.forced = torch.where(self.round == self.last, self.always, self.unforced)

    def chances(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        return stop_and_stay(gates, self.logits)

    def log_chances(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        if not self.logits:
            log_stay = torch.where(gates == 1, -inf, torch.where(gates == 1, 0, -gates).log1p())
            return log_or_minus_infinity(gates), log_stay
        log_sum = minus_magnitude(gates).exp().log1p()
        log_stop = torch.where(gates < 0, gates, 0) - log_sum
        return log_stop, torch.where(gates < 0, 0, -gates) - log_sum

    def reach(self) -> Tensor:
        _, stay = self.chances(self.forced)
        return torch.where(self.round <= self.last, running_product(stay), 0)

    def gates_for(self, tail: str) -> Tensor:
        if tail == "renormalize":
            no_mass = (self.unforced == self.never).all(-1, keepdim=True)
            return torch.where(no_mass, self.forced, self.unforced)
        return self.forced if tail == "force" else self.unforced

    def shift(self, gates: Tensor) -> Tensor:
        """Dividing the stop chances by exp(shift) avoids underflow. Renormalizing cancels it."""
        return gates.detach().amax(-1, keepdim=True).clamp(max=0)

    def shifted_mass(self, gates: Tensor) -> Tensor:
        stop, stay = self.chances(gates)
        if self.logits:
            shifted = (torch.where(gates < 0, gates, 0) - self.shift(gates)).exp() * stay
            stop = torch.where(gates < 0, shifted, stop)
        return stop * running_product(stay)

    def mass(self, tail: str) -> Tensor:
        gates = self.gates_for(tail)
        if tail == "renormalize":
            mass = self.shifted_mass(gates)
            mass = mass / mass.sum(-1, keepdim=True)
        else:
            stop, stay = self.chances(gates)
            mass = stop * running_product(stay)
        return torch.where(self.window, mass, 0)

    def log_mass(self, tail: str) -> Tensor:
        gates = self.gates_for(tail)
        log_stop, log_stay = self.log_chances(gates)
        if tail == "renormalize":
            shifted = log_stop - self.shift(gates)
            log_stop = shifted - self.shifted_mass(gates).sum(-1, keepdim=True).log()
        return torch.where(self.window, sum_before(log_stay) + log_stop, -inf)

    def cdf(self, tail: str) -> Tensor:
        total = self.mass(tail).cumsum(-1)
        # Rounding may leave the sum a little off 1. This corrects the value, not the gradient.
        complete = (self.chances(self.gates_for(tail))[1] == 0).cumsum(-1) > 0
        if tail == "renormalize":
            complete = complete | (self.round >= self.last)
        plain = total.detach()
        return total + torch.where(complete | (plain > 1), 1 - plain, 0)
