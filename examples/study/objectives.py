"""The published ways to train a looped model and its gate, each in a few lines."""

from collections.abc import Callable
from dataclasses import dataclass

import fastexit as fx
import torch
from fastexit import policies
from torch import Tensor

from examples.study.model import LoopedModel
from examples.study.tasks import Batch

Loss = Callable[[LoopedModel, Batch, int], Tensor]
ROUND_COST, ENTROPY_WEIGHT = 0.005, 0.01


def task_loss(model: LoopedModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each sequence in `hidden`, which is [..., length, width]."""
    log_probs = model.readout(hidden).movedim(-1, 0).log_softmax(0)
    return -log_probs.gather(0, targets.expand(1, *hidden.shape[:-1]))[0].mean(-1)


def unroll(model: LoopedModel, batch: Batch, rounds: int) -> tuple[Tensor, Tensor]:
    """The task losses and the gate logits, both [rows, rounds]."""
    hidden = model(batch.tokens, rounds)
    return task_loss(model, hidden, batch.targets[:, None]), model.gate(hidden)


def ouro(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    """Ouro's joint objective, with a cost a round so that an early exit is worth something."""
    losses, gates = unroll(model, batch, rounds)
    return fx.losses.expected_loss(
        losses, logits=gates, exit_entropy_weight=ENTROPY_WEIGHT, round_cost=ROUND_COST
    )


def ouro_gate(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    """Ouro's second stage: only the gate gets a gradient."""
    with torch.no_grad():
        hidden = model(batch.tokens, rounds)
        losses = task_loss(model, hidden, batch.targets[:, None])
    return fx.losses.gate_loss(losses, logits=model.gate(hidden))


def act(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    hidden = model(batch.tokens, rounds)
    halting = fx.act(logits=model.gate(hidden))
    mixed = fx.mix_states(hidden.flatten(2), halting.weights).view_as(hidden[:, 0])
    return (task_loss(model, mixed, batch.targets) + ROUND_COST * halting.ponder_cost).mean()


def pondernet(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    losses, gates = unroll(model, batch, rounds)
    prior = fx.losses.geometric_prior(0.2, rounds)
    return fx.losses.expected_loss(losses, logits=gates, prior=prior, prior_weight=0.01)


def reinforce(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    """The model learns at one sampled depth. The baseline is the row's own expected reward."""
    losses, gates = unroll(model, batch, rounds)
    costs = losses + ROUND_COST * torch.arange(1, rounds + 1)
    index = fx.sample_exit(logits=gates)
    baseline = -fx.losses.expected_loss(costs.detach(), logits=gates.detach(), reduction="none")
    return losses.gather(1, index[:, None]).mean() + fx.losses.reinforce_loss(
        costs, index, logits=gates, baseline=baseline, exit_entropy_weight=ENTROPY_WEIGHT
    )


def progressive(model: LoopedModel, batch: Batch, rounds: int) -> Tensor:
    """There is no gate to train, so the model stops by its own signals."""
    first, embedded = model.start(batch.tokens)
    return fx.losses.progressive_loss(
        lambda hidden, _: model.block(hidden, embedded),
        first,
        lambda hidden: task_loss(model, hidden, batch.targets).mean(),
        max_rounds=rounds,
    )


@dataclass(frozen=True)
class Objective:
    loss: Loss | None
    """None trains one round for each optimizer step, as slots.py does."""
    kind: type[policies.Policy] = policies.CdfThreshold
    """The class of policy to calibrate and deploy."""
    as_published: tuple[policies.Policy, ...] = ()
    """The method's own rules, with nothing calibrated."""
    gate_loss: Loss | None = None
    """A second stage of training."""
    halts_in_training: bool = False


OBJECTIVES = {
    "ouro": Objective(ouro, as_published=(policies.CdfThreshold(0.5), policies.Sampled())),
    "ouro-gate": Objective(ouro, as_published=(policies.CdfThreshold(0.5),), gate_loss=ouro_gate),
    "act": Objective(act, policies.Act, (policies.Act(),)),
    "pondernet": Objective(pondernet, as_published=(policies.Sampled(),)),
    "reinforce": Objective(reinforce, as_published=(policies.MostLikelyExit(),)),
    "progressive": Objective(progressive, policies.EntropyBelow, (policies.MostConfident(),)),
    "trm": Objective(None, policies.GateAbove, (policies.GateAbove(),), halts_in_training=True),
    "trm-every-round": Objective(None, policies.GateAbove, (policies.GateAbove(),)),
}
