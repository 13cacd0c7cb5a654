"""The expected loss. `fastexit.losses.expected_loss` documents it."""

import torch
from torch import Tensor

from fastexit._core.checks import result_dtype
from fastexit._core.gates import Gates, check_gate_values, parse_gates
from fastexit._core.objective import (
    LossTail,
    Objective,
    Reduction,
    check_objective,
    check_prior_cut,
    check_prior_values,
    masked_rows,
    run_objective,
)
from fastexit.reference.distribution import Distribution, log_or_minus_infinity


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """weights * values, where a value that is not finite counts as 0 under a weight of 0."""
    return weights * torch.where((weights == 0) & ~values.isfinite(), 0, values)


def without_masked_rows(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zeroes the masked rows, so that a NaN in one reaches neither the loss nor the gradients."""
    return values if mask is None else torch.where(mask[..., None], values, 0)


def log_of_cut_prior(prior: Tensor, exits: Distribution) -> Tensor:
    prior = prior.to(result_dtype(prior.dtype))
    kept = torch.where(exits.round <= exits.last, prior, 0).sum(-1, keepdim=True)
    total = torch.where(exits.last < prior.shape[0] - 1, kept, 1)
    return (log_or_minus_infinity(prior) - total.log()).to(exits.forced.dtype)


def row_losses(gates: Gates, objective: Objective, summed: bool) -> list[Tensor]:
    check_objective(gates, objective)
    losses, tail, exit_entropy_weight, prior, prior_weight, round_cost, mask = objective
    if gates.validate or gates.values.is_cpu:
        check_gate_values(gates)
        if prior_weight != 0:
            check_prior_values(prior)
            check_prior_cut(gates, prior, mask)
    exits = Distribution(gates._replace(values=without_masked_rows(gates.values, mask)))
    mass = exits.mass(tail)
    terms = weighted(mass, without_masked_rows(losses, mask).to(mass.dtype))
    terms = terms + round_cost * (mass * (exits.round + 1))
    if exit_entropy_weight + prior_weight != 0:
        terms = terms + (exit_entropy_weight + prior_weight) * weighted(mass, exits.log_mass(tail))
    if prior is not None and prior_weight != 0:
        terms = terms - prior_weight * weighted(mass, log_of_cut_prior(prior, exits))
    return masked_rows(terms.sum(-1), mask, summed)


def expected_loss(
    losses: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    exit_entropy_weight: float | Tensor = 0.0,
    prior: Tensor | None = None,
    prior_weight: float | Tensor = 0.0,
    round_cost: float | Tensor = 0.0,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    tail: LossTail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    return run_objective(
        row_losses, gates, dim, losses, tail, prior, mask, reduction,
        exit_entropy_weight=exit_entropy_weight, prior_weight=prior_weight, round_cost=round_cost,
    )  # fmt: skip
