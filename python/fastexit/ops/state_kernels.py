"""Calls of the native state kernels, and the layout of what they write."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import check_dtype
from fastexit._core.states import (
    States,
    check_index,
    check_index_values,
    check_like,
    check_mix,
    check_rounds,
    check_select,
)
from fastexit.ops.allocation import remembering
from fastexit.ops.gate_kernels import empty_per_round
from fastexit.ops.launch import launch, prefer_huge_pages
from fastexit.ops.row_layout import describe_matrix, lay_out

# As in csrc/api/states.h.
SHORT_LIST = 32
PART_BYTES = 2048


def _states_args(
    stacked: bool, tensors: Sequence[Tensor], rows: list[tuple[int, ...]], alive: list[object]
) -> tuple[object, ...] | None:
    """The native `States` struct. What it points to is added to `alive`."""
    if not tensors:
        return None
    first = tensors[0]
    if stacked:
        return rows[0], first.stride(-2) * first.itemsize, None, None
    table = array("q", chain.from_iterable(rows))
    room = first.new_empty(len(table), dtype=torch.int64) if len(rows) > SHORT_LIST else None
    alive += table, room
    return None, 0, table.buffer_info()[0], None if room is None else room.data_ptr()


def has_rounds_first(states: States) -> bool:
    first = states.tensors[0]
    return states.stacked and not first.is_contiguous() and first.movedim(-2, 0).is_contiguous()


def _empty_result(states: States) -> Tensor:
    first = states.tensors[0]
    return first.new_empty((*states.rows, first.shape[-1]))


@remembering
def _real_result(first: Tensor, stacked: bool) -> list[Tensor]:
    return [_empty_result(States([first], stacked))]


def _empty_gradients(grad: Tensor, rounds: int, stacked: bool, rounds_first: bool) -> list[Tensor]:
    if not stacked:
        return [grad.new_empty(grad.shape) for _ in range(rounds)]
    if rounds_first:
        return [grad.new_empty((rounds, *grad.shape)).movedim(0, -2)]
    return [grad.new_empty((*grad.shape[:-1], rounds, grad.shape[-1]))]


def allocate_mix(tensors: list[Tensor], stacked: bool, weights: Tensor) -> Tensor:
    states = States(tensors, stacked)
    check_mix(states, weights)
    return _empty_result(states)


def run_mix(tensors: list[Tensor], stacked: bool, weights: Tensor, interpolate: bool) -> Tensor:
    check_mix(States(tensors, stacked), weights)
    (mixed,) = _real_result(tensors[0], stacked)
    if mixed.numel() == 0:
        return mixed
    prefer_huge_pages([mixed])
    shape, (matrix, weights) = weights.shape, describe_matrix(weights)
    layout = lay_out(shape[:-1], tensors)
    alive: list[object] = []
    args = (
        (layout.shape, shape[-1], matrix, interpolate),
        _states_args(stacked, layout.tensors, layout.rows, alive),
        mixed.data_ptr(),
    )
    launch(_native.kernels.mix_forward, args, mixed)
    return mixed


def allocate_mix_gradients(
    tensors: list[Tensor],
    stacked: bool,
    weights: Tensor,
    grad: Tensor,
    interpolate: bool,
    for_states: bool,
    for_weights: bool,
) -> list[Tensor]:
    """Those of the states' tensors and then that of the weights, as far as they are wanted."""
    states = States(tensors, stacked)
    check_mix(states, weights)
    check_like("the gradient", grad, (*states.rows, tensors[0].shape[-1]), tensors[0])
    results = []
    if for_states:
        results = _empty_gradients(grad, states.rounds, stacked, has_rounds_first(states))
    if for_weights:
        results.append(empty_per_round(weights, weights.dtype))
    return results


def run_mix_backward(
    tensors: list[Tensor],
    stacked: bool,
    weights: Tensor,
    grad: Tensor,
    interpolate: bool,
    for_states: bool,
    for_weights: bool,
) -> list[Tensor]:
    results = allocate_mix_gradients(
        tensors, stacked, weights, grad, interpolate, for_states, for_weights
    )
    if grad.numel() == 0:
        return [result.zero_() for result in results]
    count = len(tensors)
    grad_states = results[: count * for_states]
    prefer_huge_pages(grad_states)
    layout = lay_out(grad.shape[:-1], [*tensors, grad], grad_states)
    matrix, weights = describe_matrix(weights)
    grad_weights = dots = None
    if for_weights:
        grad_weights, _ = describe_matrix(results[-1])
        parts = -(-grad.shape[-1] * grad.itemsize // PART_BYTES)
        dots = weights.new_empty(weights.numel() * parts)
    alive: list[object] = []
    args = (
        (layout.shape, weights.shape[-1], matrix, interpolate),
        _states_args(stacked, layout.tensors[:count], layout.rows[:count], alive),
        layout.rows[count],
        _states_args(stacked, grad_states, layout.rows[count + 1 :], alive),
        grad_weights,
        None if dots is None else dots.data_ptr(),
    )
    launch(_native.kernels.mix_backward, args, grad)
    return results


def _launch_select(states: States, index: Tensor, selected: Tensor, backward: bool) -> None:
    if selected.numel() == 0:
        return
    tensors, stacked = states
    prefer_huge_pages(tensors if backward else [selected])
    if backward:
        layout, picked, rest = lay_out(index.shape, [selected], tensors), 0, slice(1, None)
    else:
        layout, picked, rest = lay_out(index.shape, tensors, [selected]), -1, slice(-1)
    index = index.contiguous()
    alive: list[object] = []
    args = (
        layout.shape,
        states.rounds,
        index.data_ptr(),
        _states_args(stacked, layout.tensors[rest], layout.rows[rest], alive),
        layout.rows[picked],
        backward,
    )
    if launch(_native.kernels.select_states, args, selected):
        check_index_values(index, states.rounds)


def allocate_selected(
    tensors: list[Tensor], stacked: bool, index: Tensor, validate: bool
) -> Tensor:
    states = States(tensors, stacked)
    check_select(states, index)
    return _empty_result(states)


def run_select(tensors: list[Tensor], stacked: bool, index: Tensor, validate: bool) -> Tensor:
    states = States(tensors, stacked)
    check_select(states, index)
    (selected,) = _real_result(tensors[0], stacked)
    if validate and not index.is_cpu:
        check_index_values(index, states.rounds)
    _launch_select(states, index, selected, backward=False)
    return selected


def allocate_select_gradients(
    grad: Tensor, index: Tensor, rounds: int, stacked: bool, rounds_first: bool
) -> list[Tensor]:
    check_dtype("the gradient", grad)
    if not grad.dim():
        raise ValueError("the gradient must be [..., hidden], got a scalar")
    check_rounds(rounds)
    check_index(index, grad.shape[:-1], grad.device)
    return _empty_gradients(grad, rounds, stacked, rounds_first)


def run_select_backward(
    grad: Tensor, index: Tensor, rounds: int, stacked: bool, rounds_first: bool
) -> list[Tensor]:
    results = allocate_select_gradients(grad, index, rounds, stacked, rounds_first)
    _launch_select(States(results, stacked), index, grad, backward=True)
    return results
