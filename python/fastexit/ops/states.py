"""The state ops.

In their schemas, `states` holds one [..., rounds, hidden] tensor when `stacked`, and otherwise a
[..., hidden] tensor a round. Weights are [..., rounds] and an index is [...], with no broadcasting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_dtype
from fastexit._core.states import (
    States,
    check_index_values,
    check_like,
    check_mix,
    check_rounds,
    check_select,
    parse_index,
    parse_states,
    parse_weights,
)
from fastexit.ops.allocation import empty_gradient, quickly
from fastexit.ops.launch import Struct, launch
from fastexit.ops.registry import Function, Gradients, define_op
from fastexit.ops.row_layout import as_matrix, lay_out
from fastexit.reference import states as reference

_STATES_SCHEMA = "Tensor[] states, bool stacked"


def _parse(tensors: list[Tensor], stacked: bool, *rest: Any) -> tuple[Any, ...]:
    return States(tensors, stacked), *rest


def _inner_axes(tensors: list[Tensor], stacked: bool, *_: object) -> int:
    return 2 if stacked else 1


def _states_struct(stacked: bool, rows: list[Struct]) -> Struct | None:
    if not rows:
        return None
    if not stacked:
        return {"stacked": None, "round_stride": 0, "list": rows}
    tensor = rows[0]["data"]
    return {"stacked": rows[0], "round_stride": tensor.stride(-2) * tensor.itemsize, "list": None}


def _has_rounds_first(states: States) -> bool:
    first = states.tensors[0]
    return states.stacked and not first.is_contiguous() and first.movedim(-2, 0).is_contiguous()


@quickly
def _empty_result(first: Tensor, stacked: bool) -> list[Tensor]:
    return [first.new_empty((*States([first], stacked).rows(), first.shape[-1]))]


@quickly
def _empty_gradients(grad: Tensor, rounds: int, stacked: bool, rounds_first: bool) -> list[Tensor]:
    if not stacked:
        return [grad.new_empty(grad.shape) for _ in range(rounds)]
    if rounds_first:
        return [grad.new_empty((rounds, *grad.shape)).movedim(0, -2)]
    return [grad.new_empty((*grad.shape[:-1], rounds, grad.shape[-1]))]


def _mix_struct(shape: Struct, weights: Tensor, interpolate: bool) -> Struct:
    rounds, matrix = weights.shape[-1], as_matrix(weights)
    return {"shape": shape, "rounds": rounds, "weights": matrix, "interpolate": interpolate}


def _allocate_mix(states: States, weights: Tensor, interpolate: bool) -> list[Tensor]:
    check_mix(states, weights)
    return _empty_result(states.tensors[0], states.stacked)


def _fill_mix(outputs: list[Tensor], states: States, weights: Tensor, interpolate: bool) -> None:
    if outputs[0].numel():
        shape, rows = lay_out(weights.shape[:-1], states.tensors)
        mix = _mix_struct(shape, weights, interpolate)
        described = _states_struct(states.stacked, rows)
        launch("mix_forward", {"mix": mix, "states": described, "mixed": outputs[0]}, weights)


def _allocate_mix_gradients(
    states: States, weights: Tensor, grad: Tensor, _: bool, for_states: bool, for_weights: bool
) -> list[Tensor]:
    """Those of the states' tensors and then that of the weights, as far as they are wanted."""
    check_mix(states, weights)
    first, outputs = states.tensors[0], []
    check_like("the gradient", grad, (*states.rows(), first.shape[-1]), first)
    if for_states:
        outputs = _empty_gradients(grad, states.rounds(), states.stacked, _has_rounds_first(states))
    return outputs + empty_gradient(weights, -1) if for_weights else outputs


def _fill_mix_gradients(
    outputs: list[Tensor],
    states: States,
    weights: Tensor,
    grad: Tensor,
    interpolate: bool,
    for_states: bool,
    for_weights: bool,
) -> None:
    if not grad.numel():
        for output in outputs:
            output.zero_()
        return
    count = len(states.tensors)
    shape, rows = lay_out(grad.shape[:-1], [*states.tensors, grad], outputs[: count * for_states])
    args = {
        "mix": _mix_struct(shape, weights, interpolate),
        "states": _states_struct(states.stacked, rows[:count]),
        "grad_mixed": rows[count],
        "grad_states": _states_struct(states.stacked, rows[count + 1 :]),
        "grad_weights": as_matrix(outputs[-1]) if for_weights else None,
    }
    launch("mix_backward", args, grad)


_mix_backward_op = define_op(
    f"mix_states_backward({_STATES_SCHEMA}, Tensor weights, Tensor grad, bool interpolate, "
    "bool for_states, bool for_weights) -> Tensor[]",
    parse=_parse,
    allocate=_allocate_mix_gradients,
    fill=_fill_mix_gradients,
)


def _mix_backward(
    grads: Sequence[Tensor], wanted: set[str], states: States, weights: Tensor, interpolate: bool
) -> Gradients:
    for_states, for_weights = "states" in wanted, "weights" in wanted
    found = _mix_backward_op(*states, weights, grads[0], interpolate, for_states, for_weights)
    return {"weights": found.pop() if for_weights else None, "states": found}


def _define_mix(name: str, interpolate: bool) -> Function:
    return define_op(
        f"{name}({_STATES_SCHEMA}, Tensor weights) -> Tensor",
        parse=lambda tensors, stacked, weights: (States(tensors, stacked), weights, interpolate),
        allocate=_allocate_mix,
        fill=_fill_mix,
        reference=lambda *args: [reference.mix(*args)],
        backward=_mix_backward,
        inner_axes=_inner_axes,
    )


