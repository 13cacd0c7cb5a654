"""A looped language model's loss as one would write it in plain PyTorch, on the same layers."""

import torch
from torch.nn import functional

ENTROPY_WEIGHT = 0.1


class Causal:
    """The least that a model asks of its context."""

    def __init__(self, batch, positions):
        self.batch, self.positions = batch, positions

    def checkpoint(self, layer, *inputs):
        return layer(*inputs, self)

    def attend(self, layer, *packed):
        query, key, value = (x.unflatten(0, (self.batch, -1)).transpose(1, 2) for x in packed)
        read = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return read.transpose(1, 2).flatten(0, 1)


def states_of(model, ids):
    hidden, states = model.model.embed_tokens(ids.flatten()), []
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids))
    for _ in range(model.config.rounds):
        hidden = model.run_round(hidden, Causal(len(ids), positions))
        states.append(hidden)
    return states


def plain_loss(model, ids):
    """Each round is read out alone, so that no logits are stacked or transposed."""
    states, targets = (
        states_of(model, ids),
        functional.pad(ids[:, 1:], (0, 1), value=-100).flatten(),
    )
    total, log_reach = 0, 0
    for state in states:
        losses = functional.cross_entropy(model.lm_head(state), targets, reduction="none")
        log_mass = log_reach
        if state is not states[-1]:
            gate = model.model.early_exit_gate(state)[:, 0].float()
            log_mass = log_reach + functional.logsigmoid(gate)
            log_reach = log_reach + functional.logsigmoid(-gate)
        total = total + log_mass.exp() * (losses + ENTROPY_WEIGHT * log_mass)
    counted = targets != -100
    return (total * counted).sum() / counted.sum()
