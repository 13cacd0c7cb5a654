"""`torch.ops.fastexit.expected_loss` and its backward op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_per_row, result_dtype
from fastexit._core.gates import Gates, check_gate_values
from fastexit._core.objective import (
    MAX_PRIOR_SUM,
    Objective,
    check_objective,
    check_prior_cut,
    check_prior_values,
)
from fastexit.ops.allocation import empty_gradient, quickly
from fastexit.ops.halt import GATE_FIELDS, GATES_SCHEMA, gates_struct
from fastexit.ops.launch import Struct, launch
from fastexit.ops.registry import Gradients, NeedsReference, define_op
from fastexit.ops.row_layout import as_column, as_matrix
from fastexit.reference.loss import row_losses

_INPUTS_SCHEMA = (
    f"{GATES_SCHEMA}, Tensor losses, str tail, float exit_entropy_weight, Tensor? prior, "
    "float prior_weight, float round_cost, Tensor? mask"
)
_INPUT_FIELDS = GATE_FIELDS + len(Objective._fields)


def _parse(*args: Any) -> tuple[Any, ...]:
    objective = Objective._make(args[GATE_FIELDS:_INPUT_FIELDS])
    return Gates._make(args[:GATE_FIELDS]), objective, *args[_INPUT_FIELDS:]


def _prior_in_use(objective: Objective) -> Tensor | None:
    """In float32, or in its own float64: that may hold what float32 would round to 0."""
    prior = objective.prior
    if prior is None or objective.prior_weight == 0:
        return None
    return prior.to(result_dtype(prior.dtype))


def _objective_struct(objective: Objective) -> Struct:
    losses, mask, prior = objective.losses, objective.mask, _prior_in_use(objective)
    return {
        "losses": as_matrix(losses),
        "round_cost": objective.round_cost,
        "log_mass_weight": objective.exit_entropy_weight + objective.prior_weight,
        "prior_weight": objective.prior_weight,
        "log_prior": None if prior is None else prior.log().to(result_dtype(losses.dtype)),
        "mask": None if mask is None else mask.expand(losses.shape[:-1]).contiguous(),
    }


def _check_values(gates: Gates, objective: Objective) -> None:
    check_gate_values(gates)
    check_prior_values(_prior_in_use(objective))
    check_prior_cut(gates, _prior_in_use(objective), objective.mask)


@quickly
def _empty_outputs(values: Tensor, summed: bool) -> list[Tensor]:
    dtype = result_dtype(values.dtype)
    if summed:
        return [values.new_empty((), dtype=dtype), values.new_empty((), dtype=torch.int64)]
    return [values.new_empty(values.shape[:-1], dtype=dtype)]


def _allocate(gates: Gates, objective: Objective, summed: bool) -> list[Tensor]:
    check_objective(gates, objective)
    return _empty_outputs(gates.values, summed)


def _fill(outputs: list[Tensor], gates: Gates, objective: Objective, summed: bool) -> None:
    values, prior = gates.values, _prior_in_use(objective)
    if gates.validate and not values.is_cpu:
        _check_values(gates, objective)
    if prior is not None and prior.is_cpu and prior.detach().sum().item() > MAX_PRIOR_SUM:
        check_prior_values(prior)  # The kernel checks each value, but not their sum.
    if not values.numel():
        for output in outputs:
            output.zero_()
        return
    log_totals = None
    if prior is not None and (gates.max_rounds is not None or gates.budgets is not None):
        if prior.is_cpu and prior[0] == 0:
            check_prior_cut(gates, prior, objective.mask)
        log_totals = prior.cumsum(0).log().to(outputs[0].dtype)
        log_totals[-1].zero_()  # A prior that is not cut stays as it was given.
    args = {
        "gates": gates_struct(gates, objective.tail),
        "objective": _objective_struct(objective),
        "log_prior_totals": log_totals,
        "row_losses": None if summed else outputs[0],
        "total": outputs[0] if summed else None,
        "count": outputs[1] if summed else None,
    }
    if launch("loss_forward", args, values):
        _check_values(gates, objective)


def _allocate_gradients(
    gates: Gates, objective: Objective, grad: Tensor, of_gates: bool, of_losses: bool
) -> list[Tensor]:
    check_objective(gates, objective)
    check_per_row("grad", grad, gates.values.shape[:-1], gates.values.device)
    inputs = [gates.values] * of_gates + [objective.losses] * of_losses
    return [empty_gradient(tensor, -1)[0] for tensor in inputs]


def _fill_gradients(
    outputs: list[Tensor],
    gates: Gates,
    objective: Objective,
    grad: Tensor,
    of_gates: bool,
    of_losses: bool,
) -> None:
    values = gates.values
    if not values.numel():
        return
    args = {
        "gates": gates_struct(gates, objective.tail),
        "objective": _objective_struct(objective),
        "grad_row_losses": as_column(grad, values.shape[:-1]),
        "grad_gates": as_matrix(outputs[0]) if of_gates else None,
        "grad_losses": as_matrix(outputs[-1]) if of_losses else None,
    }
    if launch("loss_backward", args, values):
        _check_values(gates, objective)


_backward_op = define_op(
    f"expected_loss_backward({_INPUTS_SCHEMA}, Tensor grad, bool of_gates, bool of_losses) "
    "-> Tensor[]",
    parse=_parse,
    allocate=_allocate_gradients,
    fill=_fill_gradients,
)


def _backward(
    grads: Sequence[Tensor], wanted: set[str], gates: Gates, objective: Objective, summed: bool
) -> Gradients:
    if "prior" in wanted:
        raise NeedsReference
    found = _backward_op(*gates, *objective, grads[0], "gates" in wanted, "losses" in wanted)
    return dict(zip([name for name in ("gates", "losses") if name in wanted], found, strict=True))


# Gives each row's loss; or, when `summed`, their sum and the number of rows that are not masked.
expected_loss_op = define_op(
    f"expected_loss({_INPUTS_SCHEMA}, bool summed) -> Tensor[]",
    parse=_parse,
    allocate=_allocate,
    fill=_fill,
    reference=row_losses,
    backward=_backward,
    inner_axes=lambda *_: 1,
    shared=["prior"],
)
