"""Parses and checks the arguments of the losses, and reduces their rows."""

from collections.abc import Callable
from math import isfinite
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_float,
    as_tensor,
    check_choice,
    check_device,
    check_dtype,
    check_per_row,
    check_values,
)
from fastexit._core.gates import Gates, check_gates

LossTail = Literal["force", "renormalize"]
Reduction = Literal["mean", "sum", "none"]


# A little over 1, for a prior that was rounded to 16 bits.
MAX_PRIOR_SUM = 1.01


class Objective(NamedTuple):
    """What the expected loss takes after its `Gates`. The rounds axis is last."""

    losses: Tensor
    tail: str
    exit_entropy_weight: float
    prior: Tensor | None
    prior_weight: float
    round_cost: float
    mask: Tensor | None


def check_losses(losses: Tensor, gates: Gates) -> None:
    check_dtype("losses", losses)
    check_device("losses", losses, gates.values.device)
    if losses.shape != gates.values.shape:
        raise ValueError(
            f"losses must have one value a gate, shape {list(gates.values.shape)} with the rounds "
            f"axis last, got {list(losses.shape)}"
        )


def parse_losses(losses: Tensor, gates: Gates, dim: int) -> Tensor:
    if as_tensor("losses", losses).dim() == gates.values.dim() and dim != -1:
        losses = losses.movedim(dim, -1)
    check_losses(losses, gates)
    return losses


def parse_mask(mask: Tensor | None, gates: Gates) -> Tensor | None:
    """A bool mask, from one of zeros and ones in any dtype."""
    if mask is None:
        return None
    values = gates.values
    dtypes = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES)
    check_per_row("mask", as_tensor("mask", mask), values.shape[:-1], values.device, dtypes)
    if mask.dtype is torch.bool:
        return mask
    if gates.validate or mask.is_cpu:
        check_values("mask must hold only 0 and 1", mask, lambda x: (x != 0) & (x != 1))
    return mask.bool()


def parse_weight(name: str, weight: float | Tensor) -> float | Tensor:
    if not isinstance(weight, Tensor):
        return as_float(name, weight)
    if weight.dim():
        raise ValueError(f"{name} must be a number or a scalar tensor, got {list(weight.shape)}")
    return weight


def _is_capturing(device: torch.device) -> bool:
    if torch.compiler.is_compiling() or device.type != "cuda":
        return False
    # Fake CUDA tensors may be traced on a machine that has no card to ask.
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def upload_prior(prior: Tensor, device: torch.device) -> Tensor:
    """A CUDA graph cannot capture a copy from pageable memory, so there each value is a `fill_`."""
    if not _is_capturing(device) or prior.is_pinned():
        return prior.to(device, non_blocking=True)
    if prior.requires_grad:
        raise ValueError(f"to be learned in a CUDA graph, prior must be on {device}, got the CPU")
    uploaded = torch.empty(prior.shape, dtype=prior.dtype, device=device)
    for element, value in zip(uploaded.view(-1), prior.flatten().tolist(), strict=True):
        element.fill_(value)
    return uploaded


def run_objective(
    run: Callable[[Gates, Objective, bool], list[Tensor]],
    gates: Gates,
    dim: int,
    losses: Tensor,
    tail: str,
    prior: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    **weights: float | Tensor,
) -> Tensor:
    """The kernel takes its weights as floats, so each one that is a tensor costs one more pass.

    That pass has a weight of 1 and is scaled afterwards, since the loss is linear in its weights.
    """
    check_loss_tail(tail)
    losses, values, summed = parse_losses(losses, gates, dim), gates.values, is_summed(reduction)
    if (losses.dtype is torch.float64) != (values.dtype is torch.float64):
        check_dtype(gates.name, values)
        gates, losses = gates._replace(values=values.double()), losses.double()
    if prior is not None and as_tensor("prior", prior).device != values.device and prior.is_cpu:
        uses_prior = isinstance(weights["prior_weight"], Tensor) or weights["prior_weight"] != 0
        if uses_prior and gates.budgets is None:  # While both are still on the host.
            check_prior_cut(gates, prior, None)
        prior = upload_prior(prior, values.device)
    mask = parse_mask(mask, gates)

    def run_with(
        losses: Tensor,
        exit_entropy_weight: float = 0.0,
        prior_weight: float = 0.0,
        round_cost: float = 0.0,
    ) -> list[Tensor]:
        terms = Objective(losses, tail, exit_entropy_weight, prior, prior_weight, round_cost, mask)
        return run(gates, terms, summed)

    parsed = {name: parse_weight(name, weight) for name, weight in weights.items()}
    total, *count = run_with(
        losses, **{k: w for k, w in parsed.items() if not isinstance(w, Tensor)}
    )
    for name, weight in parsed.items():
        if isinstance(weight, Tensor):
            total = total + weight * run_with(torch.zeros_like(losses), **{name: 1.0})[0]
    return reduced([total, *count], reduction)


