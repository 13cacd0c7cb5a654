"""The decoder's training loss, through the fused output head."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastexit._core.checks import as_float, check_choice
from fastexit.losses.linear import linear_expected_loss
from fastexit.models.documents import IGNORED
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


def token_loss(
    head: nn.Module,
    packed: Trajectory,
    last: Tensor | None,
    targets: Tensor,
    objective: Mapping[str, Any],
    divisor: Tensor | int | None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the cross-entropies [tokens, rounds].

    `last` is the index of the last round that each token ran, or None if they all ran every one.
    The loss is the sum over `divisor`, or else the mean.
    """
    is_plain = type(head).forward.__module__.startswith(("torch.nn.", "fastexit."))
    if not isinstance(head, nn.Linear) or not is_plain or "forward" in head.__dict__:
        raise TypeError(
            f"labels= multiplies by the weight of lm_head, which must be a plain nn.Linear, got "
            f"{type(head).__name__}. For another head, make the loss from .logits"
        )
    states, gate_logits = packed.states, packed.gate_logits
    rounds, options = states.shape[1], dict(objective)
    if gate_logits is not None:
        options |= {"logits": gate_logits, "max_rounds": None if last is None else last + 1}
    else:
        last = torch.full_like(targets, rounds - 1) if last is None else last
        states = select_states(states, last)[:, None]
    found = linear_expected_loss(
        states,
        head.weight,
        targets,
        bias=head.bias,
        ignore_index=IGNORED,
        reduction="mean" if divisor is None else "sum",
        return_losses=True,
        **options,
    )
    loss, losses = cast(tuple[Tensor, Tensor], found)
    if gate_logits is None:
        unread = torch.arange(rounds, device=targets.device) != cast(Tensor, last)[:, None]
        losses = torch.where(unread & (targets != IGNORED)[:, None], torch.nan, losses)
    if divisor is not None:
        loss = loss / (divisor.clamp(min=1) if isinstance(divisor, Tensor) else max(divisor, 1))
    return loss, losses
