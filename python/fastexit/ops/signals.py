"""The public signal ops."""

from torch import Tensor

from fastexit._core.checks import as_tensor
from fastexit._core.results import ReadoutSignals, StateChange
from fastexit._core.states import promote
from fastexit.ops import signal_ops


def readout_signals(logits: Tensor, previous: Tensor | None = None) -> ReadoutSignals:
    """What q = softmax(logits) says of its own certainty, from one read of the logits.

    The answer is argmax(logits), the confidence max(q), the margin max(q) minus the second largest
    and the entropy -sum(q * log(q)). With p = softmax(previous), kl is sum(p * log(p / q)). None of
    them has a gradient.

    Args:
        logits: [..., vocabulary]. An entry of -inf is left out of the vocabulary.
        previous: The previous round's logits, of the same shape.

    >>> import torch
    >>> result = readout_signals(torch.tensor([0.25, 0.75]).log(), torch.zeros(2))
    >>> result.answer, result.confidence, result.margin
    (tensor(1), tensor(0.7500), tensor(0.5000))
    >>> result.entropy, result.kl
    (tensor(0.5623), tensor(0.1438))
    """
    if previous is not None:
        logits, previous = promote("logits", logits, previous)
    return ReadoutSignals(*signal_ops.readout_signals(as_tensor("logits", logits), previous))


def state_change(state: Tensor, previous: Tensor) -> StateChange:
    """How far each [..., hidden] row moved in a round, in one pass and with no gradient.

    The distance is |state - previous|, and the relative change is that over |state|. A state that
    did not move has a relative change of 0, and a zero vector has a cosine of 0.

    >>> import torch
    >>> result = state_change(torch.tensor([3.0, 4.0]), torch.tensor([3.0, 0.0]))
    >>> result.distance, result.relative_change, result.cosine
    (tensor(4.), tensor(0.8000), tensor(0.6000))
    """
    return StateChange(*signal_ops.state_change(*promote("state", state, previous)))
