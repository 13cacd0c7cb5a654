"""Parses and checks the arguments of the state and signal ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import (
    INTEGER_DTYPES,
    as_int,
    as_tensor,
    check_device,
    check_dtype,
    check_per_row,
    check_values,
    result_dtype,
)
from fastexit._core.gates import MAX_ROUNDS

# The kernels index the vocabulary with 32 bits.
MAX_VOCABULARY = 2**30


class States(NamedTuple):
    """Every state op's schema starts with these fields."""

    tensors: list[Tensor]
    """One [..., rounds, hidden] tensor when stacked, and otherwise a [..., hidden] one a round."""
    stacked: bool

    # Not properties, which torch.compile cannot trace on a named tuple in torch 2.10.
    def rounds(self) -> int:
        return self.tensors[0].shape[-2] if self.stacked else len(self.tensors)

    def rows(self) -> torch.Size:
        return self.tensors[0].shape[: -2 if self.stacked else -1]

    def weight_shape(self) -> tuple[int, ...]:
        shape = tuple(self.tensors[0].shape)[:-1]  # A tuple is quicker to slice.
        return shape if self.stacked else (*shape, len(self.tensors))

    def each_round(self) -> Sequence[Tensor]:
        return self.tensors[0].unbind(-2) if self.stacked else self.tensors


def _promote_all(tensors: list[Tensor]) -> list[Tensor]:
    """Under autocast, the first state is often float32 and the later ones are not."""
    if all(tensor.dtype is tensors[0].dtype for tensor in tensors):
        return tensors
    dtype = tensors[0].dtype
    for position, tensor in enumerate(tensors):
        check_dtype(f"states[{position}]", tensor)
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor.to(dtype) for tensor in tensors]


def parse_states(states: Tensor | Sequence[Tensor], dim: int) -> States:
    if isinstance(states, Tensor):
        parsed = States([states], True)
    elif isinstance(states, (list, tuple)):
        parsed = States(_promote_all([as_tensor("each of states", x) for x in states]), False)
    else:
        raise TypeError(
            f"states must be a tensor or a list of tensors, got {type(states).__name__}"
        )
    _check_axes(parsed)
    if dim != -1:
        axes = len(parsed.rows()) + 1
        if not -axes <= as_int("dim", dim) < axes:
            raise ValueError(
                f"dim must be from {-axes} to {axes - 1}, as the hidden axis does not count, "
                f"got {dim}"
            )
        if parsed.stacked:
            return States([parsed.tensors[0].movedim(dim % axes, -2)], True)
    return parsed


def parse_weights(states: States, weights: Tensor, dim: int) -> Tensor:
    """Broadcast to [..., rounds], in the dtype of the arithmetic."""
    check_dtype("weights", as_tensor("weights", weights))
    shape = states.weight_shape()
    if dim != -1 and weights.dim() == len(shape):
        weights = weights.movedim(dim, -1)
    dtype = result_dtype(states.tensors[0].dtype)
    if weights.dtype != dtype:
        weights = weights.to(dtype)
    if weights.shape == shape:
        return weights
    if (
        weights.dim() not in (1, len(shape))
        or weights.shape[-1] != shape[-1]
        or any(
            weights.shape[k] != 1 and weights.shape[k] != shape[k] for k in range(weights.dim() - 1)
        )
    ):
        raise _wrong_weights(states, weights)
    return weights.expand(shape)


def parse_index(states: States, index: Tensor) -> Tensor:
    """Broadcast to one int64 a row."""
    rows, device = states.rows(), states.tensors[0].device
    check_per_row("index", as_tensor("index", index), rows, device, INTEGER_DTYPES)
    if index.dtype != torch.int64:
        index = index.long()
    return index if index.shape == rows else index.expand(rows)


def _wrong_weights(states: States, weights: Tensor) -> ValueError:
    return ValueError(
        f"weights must have one value for each row and round of the states, shape "
        f"{list(states.weight_shape())} with the rounds axis last, got {list(weights.shape)}"
    )


def _check_axes(states: States) -> None:
    tensors, stacked = states
    if not tensors or (stacked and len(tensors) > 1):
        raise ValueError(
            f"states must be one stacked tensor or one tensor a round, got {len(tensors)} tensors"
        )
    check_dtype("states", tensors[0])
    if tensors[0].dim() < 1 + stacked:
        expected = "be [..., rounds, hidden]" if stacked else "each be [..., hidden]"
        raise ValueError(f"states must {expected}, got {list(tensors[0].shape)}")


def check_rounds(rounds: int) -> None:
    if not 1 <= rounds <= MAX_ROUNDS:
        raise ValueError(f"states must have 1 to {MAX_ROUNDS} rounds, got {rounds}")


def check_like(
    name: str, tensor: Tensor, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None
) -> None:
    """The given shape, with the device of `like` and by default its dtype."""
    check_dtype(name, tensor, (dtype or like.dtype,))
    if not (tensor.is_cpu and like.is_cpu):
        check_device(name, tensor, like.device)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_states(states: States) -> None:
    _check_axes(states)
    check_rounds(states.rounds())
    first = states.tensors[0]
    for position, state in enumerate(states.tensors[1:], 1):
        check_like(f"states[{position}], like states[0],", state, first.shape, first)


def check_mix(states: States, weights: Tensor) -> None:
    check_states(states)
    first = states.tensors[0]
    check_dtype("weights", weights, (result_dtype(first.dtype),))
    check_device("weights", weights, first.device)
    if weights.shape != states.weight_shape():
        raise _wrong_weights(states, weights)


def check_select(states: States, index: Tensor) -> None:
    check_states(states)
    check_like("index", index, states.rows(), states.tensors[0], torch.int64)


def check_index_values(index: Tensor, rounds: int) -> None:
    requirement = f"index must be -1, for padding, or from 0 to {rounds - 1}"
    check_values(requirement, index, lambda index: (index < -1) | (index >= rounds))


def promote(name: str, current: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast, the first state is often float32 and the later ones are not."""
    if as_tensor(name, current).dtype == as_tensor("previous", previous).dtype:
        return current, previous
    check_dtype(name, current)
    check_dtype("previous", previous)
    dtype = torch.promote_types(current.dtype, previous.dtype)
    return current.to(dtype), previous.to(dtype)


def check_readouts(logits: Tensor, previous: Tensor | None) -> None:
    check_dtype("logits", logits)
    if not logits.dim() or not 2 <= logits.shape[-1] <= MAX_VOCABULARY:
        remedy = (
            ". A binary head's one logit z stands for two columns: "
            "pass torch.cat([torch.zeros_like(z), z], -1)"
        )
        raise ValueError(
            f"logits must be [..., vocabulary], with a vocabulary of 2 to {MAX_VOCABULARY}, "
            f"got {list(logits.shape)}{remedy if logits.shape[-1:] == (1,) else ''}"
        )
    if previous is not None:
        check_like("previous, like logits,", previous, logits.shape, logits)


def check_state_pair(state: Tensor, previous: Tensor) -> None:
    check_dtype("state", state)
    if not state.dim() or state.shape[-1] == 0:
        raise ValueError(
            f"state must be [..., hidden], with at least one value a row, got {list(state.shape)}"
        )
    check_like("previous, like state,", previous, state.shape, state)
