"""What a stopping policy may see."""

from dataclasses import dataclass

from torch import Tensor

from fastexit._core.results import pytree


@pytree
@dataclass(frozen=True, eq=False, kw_only=True)
class Signals:
    """What a deployed system can observe. There is no place for labels.

    Every field is optional. For one round each is [rows]; recorded, each is [..., rounds]. A signal
    that needs a previous round is NaN in the first.
    """

    gate_probs: Tensor | None = None
    gate_logits: Tensor | None = None
    answer: Tensor | None = None
    confidence: Tensor | None = None
    margin: Tensor | None = None
    entropy: Tensor | None = None
    kl: Tensor | None = None
    distance: Tensor | None = None
    relative_change: Tensor | None = None
    cosine: Tensor | None = None
