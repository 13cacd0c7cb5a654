"""A small looped model whose rows want different depths, and its full unroll."""

import fastexit as fx
import torch
from fastexit import policies
from torch import nn
from torch.utils._pytree import tree_map

ROUNDS = 6
POLICIES = [
    policies.CdfThreshold(0.8),
    policies.Act(min_rounds=2),
    policies.FixedDepth(3),
    policies.Patience(1),
    policies.DistanceBelow(1.0),
    policies.AnyOf(policies.CdfThreshold(0.95), policies.Patience(2)),
]


class Toy(nn.Module):
    """In float64, so that the batch's size moves no exit."""

    def __init__(self):
        super().__init__()
        self.block, self.gate = nn.Linear(4, 4), nn.Linear(4, 1)
        self.double()
        self.sizes = []

    def forward(self, state, round_index):
        self.sizes.append(len(state["input"]))
        hidden = torch.tanh(3 * self.block(state["hidden"]) + state["input"])
        signals = fx.Signals(
            gate_logits=4 * self.gate(hidden)[:, 0] + 0.3 * round_index - 1,
            answer=hidden.argmax(1),
            distance=(hidden - state["hidden"]).norm(dim=1),
        )
        return {"input": state["input"], "nothing": None, "hidden": hidden}, signals


def make_state(rows, device="cpu"):
    hidden, given = torch.randn(2, rows, 4, dtype=torch.float64, device=device)
    return {"hidden": hidden, "input": given, "nothing": None}


def unroll(step, state):
    """The hidden states [rows, rounds, 4] and the recorded signals."""
    states, signals = [], []
    for round_index in range(ROUNDS):
        state, observed = step(state, round_index)
        states.append(state["hidden"])
        signals.append(observed)
    return torch.stack(states, 1), fx.Signals.stack(signals)


def select(step, state, policy):
    states, signals = unroll(step, state)
    index = policy.decide(signals)
    return {**state, "hidden": states[torch.arange(len(index)), index]}, index


def rows_of(state, rows):
    return tree_map(lambda x: None if x is None else x[rows], state)


def countdown(state, round_index):
    """Each row's state is the index at which `EntropyBelow(1)` stops it."""
    return state, fx.Signals(entropy=(state != round_index).float())
