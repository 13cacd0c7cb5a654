"""The state ops. The functions of the same names in `fastexit` document them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastexit._core.states import (
    States,
    check_index_values,
    check_mix,
    check_select,
    parse_index,
    parse_states,
    parse_weights,
)


def mix(states: States, weights: Tensor, interpolate: bool) -> Tensor:
    check_mix(states, weights)
    coefficients = list(weights.unsqueeze(-1).unbind(-2))
    if interpolate:
        # Unrolled, y = w * s + (1 - w) * y scales each state by what all later rounds keep.
        kept = torch.ones_like(coefficients[0])
        for k in reversed(range(len(coefficients))):
            coefficients[k], kept = coefficients[k] * kept, kept * (1 - coefficients[k])
    total = torch.zeros_like(coefficients[0])
    for state, coefficient in zip(states.each_round(), coefficients, strict=True):
        total = total + coefficient * torch.where((coefficient == 0) & ~state.isfinite(), 0, state)
    return total.to(states.tensors[0].dtype)


def select(states: States, index: Tensor, validate: bool) -> Tensor:
    check_select(states, index)
    if validate or index.is_cpu:
        check_index_values(index, states.rounds())
    index = index.clamp(max=states.rounds() - 1).unsqueeze(-1)
    selected = torch.zeros_like(index, dtype=states.tensors[0].dtype)
    for k, state in enumerate(states.each_round()):
        selected = torch.where(index == k, state, selected)
    return selected


def mix_states(states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1) -> Tensor:
    parsed = parse_states(states, dim)
    return mix(parsed, parse_weights(parsed, weights, dim), interpolate=False)


def interpolate_states(
    states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1
) -> Tensor:
    parsed = parse_states(states, dim)
    return mix(parsed, parse_weights(parsed, weights, dim), interpolate=True)


def select_states(
    states: Tensor | Sequence[Tensor], index: Tensor, *, dim: int = -1, validate: bool = False
) -> Tensor:
    parsed = parse_states(states, dim)
    return select(parsed, parse_index(parsed, index), validate)
