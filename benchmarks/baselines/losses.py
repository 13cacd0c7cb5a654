"""Ouro's objective as a user would write it in PyTorch: with scans, and with a loop."""

from torch import Tensor
from torch.nn.functional import logsigmoid, pad

ENTROPY_WEIGHT = 0.1


def loss_with_scans(losses: Tensor, logits: Tensor) -> Tensor:
    used = logits[..., :-1].float()
    log_mass = pad(logsigmoid(-used).cumsum(-1), (1, 0)) + pad(logsigmoid(used), (0, 1))
    return (log_mass.exp() * (losses + ENTROPY_WEIGHT * log_mass)).sum(-1).mean()


def loss_with_loop(losses: Tensor, logits: Tensor) -> Tensor:
    *earlier, last = losses.unbind(-1)
    total = log_reach = logits.new_zeros((), dtype=losses.dtype)
    for loss, logit in zip(earlier, logits.float().unbind(-1), strict=False):
        log_stop = logsigmoid(logit)
        log_mass = log_reach + log_stop
        total = total + log_mass.exp() * (loss + ENTROPY_WEIGHT * log_mass)
        log_reach = log_mass - logit
    return (total + log_reach.exp() * (last + ENTROPY_WEIGHT * log_reach)).mean()