def check_loss_tail(tail: str) -> None:
    if tail == "drop":
        raise ValueError(
            "a loss cannot take tail='drop', since it would fall as mass goes missing. "
            "Use 'force' or 'renormalize'"
        )
    check_choice("tail", tail, ("force", "renormalize"))


def check_finite(name: str, value: float) -> None:
    if type(value) is float and not torch.compiler.is_compiling() and not isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")


def check_objective(gates: Gates, objective: Objective) -> None:
    """Everything that can be checked without reading a tensor's values."""
    losses, tail, exit_entropy_weight, prior, prior_weight, round_cost, mask = objective
    values = gates.values
    check_loss_tail(tail)
    check_gates(gates)
    check_losses(losses, gates)
    if (losses.dtype is torch.float64) != (values.dtype is torch.float64):
        raise TypeError(f"float64 cannot be mixed, got {values.dtype} and {losses.dtype} losses")
    check_finite("exit_entropy_weight", exit_entropy_weight)
    check_finite("prior_weight", prior_weight)
    check_finite("round_cost", round_cost)
    if prior is not None:
        check_dtype("prior", prior)
        check_device("prior", prior, values.device)
        if prior.shape != values.shape[-1:]:
            raise ValueError(
                f"prior must have one probability a round, shape [{values.shape[-1]}], "
                f"got {list(prior.shape)}"
            )
    elif prior_weight != 0:
        raise ValueError(f"prior_weight={prior_weight} needs a prior=, such as a geometric_prior")
    if mask is not None:
        check_per_row("mask", mask, values.shape[:-1], values.device, (torch.bool,))


def check_prior_values(prior: Tensor | None) -> None:
    if prior is not None:
        check_values("prior must be in [0, 1]", prior, lambda p: ~((p >= 0) & (p <= 1)))
        check_values("prior must sum to at most 1", prior.sum(), lambda x: x > MAX_PRIOR_SUM)


def check_prior_cut(gates: Gates, prior: Tensor | None, mask: Tensor | None) -> None:
    """`max_rounds` cuts the prior and renormalizes it, so the part that is left must have mass."""
    if prior is None:
        return
    rounds = prior.numel()
    if gates.budgets is not None:
        budgets = gates.budgets.long() if mask is None else gates.budgets.long() * mask
    elif gates.max_rounds is not None:
        budgets = prior.new_full((), min(gates.max_rounds, rounds), dtype=torch.int64)
    else:
        return
    massless = (prior.detach().flatten().cumsum(0) == 0).sum().clamp(max=rounds - 1)
    check_values(
        "max_rounds cuts the prior to nothing: it must reach a round to which the prior gives mass",
        budgets * (budgets <= massless),
        lambda cut: cut > 0,
    )


def masked_rows(row_losses: Tensor, mask: Tensor | None, summed: bool) -> list[Tensor]:
    """Each row's loss; or, when `summed`, their sum and the number of rows that count."""
    counted = torch.ones_like(row_losses, dtype=torch.bool)
    if mask is not None:
        row_losses, counted = torch.where(mask, row_losses, 0), counted & mask
    return [row_losses.sum(), counted.sum()] if summed else [row_losses]


def is_summed(reduction: str) -> bool:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    return reduction != "none"


def reduced(outputs: list[Tensor], reduction: str) -> Tensor:
    """Applies `reduction` to the outputs of `masked_rows`."""
    return outputs[0] / outputs[1].clamp(min=1) if reduction == "mean" else outputs[0]
