"""The signal ops as they are written in plain PyTorch."""

import torch
from torch.linalg import vector_norm


def _from_top_two(logits, previous, top_two):
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    answer, first, second = top_two(log_q)
    signals = [answer, first.exp(), first.exp() - second.exp(), -(log_q.exp() * log_q).sum(-1)]
    if previous is not None:
        log_p = previous.log_softmax(-1, dtype=torch.float32)
        signals.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return signals


def _topk(values):
    top, places = values.topk(2)
    return places[..., 0], top[..., 0], top[..., 1]


def _two_maxima(values):
    first, answer = values.max(-1)
    is_answer = torch.arange(values.shape[-1], device=values.device) == answer[..., None]
    return answer, first, values.masked_fill(is_answer, -torch.inf).amax(-1)


def readout_with_topk(logits, previous):
    return _from_top_two(logits, previous, _topk)


def readout_with_maxima(logits, previous):
    """The compiler can fuse these, and not topk."""
    return _from_top_two(logits, previous, _two_maxima)


def change_with_norms(state, previous):
    state, previous = state.float(), previous.float()
    distance, norm = vector_norm(state - previous, dim=-1), vector_norm(state, dim=-1)
    cosine = (state * previous).sum(-1) / (norm * vector_norm(previous, dim=-1))
    return [distance, distance / norm, cosine]
