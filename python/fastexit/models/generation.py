"""Batched decoding in which no sequence waits for another's rounds.

A round costs one read of the weights however few sequences take part. So each pass through the
layers takes every unfinished sequence, at whatever round and position it has reached: one that has
exited starts its next token while the others loop on.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.results import pytree
from fastexit._core.signals import Signals
from fastexit.models.config import DecoderConfig
from fastexit.models.layers import Stack, rotary
from fastexit.models.observer import Observer
from fastexit.models.passes import Pass, observe_all
from fastexit.models.sampling import Sampler
from fastexit.policies.base import Policy
from fastexit.runtime.cache import KVCache
from fastexit.runtime.layout import Layout
from fastexit.runtime.packing import PackedTokens
from fastexit.runtime.rounds import check_stop
from fastexit.runtime.token_grid import upload


@pytree
@dataclass(frozen=True, eq=False)
class Generation:
    """The result of `LoopedDecoder.generate`."""

    tokens: Tensor
    """[batch, prompt + max_new_tokens]. A sequence that has ended repeats its end of text."""
    index: Tensor
    """[batch, max_new_tokens]: the round whose readout chose each token, or -1 after the end."""


@dataclass
class _Exits:
    places: Tensor  # In the batch, on the host.
    logits: Tensor
    index: Tensor


@dataclass
class Decoding:
    """One call of `generate`. Rows, positions and rounds stay on the host, where caches plan."""

    stack: Stack
    config: DecoderConfig
    cache: KVCache
    policy: Policy | None
    observe: Observer
    sample: Sampler
    end_tokens: Tensor
    max_new_tokens: int

    def run(self, prompt: PackedTokens, embedded: Tensor, exits_in_prompt: bool) -> Generation:
        """Returns the new tokens alone."""
        batch, device = len(prompt.lengths), embedded.device
        self._tokens = torch.zeros(batch, self.max_new_tokens, dtype=torch.int64, device=device)
        self._index = torch.full_like(self._tokens, -1)
        self._lengths = prompt.lengths.cpu()
        self._rows, self._positions = torch.arange(batch, device="cpu"), self._lengths - 1
        self._rounds = torch.zeros_like(self._rows)
        self._hidden = embedded.new_empty(batch, embedded.shape[1])
        self._logits: Tensor | None = None
        self._memory: Any = None

        skips_rounds = self.policy is not None and self.cache.rule != "full"
        prefill = Pass(self.stack, self.config, embedded, prompt.rows, prompt.positions, self.cache)
        last = prompt.lengths.cumsum(0) - 1
        if skips_rounds and exits_in_prompt:
            states, index = prefill.until_exit(self.cache.rounds, self.policy, self.observe)
            self._emit(_Exits(self._rows, self.observe.readout(states[last]), index[last]))
        else:
            self._emit(self._select(prefill.every_round(self.cache.rounds, last)))
        while len(self._rows):
            if exits := self._one_round() if skips_rounds else self._every_round():
                self._emit(exits)

        ends = (self._index >= 0).sum(1, keepdim=True) - 1
        tokens = torch.where(self._index >= 0, self._tokens, self._tokens.gather(1, ends))
        return Generation(tokens, self._index)

    def _every_round(self) -> _Exits:
        tokens = Pass(
            self.stack, self.config, self._hidden, self._rows, self._positions, self.cache
        )
        return self._select(tokens.every_round(self.cache.rounds))

    def _select(self, states: list[Tensor]) -> _Exits:
        places, state = torch.arange(len(self._rows), device="cpu"), states[-1]
        if self.policy is None:
            index = torch.full_like(places, len(states) - 1)
        else:
            signals: list[Signals] = []
            observe_all(states, self.observe, lambda _, __, found, ___: signals.append(found))
            index = self.policy.decide(Signals.stack(signals))
            with without_autocast(state):
                state = torch.stack(states)[index, places.to(state.device)]
        return _Exits(places, self.observe.readout(state), index)

    def _one_round(self) -> _Exits | None:
        assert self.policy is not None
        previous, rounds = self._hidden, self._rounds
        if self._memory is None:
            self._memory = self.policy.start(len(rounds), previous.device)
        attend = self.cache.attention(rounds, self._rows, self._positions)
        turns = rotary(self.config, self._positions, previous)
        self._hidden = state = self.stack.run_round(previous, turns, attend)
        round_index = upload(rounds, state.device)
        signals, self._logits = self.observe(state, previous, self._logits, round_index == 0)
        self._memory, stop = self.policy.step(self._memory, signals, round_index)
        check_stop(stop, len(rounds))
        self._rounds = rounds + 1
        places = (stop.cpu() | (self._rounds == self.cache.rounds)).nonzero()[:, 0]
        if not len(places):
            return None
        logits = (
            self.observe.readout(state[places]) if self._logits is None else self._logits[places]
        )
        return _Exits(places, logits, rounds[places])

    def _emit(self, exits: _Exits) -> None:
        """Chooses the tokens of the sequences that exit, and starts them on the next."""
        places, tokens = exits.places, self.sample(exits.logits)
        rows, positions = self._rows[places], self._positions[places] + 1
        made = positions - self._lengths[rows]
        self._tokens[rows, made] = tokens
        self._index[rows, made] = exits.index.to(tokens.device)
        self._positions[places], self._rounds[places] = positions, 0
        self._hidden[places] = self.stack.embed_tokens(tokens)

        ended = made == self.max_new_tokens - 1
        if len(self.end_tokens):
            ended |= torch.isin(tokens.cpu(), self.end_tokens)
        kept = None
        if ended.any():
            kept = torch.ones_like(self._rows, dtype=torch.bool).index_put_((places,), ~ended)
            kept = kept.nonzero()[:, 0]
            self._rows, self._positions = self._rows[kept], self._positions[kept]
            self._rounds, self._hidden = self._rounds[kept], self._hidden[kept]
            self._logits = None if self._logits is None else self._logits[kept]
        if self._memory is not None:
            self._restart_policy(places, kept)

    def _restart_policy(self, places: Tensor, kept: Tensor | None) -> None:
        assert self.policy is not None
        layout = Layout("the policy's memory", self._memory)
        fresh = layout.tensors(self.policy.start(len(places), self._hidden.device))
        memory = [
            old.index_put((places,), new)
            for old, new in zip(layout.tensors(self._memory), fresh, strict=True)
        ]
        self._memory = layout.build(memory if kept is None else [x[kept] for x in memory])
