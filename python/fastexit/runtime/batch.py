"""Which rows of a batch are still looping, and the results of those that are not."""

import torch
from torch import Tensor
from torch.nn import functional

from fastexit.runtime.layout import check_rows, join_rows
from fastexit.runtime.rounds import AdaptiveResult, Rounds

# Up to here, counting in Python is quicker than one more op.
_FEW_ROWS = 64


class Batch:
    """Of `size` rows, `live` are unfinished. The others are idle: stepped, but never read."""

    def __init__(self, rounds: Rounds, rows: int, device: torch.device) -> None:
        self._rounds, self._device = rounds, device
        self.size = self.live = rows
        self._is_live: Tensor | None = None  # None while no row is idle.
        self._origins: Tensor | None = None  # Each row's index in the input. None until rows move.
        # For each round with exits: its rows' origins, their exit index and their outputs.
        self._exits: list[list[Tensor]] = []

    def pad(self, size: int) -> None:
        """Before the first round: adds idle copies of row 0."""
        positions = torch.arange(size, device=self._device)
        self.size, self._is_live = size, positions < self.live
        self._rounds.reorder(positions * self._is_live)

    def count_exits(self, stop: Tensor | None) -> int:
        """How many live rows stop, from a host sync. None stops every row."""
        if stop is None:
            return self.live
        stop = self._among_live(stop)
        return stop.tolist().count(True) if self.size <= _FEW_ROWS else int(stop.count_nonzero())

    def retire(self, stop: Tensor | None, size: int, round_index: int) -> None:
        """Stores the results of the rows that stop, and leaves a batch of `size` rows."""
        if stop is None:
            stop = torch.ones(self.size, dtype=torch.bool, device=self._device)
        rounds, exiting = self._rounds, self._among_live(stop).nonzero().view(-1)
        outputs = self._checked_outputs()
        stored = [x.index_select(0, exiting) for x in outputs]
        self._store(self._origins_of(exiting), round_index, stored)
        self.live -= exiting.shape[0]
        goes_on = self._among_live(~stop)
        if size == self.size:
            self._is_live = goes_on
            return
        kept, self._is_live = goes_on.nonzero().view(-1), None
        if self.live < size:
            kept = functional.pad(kept, (0, size - self.live))
            self._is_live = torch.arange(size, device=self._device) < self.live
        check_rows(
            "the policy's memory", memory := rounds.memory_tensors(), self.size, self._device
        )
        rounds.replace([x.index_select(0, kept) for x in outputs + memory])
        self.size, self._origins = size, self._origins_of(kept)

    def finish(self, round_index: int) -> AdaptiveResult:
        """Every row that is still live exits."""
        if not self._exits and self._is_live is None:
            check_rows("the state", outputs := self._rounds.outputs(), self.size, self._device)
            index = torch.full((self.size,), round_index, device=self._device)
            return self._rounds.result(outputs, index)
        # Even with no live row, this adds the rounds that were run for other ranks to the autograd
        # graph, so that every rank's backward pass runs the same collectives.
        if self._is_live is None and self._origins is not None:
            self._store(self._origins, round_index, self._checked_outputs())
        else:
            self.retire(None, self.size, round_index)
        origins, *exits = join_rows(self._exits)
        self._exits.clear()
        order = origins.argsort()
        index, *outputs = (x.index_select(0, order) for x in exits)
        return self._rounds.result(outputs, index)

    def _among_live(self, flags: Tensor) -> Tensor:
        return flags if self._is_live is None else flags & self._is_live

    def _origins_of(self, rows: Tensor) -> Tensor:
        return rows if self._origins is None else self._origins.index_select(0, rows)

    def _checked_outputs(self) -> list[Tensor]:
        earlier = self._exits[0][2:] if self._exits else ()
        return self._rounds.checked_outputs(self.size, self._device, earlier)

    def _store(self, origins: Tensor, round_index: int, outputs: list[Tensor]) -> None:
        self._exits.append([origins, torch.full_like(origins, round_index), *outputs])
