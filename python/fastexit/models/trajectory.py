"""Every round of every token of a batch, for training and evaluation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.results import pytree
from fastexit._core.signals import Signals, present
from fastexit.models.observer import Head
from fastexit.runtime.packing import PackedTokens, keep_where


@pytree
@dataclass(frozen=True, eq=False)
class Trajectory:
    """The result of `LoopedDecoder.trajectory`.

    A round that a token did not run is NaN, or -1 in `signals.answer`. Padding is zero.
    """

    states: Tensor
    """[batch, tokens, rounds, hidden], as the output head takes them."""
    logits: Tensor | None
    """[batch, tokens, rounds, vocabulary]"""
    gate_logits: Tensor | None
    """[batch, tokens, rounds], or None from a model without a gate."""
    signals: Signals
    """Each field [batch, tokens, rounds]. Those of the readout come with `logits`."""
    index: Tensor
    """[batch, tokens]: where the policy exits, or the last round without one. Padding is -1."""
    loss: Tensor | None = None
    """With `labels`: the objective, as a mean over the tokens that have a label to predict."""
    round_losses: Tensor | None = None
    """With `labels`: each round's cross-entropy, [batch, tokens, rounds], without gradient. It is 0
    where a token has no label to predict. Without a gate, only a token's last round is read."""

    def __getitem__(self, index: int | slice | str) -> Any:
        """The loss, then any of logits, round_losses and gate_logits; or a field by name.

        transformers' Trainer takes the first as the loss, and the others as predictions.
        """
        if isinstance(index, str):
            return getattr(self, index)
        if index == 0 and self.loss is None:
            raise ValueError(
                "item 0 is the loss, and the model was given no labels. With transformers' "
                "Trainer, use a collator that makes them, and no label smoothing"
            )
        predictions = self.logits, self.round_losses, self.gate_logits
        return (self.loss, *(x for x in predictions if x is not None))[index]

    # Indexing alone would make Python iterate, over fields that vary with the call.
    __iter__ = None


class Recorder:
    """Collects the rounds of packed tokens."""

    def __init__(
        self, tokens: PackedTokens, rounds: int, for_readout: Head, keeps_logits: bool
    ) -> None:
        self._for_readout = for_readout
        self._tokens, self._rounds, self._keeps_logits = tokens, rounds, keeps_logits
        self._fields: dict[str, list[Tensor]] = {}

    def record(
        self, ran: Tensor | None, state: Tensor, signals: Signals, logits: Tensor | None
    ) -> None:
        found = {"states": self._for_readout(state), **present(signals)}
        if self._keeps_logits and logits is not None:
            found["logits"] = logits
        for name, values in found.items():
            if ran is not None and ran.dtype is torch.bool:
                values = keep_where(ran, values, self._not_run(values))
            elif ran is not None:
                with without_autocast(values):
                    values = self._not_run(values).index_put((ran,), values)
            self._fields.setdefault(name, []).append(values)

    def _not_run(self, like: Tensor) -> Tensor:
        nothing = like.new_full((), torch.nan if like.is_floating_point() else -1)
        return nothing.expand(len(self._tokens.rows), *like.shape[1:])

    def _stack(self, name: str) -> Tensor:
        rounds = self._fields[name]
        not_run = [self._not_run(rounds[0])] * (self._rounds - len(rounds))
        with without_autocast(rounds[0]):
            return torch.stack(rounds + not_run, 1)

    def packed(self, last: Tensor | None) -> Trajectory:
        """Each field [tokens, rounds, ...]. `last` is None if every token ran every round."""
        found = {name: self._stack(name) for name in self._fields}
        states, logits = found.pop("states"), found.pop("logits", None)
        if last is None:
            last = torch.full_like(self._tokens.rows, self._rounds - 1)
        return Trajectory(states, logits, found.get("gate_logits"), Signals(**found), last)


def unpacked(packed: Trajectory, tokens: PackedTokens) -> Trajectory:
    with without_autocast(packed.index):
        signals = Signals(**{k: tokens.unpack(x, 0) for k, x in present(packed.signals).items()})
        logits, losses = (
            None if x is None else tokens.unpack(x, 0) for x in (packed.logits, packed.round_losses)
        )
        states, index = tokens.unpack(packed.states, 0), tokens.unpack(packed.index, -1)
    return Trajectory(states, logits, signals.gate_logits, signals, index, packed.loss, losses)
