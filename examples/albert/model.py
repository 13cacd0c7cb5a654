"""ALBERT as a loop that can stop: one shared layer, and one head that reads every round."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AlbertConfig, AlbertModel

from examples.albert.sentences import LABELS, Batch


class State(NamedTuple):
    hidden: Tensor  # [rows, length, width]
    is_token: Tensor  # [rows, length]

    def pooled(self) -> Tensor:
        return (self.hidden * self.is_token[..., None]).sum(1) / self.is_token.sum(1, keepdim=True)


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        config = AlbertConfig.from_pretrained(name)
        if config.num_hidden_groups != 1:
            raise ValueError(f"{name} is no loop: it has {config.num_hidden_groups} layer groups")
        if config.hidden_act == "gelu_new":
            config.hidden_act = "gelu_pytorch_tanh"  # The same function, in one kernel.
        self.albert = AlbertModel.from_pretrained(name, config=config, add_pooling_layer=False)
        self.head = nn.Linear(config.hidden_size, len(LABELS))
        self.rounds = config.num_hidden_layers

    def start(self, batch: Batch) -> State:
        embedded = self.albert.embeddings(batch.tokens)
        return State(self.albert.encoder.embedding_hidden_mapping_in(embedded), batch.is_token)

    def advance(self, state: State) -> State:
        layer = self.albert.encoder.albert_layer_groups[0]
        return State(layer(state.hidden, state.is_token[:, None, None]), state.is_token)

    def forward(self, batch: Batch) -> Tensor:
        """The mean state of each sentence after every round, [rows, rounds, width]."""
        state, pooled = self.start(batch), []
        for _ in range(self.rounds):
            state = self.advance(state)
            pooled.append(state.pooled())
        return torch.stack(pooled, 1)

    def losses(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy of every round, [rows, rounds]."""
        targets = labels[:, None].expand(pooled.shape[:2])
        return nn.functional.cross_entropy(self.head(pooled).mT, targets, reduction="none")
