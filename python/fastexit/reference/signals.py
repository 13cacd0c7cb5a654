"""The signal ops. The functions of the same names in `fastexit` document them."""

from math import inf, nan

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fastexit._core.checks import as_tensor, result_dtype
from fastexit._core.results import ReadoutSignals, StateChange
from fastexit._core.states import check_readouts, check_state_pair, promote


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(result_dtype(tensor.dtype))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The sum of p * log(p / q) + q - p. No term is negative, so nothing cancels between them."""
    p, q, change = log_p.exp(), log_q.exp(), log_q - log_p
    terms = torch.where(change.abs() < 1, p * (change.expm1() - change), q - p - p * change)
    terms = torch.where(change == -inf, inf, terms)
    return torch.where(log_p == -inf, q, terms).sum(-1).clamp(min=0)


def readout_signals(logits: Tensor, previous: Tensor | None = None) -> ReadoutSignals:
    if previous is not None:
        logits, previous = promote("logits", logits, previous)
    check_readouts(as_tensor("logits", logits), previous)
    log_q = _widened(logits).log_softmax(-1)
    q = log_q.exp()
    first, second = q.topk(2).values.unbind(-1)
    return ReadoutSignals(
        answer=logits.argmax(-1),
        confidence=first,
        margin=first - second,
        entropy=torch.where(q == 0, 0, -q * log_q).sum(-1),
        kl=None if previous is None else _kl(_widened(previous).log_softmax(-1), log_q),
    )


def state_change(state: Tensor, previous: Tensor) -> StateChange:
    state, previous = promote("state", state, previous)
    check_state_pair(state, previous)
    state, previous = _widened(state), _widened(previous)
    distance, norm = vector_norm(state - previous, dim=-1), vector_norm(state, dim=-1)
    relative = torch.where(norm == inf, nan, distance / norm)
    norms = norm * vector_norm(previous, dim=-1)
    cosine = torch.where(distance == 0, 1, (state * previous).sum(-1) / norms).clamp(-1, 1)
    return StateChange(
        distance=distance,
        relative_change=torch.where(distance == 0, 0, relative),
        cosine=torch.where(norms.isfinite(), torch.where(norms == 0, 0, cosine), nan),
    )
