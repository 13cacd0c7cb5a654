"""Which round's readout chooses a token, for tokens that are each at a round of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.signals import Signals, present
from fastexit.models.decoding.rows import along_rows
from fastexit.models.observer import Observer
from fastexit.policies.base import Policy
from fastexit.policies.combinations import AnyOf
from fastexit.policies.hindsight import Hindsight
from fastexit.runtime.layout import Layout, check_like, check_rows
from fastexit.runtime.rounds import check_stop

_MEMORY = "the policy's memory"


class Verdict(NamedTuple):
    """What is known of some tokens after a round. Every tensor has rows first."""

    memory: list[Tensor]
    is_final: Tensor
    round: Tensor
    """The round whose readout chooses, as things stand."""
    state: Tensor
    """That round's."""
    logits: Tensor | None = None
    """Of that state, if the signals took them."""


class Judge:
    """Without a policy, the last round chooses."""

    watches_every_round = False

    def __init__(self, rounds: int) -> None:
        self._last = rounds - 1

    def start(self, draws: Tensor) -> list[Tensor]:
        """The memory of tokens before their first round. `draws` numbers them within the call."""
        return []

    def __call__(
        self, memory: list[Tensor], state: Tensor, previous: Tensor, rounds: Tensor
    ) -> Verdict:
        return Verdict(memory, rounds == self._last, rounds, state)


class _Observing(Judge):
    """The memory starts with the logits of the round before, if a signal compares them."""

    watches_every_round = True

    def __init__(self, rounds: int, policy: Policy, observe: Observer, like: Tensor) -> None:
        super().__init__(rounds)
        self._policy, self._observe = policy, observe
        self._no_signals, logits = observe(like[:0], like[:0], None, True)
        self._blanks = []
        if logits is not None and observe.compares_logits:
            self._blanks.append(logits.new_zeros(1, logits.shape[1]))

    def start(self, draws: Tensor) -> list[Tensor]:
        return [blank.expand(len(draws), *blank.shape[1:]) for blank in self._blanks]

    def _signals(
        self, memory: list[Tensor], state: Tensor, previous: Tensor, rounds: Tensor
    ) -> tuple[Signals, Tensor | None, list[Tensor], list[Tensor]]:
        """The signals and logits; the next memory's start; and the rest of this one."""
        earlier = memory[0] if self._observe.compares_logits else None
        signals, logits = self._observe(state, previous, earlier, rounds == 0)
        kept = [] if earlier is None or logits is None else [logits]
        return signals, logits, kept, memory[len(kept) :]


class _FirstMemory:
    """Each token's is made ahead, so that one that starts again draws the same."""

    def __init__(self, policy: Policy, tokens: int, device: torch.device) -> None:
        first = policy.start(tokens, device)
        self.layout = Layout(_MEMORY, first)
        self._tensors = self.layout.tensors(first)
        check_rows(_MEMORY, self._tensors, tokens, device)

    def of(self, draws: Tensor) -> list[Tensor]:
        return [x.index_select(0, draws) for x in self._tensors]


class LiveJudge(_Observing):
    def __init__(
        self, rounds: int, policy: Policy, observe: Observer, like: Tensor, tokens: int
    ) -> None:
        super().__init__(rounds, policy, observe, like)
        self._first = _FirstMemory(policy, tokens, like.device)

    def start(self, draws: Tensor) -> list[Tensor]:
        return [*super().start(draws), *self._first.of(draws)]

    def __call__(
        self, memory: list[Tensor], state: Tensor, previous: Tensor, rounds: Tensor
    ) -> Verdict:
        signals, logits, kept, own = self._signals(memory, state, previous, rounds)
        stepped, stop = self._policy.step(self._first.layout.build(own), signals, rounds)
        check_stop(stop, len(rounds))
        check_like(_MEMORY, found := self._first.layout.tensors(stepped), own)
        return Verdict([*kept, *found], stop | (rounds == self._last), rounds, state, logits)


class HindsightJudge(_Observing):
    """Remembers every round for `decide`. The newest stands in for those still to run."""

    def __init__(self, rounds: int, policy: Policy, observe: Observer, like: Tensor) -> None:
        super().__init__(rounds, policy, observe, like)
        self._every_round = torch.arange(rounds, device=like.device)
        found = (like, *present(self._no_signals).values())
        self._blanks += [x.new_zeros(1, rounds, *x.shape[1:]) for x in found]

    def __call__(
        self, memory: list[Tensor], state: Tensor, previous: Tensor, rounds: Tensor
    ) -> Verdict:
        signals, _, kept, rest = self._signals(memory, state, previous, rounds)
        found, is_new = present(signals), self._every_round >= rounds[:, None]
        histories, own = rest[: 1 + len(found)], rest[1 + len(found) :]
        states, *seen = (
            torch.where(along_rows(is_new, old), new[:, None], old)
            for old, new in zip(histories, (state, *found.values()), strict=True)
        )
        index = self._decide(Signals(**dict(zip(found, seen, strict=True))), own).minimum(rounds)
        chosen = states.gather(1, index[:, None, None].expand(-1, 1, state.shape[1]))[:, 0]
        return Verdict([*kept, states, *seen, *own], rounds == self._last, index, chosen)

    def _decide(self, signals: Signals, own: list[Tensor]) -> Tensor:
        return self._policy.decide(signals)


class RetracingJudge(HindsightJudge):
    """Steps a policy as `decide` does, with an int for the round and no demand on later memory."""

    def __init__(
        self, rounds: int, policy: Policy, observe: Observer, like: Tensor, tokens: int
    ) -> None:
        super().__init__(rounds, policy, observe, like)
        self._first = _FirstMemory(policy, tokens, like.device)

    def start(self, draws: Tensor) -> list[Tensor]:
        return [*super().start(draws), *self._first.of(draws)]

    def _decide(self, signals: Signals, own: list[Tensor]) -> Tensor:
        return self._policy._decide_from(signals, lambda *_: self._first.layout.build(own))


def needs_every_round(policy: Policy) -> bool:
    """Where every round runs anyway, a user's own `decide` has the last word."""
    if isinstance(policy, AnyOf) and any(map(needs_every_round, policy.policies)):
        return True
    is_own = not type(policy).decide.__module__.startswith("fastexit.")
    return is_own or isinstance(policy, Hindsight)


def judge_rounds(judge: Judge, states: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The exit state and index of the call's first tokens, which have run every round."""
    draws = torch.arange(len(states[0]), device=states[0].device)
    memory, chosen, index = judge.start(draws), states[0], torch.zeros_like(draws)
    is_open = torch.ones_like(draws, dtype=torch.bool)
    for now, state in enumerate(states):
        verdict = judge(memory, state, states[max(now - 1, 0)], torch.full_like(draws, now))
        chosen = torch.where(is_open[:, None], verdict.state, chosen)
        index = torch.where(is_open, verdict.round, index)
        memory, is_open = verdict.memory, is_open & ~verdict.is_final
    return chosen, index
