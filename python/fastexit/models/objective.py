"""The decoder's training loss, through the fused output head."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastexit._core.checks import as_float, check_choice, check_values
from fastexit.losses.linear import linear_expected_loss
from fastexit.models.documents import IGNORED
from fastexit.models.trajectory import Trajectory
from fastexit.models.weights import has_other_forward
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


def _check_head(head: nn.Module) -> None:
    """The fused loss takes the head's weight, and never calls the head."""
    is_plain = type(head).forward.__module__.startswith(("torch.nn.", "fastexit."))
    if not isinstance(head, nn.Linear) or not is_plain or has_other_forward(head):
        raise TypeError(
            f"labels= multiplies by the weight of lm_head, which must be a plain nn.Linear, got "
            f"{type(head).__name__}. For another head, make the loss from .logits"
        )
    if head._forward_pre_hooks and "weight" in vars(head):
        raise TypeError(
            "labels= does not call lm_head, so the hook that computes its weight would not run. "
            "Use torch.nn.utils.parametrize, or make the loss from .logits"
        )
    # A hook that only watches is harmless, and a warning cannot be traced.
    if (head._forward_hooks or head._forward_pre_hooks) and not torch.compiler.is_compiling():
        warnings.warn(
            "labels= does not call lm_head, so the loss ignores its hooks. If they change the "
            "logits, make the loss from .logits",
            stacklevel=2,
        )


def _as_divisor(count: Tensor | float) -> Tensor | float:
    """A count may be a fraction, once it is averaged over ranks. With 0, the sum is 0 too."""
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


def token_loss(
    head: nn.Linear,
    packed: Trajectory,
    last: Tensor | None,
    targets: Tensor,
    objective: Mapping[str, Any],
    count: Tensor | float | None,
) -> tuple[Tensor, Tensor]:
    """The loss, and the cross-entropies [tokens, rounds].

    `last` is the index of the last round that each token ran, or None if they all ran every one.
    The loss is the sum over `count`, or else the mean.
    """
    _check_head(head)
    divisor = None if count is None else _as_divisor(count)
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
    return loss if divisor is None else loss / divisor, losses