_mix_op, _interpolate_op = _define_mix("mix_states", False), _define_mix("interpolate_states", True)


def _launch_select(states: States, index: Tensor, selected: Tensor, backward: bool) -> None:
    if not selected.numel():
        return
    if backward:
        shape, (picked, *rows) = lay_out(index.shape, [selected], states.tensors)
    else:
        shape, (*rows, picked) = lay_out(index.shape, states.tensors, [selected])
    args = {
        "shape": shape,
        "rounds": states.rounds(),
        "index": index.contiguous(),
        "states": _states_struct(states.stacked, rows),
        "selected": picked,
        "backward": backward,
    }
    if launch("select_states", args, selected):
        check_index_values(index, states.rounds())


def _allocate_selected(states: States, index: Tensor, validate: bool) -> list[Tensor]:
    check_select(states, index)
    return _empty_result(states.tensors[0], states.stacked)


def _fill_selected(outputs: list[Tensor], states: States, index: Tensor, validate: bool) -> None:
    if validate and not index.is_cpu:
        check_index_values(index, states.rounds())
    _launch_select(states, index, outputs[0], backward=False)


def _allocate_select_gradients(
    grad: Tensor, index: Tensor, rounds: int, stacked: bool, rounds_first: bool
) -> list[Tensor]:
    check_dtype("the gradient", grad)
    if not grad.dim():
        raise ValueError("the gradient must be [..., hidden], got a scalar")
    check_rounds(rounds)
    check_like("index", index, grad.shape[:-1], grad, torch.int64)
    return _empty_gradients(grad, rounds, stacked, rounds_first)


_select_backward_op = define_op(
    "select_states_backward(Tensor grad, Tensor index, SymInt rounds, bool stacked, "
    "bool rounds_first) -> Tensor[]",
    allocate=_allocate_select_gradients,
    fill=lambda outputs, grad, index, rounds, stacked, rounds_first: _launch_select(
        States(outputs, stacked), index, grad, backward=True
    ),
)


def _select_backward(
    grads: Sequence[Tensor], wanted: set[str], states: States, index: Tensor, validate: bool
) -> Gradients:
    # The states stay out of the call, so that a compiled graph need not keep them.
    layout = states.rounds(), states.stacked, _has_rounds_first(states)
    return {"states": _select_backward_op(grads[0], index, *layout)}


_select_op = define_op(
    f"select_states({_STATES_SCHEMA}, Tensor index, bool validate) -> Tensor",
    parse=_parse,
    allocate=_allocate_selected,
    fill=_fill_selected,
    reference=lambda *args: [reference.select(*args)],
    backward=_select_backward,
    inner_axes=_inner_axes,
)


def mix_states(states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1) -> Tensor:
    """The sum over rounds of weights[..., t] * states[..., t, :], in the states' dtype.

    A round whose weight is zero is not read, so it may hold NaN. If it is finite, its weight still
    gets the true gradient. The weights need not sum to 1. Sums are float32 or wider, and are
    rounded once.

    A list is never stacked. States are copied only if their dtypes differ, their hidden axis is
    strided, or their leading axes take more than three strides to describe.

    Args:
        states: [..., rounds, hidden], or a list with one [..., hidden] tensor a round.
        weights: [..., rounds], where any other axis may be 1; or [rounds] for all rows.
        dim: The rounds axis of the weights, as in the gate ops. Stacked states have it in the same
            place, so `torch.stack(states)` goes with 0.

    >>> states = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    >>> mix_states(states, torch.tensor([0.2, 0.5, 0.3, 0.0]))
    tensor([2.1000])
    """
    parsed = parse_states(states, dim)
    mixed: Tensor = _mix_op(*parsed, parse_weights(parsed, weights, dim))
    return mixed


def interpolate_states(
    states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1
) -> Tensor:
    """The Universal Transformer's rule: y = w[t] * s[t] + (1 - w[t]) * y in each round, from y = 0.

    The arguments are those of `mix_states`. A round is not read if its weight is 0 or a later
    weight is 1.

    >>> states = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    >>> interpolate_states(states, torch.tensor([0.2, 0.5, 0.3, 0.0]))
    tensor([1.6700])
    """
    parsed = parse_states(states, dim)
    mixed: Tensor = _interpolate_op(*parsed, parse_weights(parsed, weights, dim))
    return mixed


def select_states(
    states: Tensor | Sequence[Tensor], index: Tensor, *, dim: int = -1, validate: bool = False
) -> Tensor:
    """Each row's state at the round that `index` names. No other round is read.

    Args:
        states: [..., rounds, hidden], or a list with one [..., hidden] tensor a round.
        index: Zero-based integers, [...], where an axis may be 1.
            Padding is -1, and gives zeros.
        dim: The rounds axis of stacked states, not counting the hidden axis.
        validate: On CUDA, waits for the device so that an index out of range raises, as it always
            does on the CPU. Otherwise such an index is clamped.

    >>> first, second = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [20.0]])
    >>> select_states([first, second], torch.tensor([1, 0]))
    tensor([[10.],
            [ 2.]])
    """
    parsed = parse_states(states, dim)
    selected: Tensor = _select_op(*parsed, parse_index(parsed, index), validate)
    return selected
