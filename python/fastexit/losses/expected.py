"""The loss in expectation over the exit distribution, and its usual prior."""

from math import log, log1p

import torch
from torch import Tensor

from fastexit._core.checks import as_float, as_int, check_choice, check_float_dtype
from fastexit._core.gates import MAX_ROUNDS, TAILS, Gates, Tail, parse_gates
from fastexit._core.objective import (
    LossTail,
    Objective,
    Reduction,
    run_objective,
)
from fastexit.ops.loss import expected_loss_op


def _run_op(gates: Gates, objective: Objective, summed: bool) -> list[Tensor]:
    outputs: list[Tensor] = expected_loss_op(*gates, *objective, summed)
    return outputs


def expected_loss(
    losses: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    exit_entropy_weight: float | Tensor = 0.0,
    prior: Tensor | None = None,
    prior_weight: float | Tensor = 0.0,
    round_cost: float | Tensor = 0.0,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    tail: LossTail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """The objective of Ouro and PonderNet, in one fused pass each way.

    With q the exit mass and t = 1, 2, ... the round, a row's loss is
    sum(q * (losses + round_cost * t)) - exit_entropy_weight * H(q) + prior_weight * KL(q || prior).

    It compares a row's rounds, so one round alone gives the gate no gradient. To train one round
    for each optimizer step, use `halt_loss`.

    Args:
        losses: The task loss of each round, shaped as the gates. In a round without mass, a loss
            that is not finite counts as 0.
        exit_entropy_weight: Like the other two weights, a float or a scalar tensor. A tensor costs
            one more pass, and can change without making torch.compile recompile.
        prior: Probabilities, [rounds]. A `max_rounds` below that cuts and renormalizes it;
            otherwise it is used as given. A cut that leaves no mass is a `ValueError`. On a GPU
            that check needs `validate=True`, and the loss is otherwise NaN. A prior that needs a
            gradient makes the backward pass use the reference. A prior on the CPU is copied in each
            call, so put it on the device to change it in a CUDA graph, or to capture a compiled
            function.
        mask: True or 1 for each row that counts. The others give 0 and get no gradient. Compiled
            code does not check the values, and counts every row that is not 0.
        reduction: "mean" over the rows that count (0 if there are none), "sum" or "none".
        tail: "force" or "renormalize". This and the other arguments are those of `halt`.

    >>> gates = torch.tensor([0.2, 0.5, 0.75, 1.0])
    >>> expected_loss(torch.tensor([1.0, 0.0, 0.0, 1.0]), probs=gates)
    tensor(0.3000)
    >>> expected_loss(torch.zeros(4), probs=gates, prior=geometric_prior(0.2, 4), prior_weight=1)
    tensor(0.0927)
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    return run_objective(
        _run_op, gates, dim, losses, tail, prior, mask, reduction,
        exit_entropy_weight=exit_entropy_weight, prior_weight=prior_weight, round_cost=round_cost,
    )  # fmt: skip


def geometric_prior(
    rate: float,
    rounds: int,
    tail: Tail = "renormalize",
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """rate * (1 - rate)**(t - 1) for t = 1..rounds: the exit mass of a constant gate.

    `tail` says what becomes of the mass past the last round, as in `halt`. The result is float32,
    unless that would round its last rounds to 0 and so make a KL infinite: then it is float64.

    >>> geometric_prior(0.5, 3, tail="force")
    tensor([0.5000, 0.2500, 0.2500])
    """
    rate, rounds = as_float("rate", rate), as_int("rounds", rounds)
    check_choice("tail", tail, TAILS)
    check_float_dtype(dtype)
    if not 0 < rate <= 1:
        raise ValueError(f"rate must be in (0, 1], got {rate}")
    if not 1 <= rounds <= MAX_ROUNDS:
        raise ValueError(f"rounds must be from 1 to {MAX_ROUNDS}, got {rounds}")
    log_least = 0.0 if rate == 1 else log(rate) + (rounds - 1) * log1p(-rate)
    if dtype is None:
        dtype = torch.float32 if log_least > log(torch.finfo(torch.float32).tiny) else torch.float64
    if log_least < log(torch.finfo(dtype).tiny):
        raise ValueError(
            f"a geometric prior of rate {rate} underflows {dtype} within {rounds} rounds, which "
            "would make a KL infinite. Use a lower rate"
        )
    reach = (1 - rate) ** torch.arange(rounds, dtype=torch.float64, device="cpu")
    prior = rate * reach
    if tail == "force":
        prior[-1] = reach[-1]
    elif tail == "renormalize":
        prior = prior / prior.sum()
    return prior.to(device, dtype)
