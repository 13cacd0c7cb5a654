"""Runs a policy on tokens that are each at a round of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.signals import Signals, present
from fastexit.engine.request import Sequence, Token
from fastexit.engine.rows import regroup, take
from fastexit.looped.cache import as_indices
from fastexit.looped.loop import Loop
from fastexit.looped.observer import Observer
from fastexit.looped.stages import Model, State
from fastexit.policies.base import check_stop
from fastexit.runtime.layout import Layout, check_like, check_rows

_MEMORY = "the policy's memory"
_POSITIONS_AHEAD = 1024


class Decision(NamedTuple):
    stops: list[bool]
    rounds: list[int]
    """The round whose readout chooses, as things stand."""
    hidden: Tensor | None = None
    """The coda's result in that round, if it may be an earlier one."""


class ExitRule:
    def __init__(self, model: Model, loop: Loop) -> None:
        assert loop.policy is not None
        self._policy, self._rounds, self._device = loop.policy, loop.rounds, model.device
        self._observe = Observer(model, loop.policy)
        self.needs_logits = self._observe.needs_logits
        self.in_hindsight = loop.rule.runs_every_round and (
            not loop.policy.is_live or loop.policy.has_own_decide
        )
        self._layout: Layout | None = None
        # Each has a row for each token that the last pass decided on.
        self._rows: dict[Token, int] = {}
        self._memory: list[Tensor] = []
        self._logits: list[Tensor] = []
        self._history: list[Tensor] = []

    def admit(self, sequence: Sequence) -> None:
        if not self.in_hindsight:
            generator = torch.Generator(self._device).manual_seed(sequence.seed)
            sequence.policy = self._policy.seeded(generator)
            self._draw(sequence, sequence.prompt)

    def _draw(self, sequence: Sequence, position: int) -> None:
        """Far ahead, so that the order of the draws does not depend on the passes."""
        assert sequence.policy is not None
        old = sequence.first_memory
        count = min(position + _POSITIONS_AHEAD, sequence.limit) - (len(old[0]) if old else 0)
        memory = sequence.policy.start(count, self._device)
        self._layout = self._layout or Layout(_MEMORY, memory)
        check_rows(_MEMORY, new := self._layout.tensors(memory), count, self._device)
        sequence.first_memory = [torch.cat(x) for x in zip(old, new, strict=True)] if old else new

    def _first_memories(self, tokens: list[Token]) -> list[list[Tensor]]:
        spans: dict[Sequence, slice] = {}
        for token in tokens:
            if not token.round:
                span = spans.get(token.sequence)
                start = token.position if span is None else span.start
                spans[token.sequence] = slice(start, token.position + 1)
        for sequence, span in spans.items():
            if sequence.first_memory and span.stop > len(sequence.first_memory[0]):
                self._draw(sequence, span.stop)
        return [[x[span] for x in sequence.first_memory] for sequence, span in spans.items()]

    def __call__(
        self,
        tokens: list[Token],
        state: State,
        previous: Tensor,
        hidden: Tensor | None,
        logits: Tensor | None,
    ) -> Decision:
        """`previous` is the looped tensor before this round, and `hidden` the coda's result."""
        numbers = [token.round for token in tokens]
        rounds = as_indices(numbers, self._device)
        rows = [self._rows[token] if token.round else -1 for token in tokens]
        self._rows = {token: row for row, token in enumerate(tokens)}
        # A token in its first round reads none of these, so any row will do for it.
        earlier = [max(row, 0) for row in rows]
        previous_logits = take(self._logits, earlier)[0] if self._logits else None
        is_first = min(numbers) == 0 and rounds == 0
        signals = self._observe(state, previous, logits, previous_logits, is_first)
        if logits is not None and self._observe.compares_logits:
            self._logits = [logits]
        is_last = [number == self._rounds - 1 for number in numbers]
        if self.in_hindsight:
            assert hidden is not None
            return Decision(is_last, *self._decide(signals, hidden, rounds, earlier))

        assert self._layout is not None
        memory = regroup(self._memory, [*self._first_memories(tokens)], rows)
        stepped, stop = self._policy.step(self._layout.build(memory), signals, rounds)
        check_stop(stop, len(tokens))
        self._memory = self._layout.tensors(stepped)
        check_like(_MEMORY, self._memory, memory)
        return Decision([a or b for a, b in zip(stop.tolist(), is_last, strict=True)], numbers)

    def _decide(
        self, signals: Signals, hidden: Tensor, rounds: Tensor, earlier: list[int]
    ) -> tuple[list[int], Tensor]:
        """Remembers every round for `decide`. The newest stands in for those still to run."""
        found = present(signals)
        is_new = torch.arange(self._rounds, device=self._device) >= rounds[:, None]
        newest = [x[:, None] for x in (hidden, *found.values())]
        self._history = states, *seen = [
            torch.where(is_new.view(*is_new.shape, *[1] * (new.dim() - 2)), new, old)
            for new, old in zip(newest, take(self._history, earlier) or newest, strict=True)
        ]
        index = self._policy.decide(Signals(**dict(zip(found, seen, strict=True)))).minimum(rounds)
        return index.tolist(), states[torch.arange(len(index), device=self._device), index]
