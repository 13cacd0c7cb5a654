"""The gate ops. The functions of the same names in `fastexit` document them."""

import torch
from torch import Tensor

from fastexit._core.checks import as_float, as_tensor
from fastexit._core.gates import (
    Gates,
    Tail,
    check_gate_values,
    check_gates,
    parse_draws,
    parse_gates,
    parse_threshold,
    restore_axis,
)
from fastexit._core.results import ActResult, HaltResult
from fastexit.reference.distribution import Distribution
from fastexit.reference.exit_rules import act_outputs, sample_index, threshold_index


def checked_distribution(
    gates: Gates,
    tail: str = "force",
    threshold: float | Tensor | None = None,
    uniform: Tensor | None = None,
    act_eps: float | None = None,
) -> Distribution:
    shared, thresholds = (None, None) if threshold is None else parse_threshold(threshold)
    check_gates(gates, tail, shared, thresholds, uniform, act_eps)
    if gates.validate or gates.values.is_cpu:
        check_gate_values(gates, thresholds, uniform)
    return Distribution(gates)


def halt(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    threshold: float | Tensor | None = None,
    uniform: Tensor | None = None,
    act_eps: float | None = None,
    tail: Tail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> HaltResult:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    uniform = None if uniform is None else as_tensor("uniform", uniform)
    act_eps = None if act_eps is None else as_float("act_eps", act_eps)
    exits = checked_distribution(gates, tail, threshold, uniform, act_eps)
    reach = exits.reach()
    weights, index, remainder = (None,) * 3 if act_eps is None else act_outputs(exits, act_eps)
    return HaltResult(
        reach=restore_axis(reach, dim),
        mass=restore_axis(exits.mass(tail), dim),
        cdf=restore_axis(exits.cdf(tail), dim),
        expected_rounds=reach.sum(-1),
        threshold_index=None if threshold is None else threshold_index(exits, threshold),
        sample_index=None if uniform is None else sample_index(exits, uniform),
        act_weights=None if weights is None else restore_axis(weights, dim),
        act_index=index,
        act_remainder=remainder,
    )


def exit_mass(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    log: bool = False,
    tail: Tail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    exits = checked_distribution(gates, tail)
    return restore_axis(exits.log_mass(tail) if log else exits.mass(tail), dim)


def threshold_exit(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    threshold: float | Tensor,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    if not isinstance(threshold, Tensor):
        threshold = as_float("threshold", threshold)
    return threshold_index(checked_distribution(gates, threshold=threshold), threshold)


def sample_exit(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    generator: torch.Generator | None = None,
    uniform: Tensor | None = None,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    uniform = parse_draws(gates, generator, uniform)
    return sample_index(checked_distribution(gates, uniform=uniform), uniform)


def act(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    eps: float = 0.01,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> ActResult:
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    eps = as_float("eps", eps)
    weights, index, remainder = act_outputs(checked_distribution(gates, act_eps=eps), eps)
    return ActResult(restore_axis(weights, dim), index, remainder, index + 1 + remainder)
