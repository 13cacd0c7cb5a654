"""The state ops as they are written in plain PyTorch, for [..., rounds, hidden] or a list."""

import torch


def each_round(states):
    return states if isinstance(states, list) else states.unbind(-2)


def stacked(states):
    return torch.stack(states, -2) if isinstance(states, list) else states


def mix_with_sum(states, weights):
    states = stacked(states)
    return (states * weights[..., None]).sum(-2).to(states.dtype)


def mix_with_matmul(states, weights):
    """Rounds the weights to the states' dtype."""
    states = stacked(states)
    return (weights.to(states.dtype)[..., None, :] @ states).squeeze(-2)


def mix_with_loop(states, weights):
    first, *rest = each_round(states)
    mixed = first * weights[..., :1]
    for k, state in enumerate(rest, 1):
        mixed = mixed + state * weights[..., k, None]
    return mixed.to(first.dtype)


def interpolate_with_loop(states, weights):
    first, *rest = each_round(states)
    mixed = first * weights[..., :1]
    for k, state in enumerate(rest, 1):
        mixed = state * weights[..., k, None] + mixed * (1 - weights[..., k, None])
    return mixed.to(first.dtype)


def select_with_gather(states, index):
    states = stacked(states)
    spread = index[..., None, None].expand(*index.shape, 1, states.shape[-1])
    return states.gather(-2, spread).squeeze(-2)


def select_with_rows(states, index):
    states = stacked(states)
    *rows, rounds, hidden = states.shape
    flat = torch.arange(index.numel(), device=index.device) * rounds + index.flatten()
    return states.view(-1, hidden).index_select(0, flat).view(*rows, hidden)


def select_with_where(states, index):
    selected, *rest = each_round(states)
    for k, state in enumerate(rest, 1):
        selected = torch.where(index[..., None] == k, state, selected)
    return selected
