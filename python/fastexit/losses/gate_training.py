"""Objectives that train the gate alone: no gradient reaches the task losses."""

from math import inf
from typing import Any, Literal

import torch
from torch import Tensor

from fastexit._core.checks import (
    INTEGER_DTYPES,
    as_float,
    as_tensor,
    check_choice,
    check_per_row,
    check_values,
)
from fastexit._core.gates import Gates, check_gates, parse_gates
from fastexit._core.objective import (
    LossTail,
    Objective,
    Reduction,
    check_finite,
    check_loss_tail,
    is_summed,
    masked_rows,
    parse_losses,
    parse_mask,
    reduced,
)
from fastexit.ops.halt import exit_mass_op
from fastexit.ops.loss import expected_loss_op
from fastexit.ops.sharding import accepting_dtensors
from fastexit.reference.halt import checked_distribution
from fastexit.reference.loss import weighted, without_masked_rows

Label = Literal["ouro", "next_round", "any_later_round"]


def _gains(losses: Tensor, label: str) -> Tensor:
    """The fall in loss that labels each round's gate. A round with nothing to compare gets 0."""
    if label == "ouro":
        before = torch.cat([losses[..., :1], losses[..., :-1]], -1)
        return (before - losses).clamp(min=0)
    later = torch.cat([losses[..., 1:], losses[..., -1:]], -1)
    if label == "any_later_round":
        later = later.flip(-1).cummin(-1).values.flip(-1)
    return (losses - later).clamp(min=0)


@accepting_dtensors
def _cross_entropies(*args: Any) -> list[Tensor]:
    *fields, losses, mask, label, sharpness, margin, summed = args
    exits = checked_distribution(Gates(*fields))
    labelled = exits.window & (exits.round > 0 if label == "ouro" else exits.round < exits.last)
    if mask is not None:
        labelled = labelled & mask[..., None]
    losses = losses.detach().to(torch.promote_types(losses.dtype, exits.unforced.dtype))
    gains = _gains(torch.where(exits.round <= exits.last, losses, inf), label)
    target = sharpness * (torch.where(labelled, gains, 0) - margin)
    log_stop, log_stay = exits.log_chances(torch.where(labelled, exits.unforced, 0.5))
    terms = -weighted(target.sigmoid(), log_stay) - weighted((-target).sigmoid(), log_stop)
    rows = torch.where(labelled, terms, 0).sum(-1) / (exits.last.squeeze(-1) + 1)
    return masked_rows(rows, mask, summed)


def gate_loss(
    losses: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    label: Label = "ouro",
    sharpness: float = 50.0,
    margin: float = 0.005,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """Teaches a gate to go on where the loss falls: Ouro's second stage.

    Each labelled round adds the binary cross-entropy between its chance of going on and the target
    sigmoid(sharpness * (gain - margin)). A row's sum is divided by its number of rounds. With L the
    task losses, the gain of round t is the positive part of:

    - "ouro", as published: L[t - 1] - L[t], what this round gave. The first round has no label.
    - "next_round": L[t] - L[t + 1]. The last round has no label.
    - "any_later_round": L[t] - min(L[t + 1:]). The last round has no label.

    So one round alone gives the gate no gradient. To train one round for each optimizer step, use
    `halt_loss`.

    With the defaults, the target is never below 0.438. Compiled code takes a probability out of
    range as NaN. The other arguments are those of `expected_loss`.

    >>> gate_loss(torch.tensor([2.0, 1.0]), logits=torch.zeros(2))  # log(2) / 2
    tensor(0.3466)
    """
    check_choice("label", label, ("ouro", "next_round", "any_later_round"))
    check_finite("sharpness", as_float("sharpness", sharpness))
    check_finite("margin", as_float("margin", margin))
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    check_gates(gates)
    inputs = parse_losses(losses, gates, dim), parse_mask(mask, gates)
    options = label, sharpness, margin, is_summed(reduction)
    return reduced(_cross_entropies(*gates, *inputs, *options), reduction)


@accepting_dtensors
def _surrogates(*args: Any) -> list[Tensor]:
    *fields, losses, index, baseline, mask, tail, entropy_weight, summed = args
    gates = Gates(*fields)
    values, rounds = gates.values, gates.values.shape[-1]
    index = without_masked_rows(index.long().expand(values.shape[:-1])[..., None], mask)
    if gates.validate or values.is_cpu:
        requirement = f"index must be from 0 to {rounds - 1}"
        check_values(requirement, index[..., 0], lambda k: (k < 0) | (k >= rounds))
    index = index.clamp(0, rounds - 1)
    if losses.dim() == values.dim():
        losses = losses.gather(-1, index).squeeze(-1)

    gates = gates._replace(values=without_masked_rows(values, mask))
    log_chance = exit_mass_op(*gates, tail, True).gather(-1, index).squeeze(-1)
    if gates.validate or values.is_cpu:
        massless = index[..., 0].where(log_chance.isneginf(), -1)
        massless = massless if mask is None else massless.where(mask, -1)
        check_values("index must be a round that has exit mass", massless, lambda k: k >= 0)
    regret = losses.to(torch.promote_types(losses.dtype, log_chance.dtype)) + baseline
    rows = weighted((regret if mask is None else regret.where(mask, 0)).detach(), log_chance)
    if entropy_weight != 0:
        entropy = Objective(torch.zeros_like(values), tail, entropy_weight, None, 0.0, 0.0, None)
        rows = rows + expected_loss_op(*gates, *entropy, False)[0]
    return masked_rows(rows, mask, summed)


def reinforce_loss(
    losses: Tensor,
    index: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    baseline: float | Tensor = 0.0,
    exit_entropy_weight: float = 0.0,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    tail: LossTail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """Stochastic stopping: -(reward - baseline) * log q[index] - exit_entropy_weight * H(q).

    The reward is minus the task loss at `index`. Add that loss itself to train the model.

    Args:
        losses: The task loss at the sampled round, one a row; or that of every round.
        index: The round sampled for each row from the exit mass q, as by `sample_exit`.
            Compiled code clamps one that is out of range.
        baseline: The reward to expect, so a negative number for a positive loss. A float, or a
            tensor with one a row. The other arguments are those of `expected_loss`.

    >>> reinforce_loss(torch.tensor(2.0), torch.tensor(1), logits=torch.zeros(3), baseline=-1.0)
    tensor(-1.3863)
    """
    check_loss_tail(tail)
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    check_gates(gates)
    rows, device = gates.values.shape[:-1], gates.values.device
    check_per_row("index", as_tensor("index", index), rows, device, INTEGER_DTYPES)
    if as_tensor("losses", losses).dim() > len(rows):
        losses = parse_losses(losses, gates, dim)
    else:
        check_per_row("losses", losses, rows, device)
    if isinstance(baseline, Tensor):
        check_per_row("baseline", baseline, rows, device)
    else:
        check_finite("baseline", as_float("baseline", baseline))
    inputs = losses, index, baseline, parse_mask(mask, gates)
    options = tail, as_float("exit_entropy_weight", exit_entropy_weight), is_summed(reduction)
    return reduced(_surrogates(*gates, *inputs, *options), reduction)
