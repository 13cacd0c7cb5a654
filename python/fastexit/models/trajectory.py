"""Every round of every token of a batch, for training and evaluation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.results import pytree
from fastexit._core.signals import Signals, present
from fastexit.models.observer import Head
from fastexit.runtime.packing import PackedTokens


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
            if ran is not None and len(ran) < len(self._tokens.rows):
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

    def signals(self) -> Signals:
        """Packed, each field [tokens, rounds]."""
        names = [name for name in self._fields if name not in ("states", "logits")]
        return Signals(**{name: self._stack(name) for name in names})

    def trajectory(self, index: Tensor) -> Trajectory:
        with without_autocast(index):
            found = {name: self._tokens.unpack(self._stack(name), 0) for name in self._fields}
        states, logits = found.pop("states"), found.pop("logits", None)
        index = self._tokens.unpack(index, -1)
        return Trajectory(states, logits, found.get("gate_logits"), Signals(**found), index)
