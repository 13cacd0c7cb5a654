"""The public gate ops."""

import torch
from torch import Tensor

from fastexit._core.checks import as_float, as_tensor, check_choice
from fastexit._core.gates import (
    TAILS,
    Tail,
    parse_draws,
    parse_gates,
    parse_threshold,
    restore_axis,
)
from fastexit._core.results import ActResult, HaltResult
from fastexit.ops import gate_ops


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
    """The exit distribution of gates, and any of three exits from it, in one pass.

    With a[t] the chance of stopping at round t once there: reach[t] = prod(1 - a[:t]),
    mass = a * reach, cdf = cumsum(mass) and expected_rounds = sum(reach).

    Args:
        probs: The gates as probabilities, [..., rounds].
        logits: The gates before their sigmoid. Give this or `probs`.
        threshold: Adds `threshold_index`, as `threshold_exit` gives it.
        uniform: Adds `sample_index`, as `sample_exit` gives it for these draws.
        act_eps: Adds `act_weights`, `act_index` and `act_remainder`, as `act` gives them.
        tail: What `mass` and `cdf` do with the mass that is left at the last round. "force" exits
            it there and ignores that gate, "renormalize" rescales the rest, and "drop" leaves it
            out. Everything else is always forced.
        min_rounds: Gates before this round are ignored.
        max_rounds: Makes this round the last, even before `min_rounds`. An int, or an integer
            tensor with one budget a row.
        dim: The rounds axis. The results keep it there.
        validate: On CUDA, waits for the device so that a value out of range raises, as it always
            does on the CPU. Otherwise such a value acts as NaN.

    >>> h = halt(probs=torch.tensor([0.2, 0.5, 0.75, 1.0]), threshold=0.8)
    >>> print(h)
    round   reach    stop    exit  so far
        1  1.0000  0.2000  0.2000  0.2000
        2  0.8000  0.5000  0.4000  0.6000
        3  0.4000  0.7500  0.3000  0.9000
        4  0.1000  1.0000  0.1000  1.0000
    >>> h.expected_rounds, h.threshold_index
    (tensor(2.3000), tensor(2))
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    check_choice("tail", tail, TAILS)
    shared, thresholds = (None, None) if threshold is None else parse_threshold(threshold)
    uniform = None if uniform is None else as_tensor("uniform", uniform)
    act_eps = None if act_eps is None else as_float("act_eps", act_eps)
    outputs = gate_ops.halt(*gates, tail, shared, thresholds, uniform, act_eps)
    if dim != -1:
        per_round = gates.values.dim()
        outputs = [x.movedim(-1, dim) if x.dim() == per_round else x for x in outputs]
    if threshold is None:
        outputs = [*outputs[:4], None, *outputs[4:]]
    if uniform is None:
        outputs = [*outputs[:5], None, *outputs[5:]]
    return HaltResult(*outputs)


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
    """The chance of exiting at each round, a[t] * prod(1 - a[:t]), shaped as the gates.

    With `log`, its logarithm, which is computed in log space and so does not underflow. The other
    arguments are those of `halt`.

    >>> exit_mass(logits=torch.zeros(4))
    tensor([0.5000, 0.2500, 0.1250, 0.1250])
    >>> exit_mass(logits=torch.tensor([200.0, 0.0]), log=True)
    tensor([   0., -200.])
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    check_choice("tail", tail, TAILS)
    return restore_axis(gate_ops.exit_mass(*gates, tail, log), dim)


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
    """The index of the first round whose cumulative exit mass is at least `threshold`.

    `threshold` is in (0, 1]: a number, or a tensor with one a row. At 1, only a probability of
    exactly 1 or a logit of +inf ends a row early. The other arguments are those of `halt`.

    >>> gates = torch.tensor([0.2, 0.5, 0.75, 1.0])
    >>> [threshold_exit(probs=gates, threshold=t).item() for t in (0.2, 0.6, 0.8, 0.95)]
    [0, 1, 2, 3]
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    index: Tensor = gate_ops.threshold_exit(*gates, *parse_threshold(threshold))
    return index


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
    """An index drawn from the exit distribution: the first round whose cdf exceeds a draw.

    `uniform` gives the draws, one in [0, 1) a row. Otherwise they come from `generator`, or from
    torch's default one. The other arguments are those of `halt`.

    >>> gates = torch.tensor([0.2, 0.5, 0.75, 1.0]).expand(3, 4)
    >>> sample_exit(probs=gates, uniform=torch.tensor([0.1, 0.5, 0.95]))
    tensor([0, 1, 3])
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    index: Tensor = gate_ops.sample_exit(*gates, parse_draws(gates, generator, uniform))
    return index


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
    """Adaptive Computation Time: stop at the first round N where sum(a[:N]) >= 1 - eps.

    Rounds before N weigh their stop chance, and round N the remainder, so the weights sum to 1.
    The ponder cost is N plus the remainder. The other arguments are those of `halt`.

    >>> result = act(probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> result.weights, result.index, result.ponder_cost
    (tensor([0.2000, 0.5000, 0.3000, 0.0000]), tensor(2), tensor(3.3000))
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    weights, index, remainder, cost = gate_ops.act(*gates, as_float("eps", eps))
    return ActResult(restore_axis(weights, dim), index, remainder, cost)
