"""Parses and checks the arguments of the fused output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_int,
    as_tensor,
    check_device,
    check_dtype,
    check_values,
    result_dtype,
)
from fastexit._core.gates import Gates, parse_gates, restore_axis
from fastexit._core.objective import is_summed, parse_mask
from fastexit._core.results import pytree
from fastexit._core.signals import Signals
from fastexit._core.states import MAX_VOCABULARY, States, check_like, check_states, parse_states


@pytree
@dataclass(frozen=True, eq=False)
class LinearReadout:
    """The result of `linear_readout`."""

    signals: Signals
    """The answer, confidence, margin, entropy and kl, each [..., rounds]."""
    loss: Tensor | None = None
    """Each round's cross-entropy, and 0 where the target is ignored. None without targets."""


class Head(NamedTuple):
    """Every head op's schema starts with these fields. The first two are those of `States`."""

    states: list[Tensor]
    stacked: bool
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    """The dtype of the matmuls."""

    def as_states(self) -> States:
        return States(self.states, self.stacked)


class Targets(NamedTuple):
    """One int64 class a row, and whether the row counts."""

    classes: Tensor
    counted: Tensor


def _matmul_dtype(state: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """What `torch.nn.functional.linear` would multiply in."""
    dtypes = [x.dtype for x in (state, weight, bias) if x is not None]
    kind = state.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(kind)
    for name, dtype in zip(("weight", "bias"), dtypes[1:], strict=False):
        if dtype != state.dtype:
            raise TypeError(
                f"{name} must have the states' dtype, {state.dtype}, got {dtype}. "
                "Cast it, or use autocast"
            )
    return state.dtype


def parse_head(
    states: Tensor | Sequence[Tensor], weight: Tensor, bias: Tensor | None, dim: int = -1
) -> Head:
    tensors, stacked = parse_states(states, dim)
    for name, tensor in (("states", tensors[0]), ("weight", weight), ("bias", bias)):
        if name != "bias" or tensor is not None:
            check_dtype(name, as_tensor(name, tensor))
        if hasattr(tensor, "device_mesh"):
            raise TypeError(
                f"{name} must be a plain tensor, got a DTensor. Under fully_shard, make this call "
                "in the forward of a sharded module, and do not shard its head on its own"
            )
    head = Head(tensors, stacked, weight, bias, _matmul_dtype(tensors[0], weight, bias))
    check_head(head)
    return head


def check_head(head: Head) -> None:
    check_states(head.as_states())
    state, weight, bias = head.states[0], head.weight, head.bias
    if head.dtype not in FLOAT_DTYPES:
        raise TypeError(f"the head can multiply in one of {FLOAT_DTYPES}, got {head.dtype}")
    check_device("weight", weight, state.device)
    if weight.dim() != 2 or weight.shape[1] != state.shape[-1]:
        raise ValueError(
            f"weight must be [vocabulary, hidden], with the states' hidden size of "
            f"{state.shape[-1]}, got {list(weight.shape)}"
        )
    if not 2 <= weight.shape[0] <= MAX_VOCABULARY or weight.shape[1] == 0:
        raise ValueError(
            f"weight must have a vocabulary of 2 to {MAX_VOCABULARY} and a hidden size of at "
            f"least 1, got {list(weight.shape)}"
        )
    if bias is not None:
        check_like("bias", bias, weight.shape[:1], weight, bias.dtype)


def parse_targets(head: Head, targets: Tensor, ignore_index: int) -> Targets:
    check_dtype("targets", as_tensor("targets", targets), INTEGER_DTYPES)
    classes = targets.long()
    parsed = Targets(classes, classes != as_int("ignore_index", ignore_index))
    check_targets(head, parsed)
    return parsed


def check_targets(head: Head, targets: Targets) -> None:
    rows = head.as_states().rows()
    if targets.classes.shape != rows:
        raise ValueError(
            f"targets must have one class a row, shape {list(rows)} for states "
            f"{list(head.states[0].shape)}, got {list(targets.classes.shape)}"
        )
    check_like("targets", targets.classes, rows, head.weight, torch.int64)
    check_like("counted", targets.counted, rows, head.weight, torch.bool)


def check_target_values(head: Head, targets: Targets, validate: bool = False) -> None:
    if validate or head.weight.is_cpu:
        vocabulary = head.weight.shape[0]
        check_values(
            f"targets must be from 0 to {vocabulary - 1}, or ignore_index",
            torch.where(targets.counted, targets.classes, 0),
            lambda classes: (classes < 0) | (classes >= vocabulary),
        )


def as_readout(outputs: Sequence[Tensor]) -> LinearReadout:
    answer, confidence, margin, entropy, kl, *loss = outputs
    signals = Signals(answer=answer, confidence=confidence, margin=margin, entropy=entropy, kl=kl)
    return LinearReadout(signals, *loss)


class Route(NamedTuple):
    """The functions that `run_head_objective` calls: either the kernels or their references."""

    exit_mass: Callable[..., Tensor]
    expected_loss: Callable[..., Tensor]
    head_loss: Callable[[Head, Targets, Tensor, bool, bool], Sequence[Tensor]]


def _gates_of(head: Head, probs: Tensor | None, logits: Tensor | None, dim: int) -> Gates:
    shape = head.as_states().weight_shape()
    if probs is None and logits is None:
        if shape[-1] != 1:
            raise TypeError(
                f"give the gates of the {shape[-1]} rounds as probs= or logits=, got neither. "
                "For the last round's cross-entropy alone, pass that one round as the states"
            )
        probs, dim = head.weight.new_ones(shape), -1
    gates = parse_gates(probs, logits, dim, 1, None, False)
    check_dtype(gates.name, gates.values)
    check_device(gates.name, gates.values, head.weight.device)
    if gates.values.shape != shape:
        raise ValueError(
            f"{gates.name} must have one gate for each row and round of the states, shape "
            f"{list(shape)} with the rounds axis last, got {list(gates.values.shape)}"
        )
    return gates._replace(values=gates.values.double()) if head.dtype is torch.float64 else gates


def run_head_objective(
    route: Route,
    head: Head,
    targets: Targets,
    probs: Tensor | None,
    logits: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    dim: int,
    return_losses: bool,
    exits: dict[str, Any],
    **terms: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Adds the head's sum(mass * losses) to the terms that depend on the gates alone.

    `exits` are the keywords of `exit_mass`, and `terms` those that `expected_loss` adds.
    """
    gates = _gates_of(head, probs, logits, dim)
    mask = parse_mask(mask, gates._replace(validate=exits["validate"]))
    counted = targets.counted if mask is None else targets.counted & mask
    name = "logits" if gates.logits else "probs"  # torch 2.10 cannot trace `gates.name` as a key.
    given = {name: torch.where(counted[..., None], gates.values, 0), **exits}
    no_losses = torch.zeros_like(gates.values, dtype=result_dtype(head.dtype))
    rest = route.expected_loss(no_losses, mask=counted, reduction=reduction, **given, **terms)
    mass = route.exit_mass(**given).to(no_losses.dtype)
    total, losses = route.head_loss(
        head, Targets(targets.classes, counted), mass, is_summed(reduction), exits["validate"]
    )
    loss = rest + (total / counted.sum().clamp(min=1) if reduction == "mean" else total)
    return (loss, restore_axis(losses.detach(), dim)) if return_losses else loss
