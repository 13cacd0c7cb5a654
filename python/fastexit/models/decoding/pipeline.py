"""One decoding pass, with its bookkeeping. A pass never waits for the device.

A round costs one read of the weights however few tokens take part. So a pass takes a token from
every lane, at whatever round and position it has reached. With one lane a sequence, a token starts
when the one before has left. With one for each round, lane r runs round r and then hands its token
on, and the first lane takes the newest choice at once, even if that is only a guess so far. When a
choice changes, the tokens behind it are dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.models.config import DecoderConfig
from fastexit.models.decoding.attention import LaneCache
from fastexit.models.decoding.judges import Judge, Verdict
from fastexit.models.decoding.rows import Rows, along_rows
from fastexit.models.layers import Rotary, Stack, rotary
from fastexit.models.sampling import NO_TOKEN, Sampler

_NO_CHOICE = NO_TOKEN - 1


class Lanes(NamedTuple):
    """Each tensor is [batch * width, ...]."""

    place: Tensor
    """Among the new tokens, that of the one that this lane chooses."""
    round: Tensor
    is_live: Tensor
    is_open: Tensor
    """Live, and not yet at its exit. Under "full", a lane runs on after that."""
    choice: Tensor
    hidden: Tensor
    memory: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [*self[:-1], *self.memory]

    @staticmethod
    def of(tensors: list[Tensor]) -> "Lanes":
        place, rounds, is_live, is_open, choice, hidden, *memory = tensors
        return Lanes(place, rounds, is_live, is_open, choice, hidden, memory)


class Pipeline:
    """Its tensors keep their addresses if `keeps_shapes`, so that a pass can be replayed."""

    def __init__(
        self,
        stack: Stack,
        config: DecoderConfig,
        readout: Callable[[Tensor], Tensor],
        judge: Judge,
        sample: Sampler,
        cache: LaneCache,
        end_tokens: Tensor,
        lengths: Tensor,
        *,
        rounds: int,
        width: int,
        new: int,
        keeps_shapes: bool,
    ) -> None:
        self._stack, self._readout, self._judge, self._sample = stack, readout, judge, sample
        self._cache, self._end_tokens, self._keeps_shapes = cache, end_tokens, keeps_shapes
        self._last_round, self._width, self._new = rounds - 1, width, new
        batch, device = len(lengths), lengths.device
        self._sequences = torch.arange(batch, device=device)
        self._every_lane = torch.arange(batch * width, device=device)
        self._sequence_of = self._every_lane // width
        self._is_first = self._every_lane % width == 0
        self._lane_before = self._every_lane.view(batch, width).roll(1, 1).flatten()
        self._prompt_end = lengths[self._sequence_of] - 1
        positions = torch.arange(cache.capacity, device=device)
        self._turns = rotary(config, positions, stack.embed_tokens(positions[:0]))

        # The last column takes the writes of lanes that have nothing to say.
        self.tokens = torch.zeros(batch, new + 1, dtype=torch.int64, device=device)
        self.index = torch.zeros_like(self.tokens)
        self.started = torch.ones_like(self._sequences)
        """How many tokens of each sequence are chosen, guessed or in a lane."""
        self.passes = torch.zeros((), dtype=torch.int64, device=device)

    def begin(self, state: Tensor, index: Tensor) -> None:
        """Chooses the first tokens from the prompts' exits."""
        self.tokens[:, 0] = self._sample(self._readout(state), self._sequences)
        self.index[:, 0] = index
        fresh, goes_on = self._next_lanes()
        starts = self._is_first & goes_on[self._sequence_of]
        spread = Lanes.of([x[self._sequence_of] for x in fresh.tensors()])
        self.lanes = spread._replace(is_live=starts, is_open=starts.clone())
        self.started += goes_on

    def advance(self, length: int, common_round: int | None, guesses: bool) -> None:
        """Runs a pass over the cache's first `length` positions.

        Without `guesses`, a token is read out only at its exit, and `common_round` may name the
        round of all live lanes.
        """
        lanes = self.lanes
        self.passes += lanes.is_live.any()
        running = Rows(lanes.is_live, self._keeps_shapes)
        hidden = running.put(lanes.hidden, self._run_round(running, length, common_round))
        lanes = lanes._replace(hidden=hidden)
        if self._judge.watches_every_round or common_round in (None, self._last_round):
            lanes = self._move_on(self._choose(lanes, guesses), guesses)
        else:
            lanes = self._handed_on(lanes)
        if self._keeps_shapes:
            for old, new in zip(self.lanes.tensors(), lanes.tensors(), strict=True):
                old.copy_(new)
        else:
            self.lanes = lanes

    def count_final(self) -> Tensor:
        """How many of each sequence's tokens can no longer change."""
        return self._first_place(self.lanes, self.lanes.is_open).minimum(self.started)

    def find_common_round(self) -> int | None:
        """The round of all live lanes, if they share one. This waits for the device."""
        rounds = set(self.lanes.round[self.lanes.is_live].tolist())
        return rounds.pop() if len(rounds) == 1 else None

    def _first_place(self, lanes: Lanes, among: Tensor) -> Tensor:
        return torch.where(among, lanes.place, self._new).view(-1, self._width).amin(1)

    def _run_round(self, running: Rows, length: int, common_round: int | None) -> Tensor:
        lanes = self.lanes
        positions, rounds = self._prompt_end + lanes.place, lanes.round
        if self._keeps_shapes:  # An idle lane reads the first entry of the first round.
            positions, rounds = positions * lanes.is_live, rounds * lanes.is_live
        own, positions, rounds, is_live, hidden = map(
            running.take, (self._every_lane, positions, rounds, lanes.is_live, lanes.hidden)
        )
        attend = self._cache.attention(
            own, positions, rounds, is_live, length, self._keeps_shapes, common_round
        )
        turns = Rotary(*(x.index_select(0, positions) for x in self._turns))
        return self._stack.run_round(hidden, turns, attend)

    def _choose(self, lanes: Lanes, guesses: bool) -> Lanes:
        """Stores the choices and exits, and drops what followed a choice that has changed."""
        judged = Rows(lanes.is_open, self._keeps_shapes)
        if judged.is_empty:
            return lanes
        rounds = lanes.round * lanes.is_open if self._keeps_shapes else lanes.round
        verdict = self._judge(
            [judged.take(x) for x in lanes.memory],
            *map(judged.take, (lanes.hidden, self.lanes.hidden, rounds)),
        )
        memory = [judged.put(*pair) for pair in zip(lanes.memory, verdict.memory, strict=True)]
        read = Rows(verdict.is_final | guesses, self._keeps_shapes)
        if read.is_empty:
            return lanes._replace(memory=memory)
        draws = judged.take(self._draws(lanes.place, self._sequence_of))
        choice = judged.put(
            lanes.choice, read.put(judged.take(lanes.choice), self._read(verdict, read, draws))
        )
        exits = judged.put(lanes.is_open, verdict.is_final)
        changed = choice != lanes.choice
        self._store(self.tokens, lanes, changed, choice)
        self._store(self.index, lanes, exits, judged.put(lanes.round, verdict.round))

        newest = self._first_place(lanes, changed)
        self.started.clamp_(max=newest + 1)
        stays = lanes.place <= newest[self._sequence_of]
        is_live, is_open = lanes.is_live & stays, lanes.is_open & stays & ~exits
        return lanes._replace(is_live=is_live, is_open=is_open, choice=choice, memory=memory)

    def _read(self, verdict: Verdict, read: Rows, draws: Tensor) -> Tensor:
        known = verdict.logits
        logits = self._readout(read.take(verdict.state)) if known is None else read.take(known)
        return self._sample(logits, read.take(draws))

    def _store(self, table: Tensor, lanes: Lanes, among: Tensor, values: Tensor) -> None:
        table.index_put_((self._sequence_of, torch.where(among, lanes.place, self._new)), values)

    def _draws(self, places: Tensor, sequences: Tensor) -> Tensor:
        return places.clamp(max=self._new - 1) * len(self._sequences) + sequences

    def _next_lanes(self) -> tuple[Lanes, Tensor]:
        """A lane for each sequence's next token, and whether the sequence has such a token."""
        place = self.started.clone()
        last = self.tokens.gather(1, place[:, None] - 1)
        goes_on = (place < self._new) & (last != self._end_tokens).all(1)
        hidden = self._stack.embed_tokens(last[:, 0].clamp(min=0))
        memory = self._judge.start(self._draws(place, self._sequences))
        rounds, choice = torch.zeros_like(place), torch.full_like(place, _NO_CHOICE)
        return Lanes(place, rounds, goes_on, goes_on, choice, hidden, memory), goes_on

    def _handed_on(self, lanes: Lanes) -> Lanes:
        """Each token at its next round, in the lane that runs it."""
        lanes = lanes._replace(round=lanes.round + 1)
        if self._width == 1:
            return lanes
        return Lanes.of([x.index_select(0, self._lane_before) for x in lanes.tensors()])

    def _move_on(self, lanes: Lanes, guesses: bool) -> Lanes:
        fresh, goes_on = self._next_lanes()
        waits = lanes.is_open.view(-1, self._width).any(1)
        is_live = lanes.is_open
        if self._cache.rule == "full":  # Later tokens, if there are any, read every round.
            is_needed = (waits | goes_on)[self._sequence_of]
            is_live = lanes.is_live & (lanes.round < self._last_round) & is_needed
        starts = goes_on if guesses else goes_on & ~waits
        if self._width == 1:
            starts = starts & ~is_live
        self.started += starts

        moved, new = self._handed_on(lanes._replace(is_live=is_live)).tensors(), fresh.tensors()
        if self._width > 1:
            new = [x.index_select(0, self._sequence_of) for x in new]
            starts = self._is_first & starts[self._sequence_of]
        pairs = zip(new, moved, strict=True)
        return Lanes.of([torch.where(along_rows(starts, old), own, old) for own, old in pairs])
