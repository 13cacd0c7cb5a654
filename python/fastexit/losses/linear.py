"""The expected loss of a language model, fused with its output head."""

from collections.abc import Sequence

from torch import Tensor

from fastexit._core.head import Route, parse_head, parse_targets, run_head_objective
from fastexit._core.objective import LossTail, Reduction
from fastexit.losses.expected import expected_loss
from fastexit.ops.halt import exit_mass
from fastexit.ops.head import head_loss


def linear_expected_loss(
    states: Tensor | Sequence[Tensor],
    weight: Tensor,
    targets: Tensor,
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    bias: Tensor | None = None,
    ignore_index: int = -100,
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
    return_losses: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`expected_loss` of the cross-entropy of states @ weight.T + bias, without holding the logits.

    Both passes together cost three matmuls, or four with reduction="none". They run in
    autocast's dtype where that is on. The keywords not listed are those of `expected_loss`.

    The exit mass is known before the head runs, so the forward pass turns each chunk of logits into
    its gradient at once. Evaluate under `torch.no_grad()` to skip that work. For gradient
    accumulation, divide reduction="sum" by the number of targets in the whole batch.

    Args:
        states: [..., rounds, hidden], or a list with a [..., hidden] tensor for each round.
        weight: [vocabulary, hidden].
        targets: One class a row, [...]. One outside the vocabulary is a `ValueError`. On a GPU
            that takes `validate=True`, and the loss is otherwise NaN.
        logits: The gates, [..., rounds]; or give `probs`. A single round needs neither, so
            `[last_state]` alone gives the plain cross-entropy.
        ignore_index: A row with this target is masked.
        return_losses: Returns (loss, losses), with each round's cross-entropy at no extra cost.
            They are shaped as the gates, are 0 in masked rows, and have no gradient.

    >>> import torch
    >>> states = torch.tensor([[1.0, 1.0], [1.0, 3.0]]).log()  # Two rounds of one token.
    >>> gates, target = torch.tensor([0.5, 1.0]), torch.tensor(1)
    >>> linear_expected_loss(states, torch.eye(2), target, probs=gates, return_losses=True)
    (tensor(0.4904), tensor([0.6931, 0.2877]))
    """
    head = parse_head(states, weight, bias, dim)
    return run_head_objective(
        Route(exit_mass, expected_loss, head_loss),
        head, parse_targets(head, targets, ignore_index),
        probs, logits, mask, reduction, dim, return_losses,
        {"tail": tail, "min_rounds": min_rounds, "max_rounds": max_rounds, "validate": validate},
        exit_entropy_weight=exit_entropy_weight, prior=prior, prior_weight=prior_weight,
        round_cost=round_cost,
    )  # fmt: skip
