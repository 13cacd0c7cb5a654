"""The public state ops."""

from collections.abc import Sequence

from torch import Tensor

from fastexit._core.states import parse_index, parse_states, parse_weights
from fastexit.ops import state_ops


def mix_states(states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1) -> Tensor:
    """The sum over rounds of weights[..., t] * states[..., t, :], in the states' dtype.

    A round whose weight is zero is not read, so it may hold NaN.

    Args:
        states: [..., rounds, hidden], or a list with one [..., hidden] tensor a round.
        weights: [..., rounds], where any other axis may be 1; or [rounds] for all rows.
        dim: The rounds axis of the weights, as in the gate ops. Stacked states have it in the same
            place, so `torch.stack(states)` goes with 0.

    >>> import torch
    >>> states = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    >>> mix_states(states, torch.tensor([0.2, 0.5, 0.3, 0.0]))
    tensor([2.1000])
    """
    parsed = parse_states(states, dim)
    mixed: Tensor = state_ops.mix_states(*parsed, parse_weights(parsed, weights, dim))
    return mixed


def interpolate_states(
    states: Tensor | Sequence[Tensor], weights: Tensor, *, dim: int = -1
) -> Tensor:
    """The Universal Transformer's rule: y = w[t] * s[t] + (1 - w[t]) * y in each round, from y = 0.

    The arguments are those of `mix_states`. A round is not read if its weight is 0 or a later
    weight is 1.

    >>> import torch
    >>> states = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    >>> interpolate_states(states, torch.tensor([0.2, 0.5, 0.3, 0.0]))
    tensor([1.6700])
    """
    parsed = parse_states(states, dim)
    mixed: Tensor = state_ops.interpolate_states(*parsed, parse_weights(parsed, weights, dim))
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

    >>> import torch
    >>> first, second = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [20.0]])
    >>> select_states([first, second], torch.tensor([1, 0]))
    tensor([[10.],
            [ 2.]])
    """
    parsed = parse_states(states, dim)
    selected: Tensor = state_ops.select_states(*parsed, parse_index(parsed, index), validate)
    return selected
