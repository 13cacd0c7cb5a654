"""The output head as a user would write it in PyTorch, with every round's logits held."""

import fastexit as fx
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from benchmarks.baselines.losses import loss_with_loop


def head_loss(states: Tensor, weight: Tensor, targets: Tensor, gates: Tensor) -> Tensor:
    logits = linear(states.flatten(0, 1), weight).float()
    each = targets[:, None].expand(gates.shape).flatten()
    return loss_with_loop(cross_entropy(logits, each, reduction="none").view(gates.shape), gates)


def head_readout(states: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A round at a time, with the fused signals. It gives the entropies and the losses."""
    previous, entropies, losses = None, [], []
    for state in states.unbind(1):
        logits = linear(state, weight)
        entropies.append(fx.readout_signals(logits, previous).entropy)
        losses.append(cross_entropy(logits.float(), targets, reduction="none"))
        previous = logits
    return torch.stack(entropies, -1), torch.stack(losses, -1)
