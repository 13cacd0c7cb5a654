"""Parses and checks the arguments of the gate ops."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_float,
    as_int,
    as_tensor,
    check_choice,
    check_dtype,
    check_generator,
    check_per_row,
    check_values,
    result_dtype,
)

Tail = Literal["force", "renormalize", "drop"]
TAILS = ("force", "renormalize", "drop")
MAX_ROUNDS = 65536


class Gates(NamedTuple):
    """Every gate op's schema starts with these fields. Rounds are last unless `dim` is given."""

    values: Tensor
    logits: bool
    min_rounds: int
    max_rounds: int | None
    budgets: Tensor | None
    validate: bool

    @property
    def name(self) -> str:
        return "logits" if self.logits else "probs"


def parse_gates(
    probs: Tensor | None,
    logits: Tensor | None,
    dim: int,
    min_rounds: int,
    max_rounds: int | Tensor | None,
    validate: bool,
) -> Gates:
    if (probs is None) == (logits is None):
        given = "neither" if probs is None else "both"
        raise TypeError(f"give the gates as exactly one of probs= and logits=, got {given}")
    values = as_tensor("logits", logits) if probs is None else as_tensor("probs", probs)
    if dim != -1:
        check_rounds_axis(values, as_int("dim", dim))
        values = values.movedim(dim, -1)
    budgets = None
    if max_rounds is not None:
        if isinstance(max_rounds, Tensor):
            max_rounds, budgets = None, max_rounds
        else:
            max_rounds = as_int("max_rounds", max_rounds)
    return Gates(
        values, probs is None, as_int("min_rounds", min_rounds), max_rounds, budgets, validate
    )


def check_rounds_axis(values: Tensor, dim: int) -> None:
    if not -values.dim() <= dim < values.dim():
        raise ValueError(f"dim must be an axis of the gates {list(values.shape)}, got {dim}")


def row_shape(values: Tensor, dim: int) -> tuple[int, ...]:
    sizes = list(values.shape)
    del sizes[dim]
    return tuple(sizes)


def parse_threshold(threshold: float | Tensor) -> tuple[float | None, Tensor | None]:
    if type(threshold) is not float and isinstance(threshold, Tensor):
        return None, threshold
    return as_float("threshold", threshold), None


def parse_uniform(
    gates: Gates, generator: torch.Generator | None, uniform: Tensor | None
) -> Tensor:
    if uniform is None:
        values = gates.values
        dtype = result_dtype(values.dtype)
        if generator is None:  # torch.compile cannot trace the overload that takes a generator.
            return torch.rand(values.shape[:-1], dtype=dtype, device=values.device)
        check_generator(generator)
        return torch.rand(values.shape[:-1], dtype=dtype, device=values.device, generator=generator)
    if generator is not None:
        raise TypeError("give at most one of generator= and uniform=, got both")
    return as_tensor("uniform", uniform)


def restore_axis(tensor: Tensor, dim: int) -> Tensor:
    return tensor if dim == -1 else tensor.movedim(-1, dim)


def check_gates(
    gates: Gates,
    tail: str = "force",
    threshold: float | None = None,
    thresholds: Tensor | None = None,
    uniform: Tensor | None = None,
    act_eps: float | None = None,
    dim: int = -1,
) -> None:
    """Everything that can be checked without reading a tensor's values."""
    values, _, min_rounds, max_rounds, budgets, _ = gates
    if values.dtype not in FLOAT_DTYPES or values.layout is not torch.strided or values.is_nested:
        check_dtype(gates.name, values)
    if dim != -1:
        check_rounds_axis(values, dim)
    shape = values.shape
    if not shape or not 1 <= shape[dim] <= MAX_ROUNDS:
        raise ValueError(
            f"{gates.name} must have a rounds axis of 1 to {MAX_ROUNDS} rounds, "
            f"got {f'{shape[dim]} rounds' if shape else 'a scalar'}"
        )
    if not 1 <= min_rounds <= shape[dim]:
        raise ValueError(f"min_rounds must be from 1 to the {shape[dim]} rounds, got {min_rounds}")
    if max_rounds is not None and max_rounds < 1:
        raise ValueError(f"max_rounds must be at least 1, got {max_rounds}")
    if tail != "force":
        check_choice("tail", tail, TAILS)
    if threshold is not None and not 0 < threshold <= 1:
        raise ValueError(f"threshold must be in (0, 1], got {threshold}")
    if act_eps is not None and not 0 <= act_eps < 1:
        raise ValueError(f"ACT's eps (act_eps in halt) must be in [0, 1), got {act_eps}")
    if budgets is not None:
        check_per_row("max_rounds", budgets, row_shape(values, dim), values.device, INTEGER_DTYPES)
    if thresholds is not None:
        check_per_row("threshold", thresholds, row_shape(values, dim), values.device)
    if uniform is not None:
        check_per_row("uniform", uniform, row_shape(values, dim), values.device)


def is_bad_probability(values: Tensor) -> Tensor:
    return (values < 0) | (values > 1)


def is_bad_threshold(values: Tensor) -> Tensor:
    return ~((values > 0) & (values <= 1))


def is_bad_uniform(values: Tensor) -> Tensor:
    return ~((values >= 0) & (values < 1))


def check_gate_values(
    gates: Gates, thresholds: Tensor | None = None, uniform: Tensor | None = None
) -> None:
    if not gates.logits:
        advice = ". If these are scores before a sigmoid, pass them as logits="
        check_values("probs must be in [0, 1]", gates.values, is_bad_probability, advice)
    if gates.budgets is not None:
        check_values("max_rounds must be at least 1", gates.budgets, lambda budget: budget < 1)
    if thresholds is not None:
        check_values("threshold must be in (0, 1]", thresholds, is_bad_threshold)
    if uniform is not None:
        check_values("uniform must be in [0, 1)", uniform, is_bad_uniform)
