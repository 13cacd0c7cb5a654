"""The gate ops. The functions of the same names in `fastexit` document them."""

import torch
from torch import Tensor

from fastexit._core.checks import as_float, as_tensor
from fastexit._core.gates import (
    Gates,
    Tail,
    check_gate_values,
    check_gates,
    parse_gates,
    parse_threshold,
    parse_uniform,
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


def outputs_by_name(
    wanted: tuple[str, ...],
    gates: Gates,
    tail: str,
    threshold: float | Tensor | None,
    uniform: Tensor | None,
    act_eps: float | None,
    log_mass: bool = False,
) -> dict[str, Tensor]:
    """The kernel's outputs: those that are wanted, and others that come with them."""
    exits = checked_distribution(gates, tail, threshold, uniform, act_eps)
    found = {}
    if "mass" in wanted:
        found["mass"] = exits.log_mass(tail) if log_mass else exits.mass(tail)
    if "reach" in wanted:
        reach = exits.reach()
        found.update(reach=reach, cdf=exits.cdf(tail), expected_rounds=reach.sum(-1))
    if threshold is not None:
        found["threshold_index"] = threshold_index(exits, threshold)
    if uniform is not None:
        found["sample_index"] = sample_index(exits, uniform)
    if act_eps is not None:
        weights, index, remainder = act_outputs(exits, act_eps)
        found.update(act_weights=weights, act_index=index, act_remainder=remainder)
        found["ponder_cost"] = index + 1 + remainder
    return found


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
    found = outputs_by_name(("reach", "mass"), gates, tail, threshold, uniform, act_eps)
    found.pop("ponder_cost", None)
    axes = gates.values.dim()
    return HaltResult(
        **{k: restore_axis(x, dim) if x.dim() == axes else x for k, x in found.items()}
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
    uniform = parse_uniform(gates, generator, uniform)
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
