"""A looped model's training loss."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastexit._core.checks import as_float, check_choice, check_values
from fastexit.looped.documents import IGNORED
from fastexit.losses.expected import expected_loss
from fastexit.losses.linear import linear_expected_loss
from fastexit.models.head import plain_weights, round_losses
from fastexit.models.trajectory import Trajectory
from fastexit.ops.states import select_states

TERMS = ("exit_entropy_weight", "prior", "prior_weight", "round_cost")


def check_objective(objective: object, has_gate: bool) -> None:
    if not isinstance(objective, dict):
        raise TypeError(f"objective must be a dict, got {type(objective).__name__}")
    for name in objective:
        check_choice("a key of objective", name, TERMS)
        if not has_gate:
            raise ValueError(f"the objective's {name} needs an exit gate, and the model has none")


def to_json(objective: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(name, value) for name, value in objective.items() if value is not None}


def _plain(name: str, value: object) -> float | list[float]:
    value = value.tolist() if isinstance(value, Tensor) else value
    if name != "prior":
        return as_float(name, value)
    if not isinstance(value, list):
        raise TypeError(f"prior must have one probability a round, got {value!r:.80}")
    return [as_float("each probability of prior", one) for one in value]


def from_json(saved: object, has_gate: bool) -> dict[str, Any]:
    check_objective(saved, has_gate)
    terms: dict[str, Any] = to_json(cast(dict[str, Any], saved))
    if "prior" in terms:
        terms["prior"] = torch.tensor(terms["prior"], dtype=torch.float64, device="cpu")
    return terms


def _as_divisor(count: Tensor | float) -> Tensor | float:
    """The count, which is a fraction if averaged over ranks. 0 becomes 1, as the sum is 0 then."""
    name = "num_items_in_batch"
    if not isinstance(count, Tensor):
        if not isinstance(count, (Real, torch.SymInt, torch.SymFloat)):
            raise TypeError(f"{name} must be a number or a tensor, got {type(count).__name__}")
        if not count >= 0:
            raise ValueError(f"{name} must be at least 0, got {count}")
        return 1 if count == 0 else count
    if count.numel() != 1:
        raise ValueError(f"{name} must be one number, got shape {list(count.shape)}")
    check_values(f"{name} must be at least 0", count, lambda x: ~(x >= 0))
    return count.masked_fill(count == 0, 1).reshape(())


def _expected_loss(
    head: nn.Module, states: Tensor, targets: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    if (weights := plain_weights(head)) is not None:
        weight, bias = weights
        found = linear_expected_loss(
            states, weight, targets, bias=bias, ignore_index=IGNORED, return_losses=True, **options
        )
        return cast(tuple[Tensor, Tensor], found)
    losses = round_losses(head, states, targets)
    if "logits" not in options:
        options = options | {"probs": torch.ones_like(losses)}
    return expected_loss(losses, mask=targets != IGNORED, **options), losses.detach()


def token_loss(
    head: nn.Module,
    packed: Trajectory,
    last: Tensor | None,
    targets: Tensor,
    objective: Mapping[str, Any],
    count: Tensor | float | None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the cross-entropies [tokens, rounds].

    `last` is the index of the last round that each token ran, or None if they all ran every one.
    The loss is the sum divided by `count`, or the mean if that is None.
    """
    divisor = None if count is None else _as_divisor(count)
    states, gate_logits = packed.states, packed.gate_logits
    rounds, options = states.shape[1], dict(objective)
    if gate_logits is not None:
        options |= {"logits": gate_logits, "max_rounds": None if last is None else last + 1}
    else:
        last = torch.full_like(targets, rounds - 1) if last is None else last
        states = select_states(states, last)[:, None]
    options["reduction"] = "mean" if divisor is None else "sum"
    loss, losses = _expected_loss(head, states, targets, options)
    if gate_logits is None:
        unread = torch.arange(rounds, device=targets.device) != cast(Tensor, last)[:, None]
        losses = torch.where(unread & (targets != IGNORED)[:, None], torch.nan, losses)
    return loss if divisor is None else loss / divisor, losses
