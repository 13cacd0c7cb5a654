"""The fused head, with all its logits held. The functions of the same names document it."""

from collections.abc import Sequence
from math import nan

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import result_dtype
from fastexit._core.head import (
    Head,
    LinearReadout,
    Route,
    Targets,
    as_readout,
    check_target_values,
    parse_head,
    parse_targets,
    run_head_objective,
)
from fastexit._core.objective import LossTail, Reduction
from fastexit.reference.halt import exit_mass
from fastexit.reference.loss import expected_loss, weighted
from fastexit.reference.signals import readout_signals


def _stacked(head: Head) -> Tensor:
    with without_autocast(head.weight):
        return head.states[0] if head.stacked else torch.stack(head.states, -2)


def _logits(head: Head, states: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias.to(head.dtype)
    with without_autocast(states):
        return linear(states.to(head.dtype), head.weight.to(head.dtype), bias)


def _cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """NaN for a class outside the vocabulary. `classes` broadcasts over the rows."""
    inside = classes.clamp(0, logits.shape[-1] - 1)
    log_q = logits.to(result_dtype(logits.dtype)).log_softmax(-1)
    picked = log_q.gather(-1, inside.expand(logits.shape[:-1])[..., None])[..., 0]
    return picked * torch.full_like(picked, -1).masked_fill(inside != classes, nan)


def cross_entropy_in_place(
    logits: Tensor, classes: Tensor, weights: Tensor | None, losses: Tensor
) -> None:
    """The kernel: fills `losses`, and with `weights`, turns the logits into their gradient."""
    losses.copy_(_cross_entropy(logits, classes))
    if weights is not None:
        gradient = logits.to(losses.dtype).softmax(-1)
        inside = classes.clamp(0, logits.shape[-1] - 1)[:, None]
        gradient.scatter_(-1, inside, gradient.gather(-1, inside) - 1)
        gradient *= torch.where(inside == classes[:, None], weights[:, None], nan)
        logits.copy_(gradient.masked_fill_(weights[:, None] == 0, 0))


def head_loss(
    head: Head, targets: Targets, mass: Tensor, summed: bool, validate: bool
) -> list[Tensor]:
    """sum(mass * losses), of each row or of all; and the losses."""
    check_target_values(head, targets, validate)
    states, counted = _stacked(head), targets.counted[..., None]
    classes = torch.where(counted, targets.classes[..., None], 0)
    losses = _cross_entropy(_logits(head, states).detach(), classes)
    # Unused states are zeroed first, so that a NaN in one reaches neither loss nor gradients.
    used = counted & ((mass != 0) | losses.isfinite())
    live = _cross_entropy(_logits(head, torch.where(used[..., None], states, 0)), classes)
    total = weighted(torch.where(counted, mass, 0), torch.where(used, live, 0)).sum(-1)
    return [total.sum() if summed else total, torch.where(counted, losses, 0)]


def head_readout(head: Head, targets: Targets | None) -> list[Tensor]:
    logits = _logits(head, _stacked(head)).detach()
    found = readout_signals(logits, logits.roll(1, -2))
    assert found.kl is not None
    kl = torch.where(torch.arange(logits.shape[-2], device=logits.device) == 0, nan, found.kl)
    outputs = [found.answer, found.confidence, found.margin, found.entropy, kl]
    if targets is None:
        return outputs
    check_target_values(head, targets)
    losses = _cross_entropy(logits, targets.classes[..., None])
    return [*outputs, torch.where(targets.counted[..., None], losses, 0)]


def linear_expected_loss(
    states: Tensor | Sequence[Tensor],
    weight: Tensor,
    targets: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    bias: Tensor | None = None,
    ignore_index: int = -100,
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
    return_losses: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    head = parse_head(states, weight, bias, dim)
    return run_head_objective(
        Route(exit_mass, expected_loss, head_loss),
        head, parse_targets(head, targets, ignore_index),
        probs, logits, mask, reduction, dim, return_losses,
        {"tail": tail, "min_rounds": min_rounds, "max_rounds": max_rounds, "validate": validate},
        exit_entropy_weight=exit_entropy_weight, prior=prior, prior_weight=prior_weight,
        round_cost=round_cost,
    )  # fmt: skip


def linear_readout(
    states: Tensor | Sequence[Tensor],
    weight: Tensor,
    targets: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
) -> LinearReadout:
    head = parse_head(states, weight, bias)
    parsed = None if targets is None else parse_targets(head, targets, ignore_index)
    return as_readout(head_readout(head, parsed))
