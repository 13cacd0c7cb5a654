"""The loss of a halt head that is trained one round at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastexit._core.checks import as_tensor, check_device, check_values, result_dtype
from fastexit._core.gates import Gates, check_gate_values, check_gates, parse_gates
from fastexit._core.objective import Reduction, is_summed, masked_rows, parse_mask, reduced
from fastexit.ops.sharding import accepting_dtensors


def parse_halt_gate(probs: Tensor | None, logits: Tensor | None) -> Gates:
    """One round's gate, given a rounds axis of size 1."""
    probs = None if probs is None else as_tensor("probs", probs).unsqueeze(-1)
    logits = None if logits is None else as_tensor("logits", logits).unsqueeze(-1)
    gate = parse_gates(probs, logits, -1, 1, None, False)
    check_gates(gate)
    return gate


@accepting_dtensors
def _cross_entropies(*args: Any) -> list[Tensor]:
    *fields, is_right, mask, summed = args
    gate = Gates(*fields)
    values = gate.values.to(result_dtype(gate.values.dtype))
    if mask is not None:
        values, is_right = values.where(mask[..., None], 0.5), is_right.masked_fill(~mask, 0)
    if values.is_cpu:
        check_gate_values(gate._replace(values=values))
        check_values("is_right must hold only 0 and 1", is_right, lambda x: (x != 0) & (x != 1))
    values, is_right = values.squeeze(-1), is_right.bool()
    if gate.logits:
        return masked_rows(-functional.logsigmoid(values.where(is_right, -values)), mask, summed)
    # A sigmoid rounds to exactly 1, and one confident wrong row would turn the weights to NaN.
    chance = values.where(is_right, 1 - values).clamp(min=torch.finfo(values.dtype).tiny)
    return masked_rows(-chance.log(), mask, summed)


def halt_loss(
    is_right: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """TRM's halt loss: the binary cross-entropy between the gate and "this answer is right".

    It needs one round only, as `TrainingSlots` runs them. The gate that it trains is the chance
    that stopping now is right, so deploy it with `policies.GateAbove`.

    Args:
        is_right: True or 1 for each row whose whole answer is right, shaped as the gate.
        mask: This and `reduction` are those of `expected_loss`.

    >>> halt_loss(torch.tensor([True, False]), probs=torch.tensor([0.5, 0.0]))  # log(2) / 2
    tensor(0.3466)
    """
    gate = parse_halt_gate(probs, logits)
    check_device("is_right", as_tensor("is_right", is_right), gate.values.device)
    if is_right.shape != gate.values.shape[:-1]:
        raise ValueError(
            f"is_right must have the shape of {gate.name}, {list(gate.values.shape[:-1])}, "
            f"got {list(is_right.shape)}"
        )
    inputs = is_right.detach(), parse_mask(mask, gate), is_summed(reduction)
    return reduced(_cross_entropies(*gate, *inputs), reduction)
