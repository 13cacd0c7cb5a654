"""One small block, applied again and again, with one exit gate a sequence."""

from typing import NamedTuple

import fastexit as fx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.study.tasks import Task

WIDTH, HIDDEN, GATE_WIDTH = 32, 64, 16


class State(NamedTuple):
    hidden: Tensor  # [rows, length, WIDTH]
    embedded: Tensor  # The input, which every round sees again.


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))


class WindowBlock(nn.Module):
    """Sees a token and the two before it, so news travels two positions a round."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp, self.norm = mlp(3 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        padded = F.pad(hidden + embedded, (0, 0, 2, 0))
        window = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
        return self.norm(hidden + self.mlp(window))


class PointerBlock(nn.Module):
    """Each output slot sums up the slots before it, and with that looks up one input token.

    Nothing marks a position, so a slot can be right only after those before it are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.summary = nn.Linear(WIDTH, WIDTH)
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp, self.norm = mlp(2 * WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        earlier = F.pad(self.summary(hidden[:, :-1]).cumsum(1), (0, 0, 1, 0))
        matches = self.query(earlier) @ self.key(embedded).mT / WIDTH**0.5
        # Attention to the first match is an exit distribution, over tokens in place of rounds.
        found = fx.exit_mass(logits=matches, tail="drop") @ embedded
        return self.norm(found + self.mlp(torch.cat([earlier, found], -1)))


class Gate(nn.Module):
    """The maximum over tokens lets one unfinished token hold the sequence back."""

    def __init__(self) -> None:
        super().__init__()
        self.features, self.logit = nn.Linear(WIDTH, GATE_WIDTH), nn.Linear(GATE_WIDTH, 1)
        nn.init.constant_(self.logit.bias, -2.0)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.logit(self.features(hidden).relu().amax(-2)).squeeze(-1)


class LoopedModel(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.embedding = nn.Embedding(task.symbols, WIDTH)
        self.block = PointerBlock() if task.pointer else WindowBlock()
        self.readout = nn.Linear(WIDTH, task.classes)
        self.gate = Gate()

    def start(self, tokens: Tensor) -> State:
        embedded = self.embedding(tokens)
        return State(torch.zeros_like(embedded), embedded)

    def advance(self, state: State) -> State:
        return State(self.block(*state), state.embedded)

    def step(self, state: State, round_index: int | Tensor) -> tuple[State, fx.Signals]:
        """One round, as `fx.run_adaptive` takes it, for a policy that reads the gate."""
        state = self.advance(state)
        return state, fx.Signals(gate_logits=self.gate(state.hidden))

    def forward(self, tokens: Tensor, rounds: int) -> Tensor:
        """The hidden states of every round, [rows, rounds, length, WIDTH]."""
        state, hidden = self.start(tokens), []
        for _ in range(rounds):
            state = self.advance(state)
            hidden.append(state.hidden)
        return torch.stack(hidden, 1)
