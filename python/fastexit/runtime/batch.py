"""Which rows of a batch are still looping, and the results of those that are not."""

import torch
from torch import Tensor

from fastexit.ops.retire_rows import RowMover
from fastexit.runtime.layout import check_rows
from fastexit.runtime.rounds import AdaptiveResult, Rounds

# Up to here, counting in Python is quicker than one more op.
_FEW_ROWS = 64


class Batch:
    """Of `size` rows, `live` are unfinished. The others are idle: stepped, but never read."""

    def __init__(self, rounds: Rounds, rows: int, device: torch.device) -> None:
        self._rounds, self._rows, self._device = rounds, rows, device
        self.size = self.live = rows
        # Neither is made when all rows exit together, as a batch of one always does.
        self._slots: Tensor | None = None
        self._finished: list[Tensor] = []

    def pad(self, size: int) -> None:
        """Before the first round: adds idle copies of row 0."""
        places = torch.arange(size, device=self._device)
        self._slots = torch.where(places < self.size, places, -1)
        self._rounds.reorder(self._slots.clamp(min=0))
        self.size = size

    def among_live(self, stop: Tensor) -> Tensor:
        if self._slots is None or self.live == self.size:
            return stop
        return stop & (self._slots[: self.size] >= 0)

    def count_exits(self, stop: Tensor) -> int:
        """The round's one host sync."""
        if self.live < self.size:
            stop = self.among_live(stop)
        return stop.tolist().count(True) if self.size <= _FEW_ROWS else int(stop.count_nonzero())

    def retire(self, stop: Tensor | None, exits: int, size: int, round_index: int) -> None:
        """Stores the results of the `exits` rows that stop, and leaves a batch of `size` rows."""
        if size == self.size:
            self._move(stop, -1, round_index)
        else:
            self._rounds.replace(self._move(stop, size, round_index))
        self.size, self.live = size, self.live - exits

    def finish(self, round_index: int) -> AdaptiveResult:
        """Every row that is still live exits."""
        if self._slots is None:
            check_rows("the state", outputs := self._rounds.outputs(), self.size, self._device)
            index = torch.full((self.size,), round_index, device=self._device)
            return self._rounds.result(outputs, index)
        # With no live row, this still ties the rounds that were run for other ranks into the
        # graph, so that every rank's backward pass meets the same collectives.
        self._move(None, -1, round_index)
        return self._rounds.result(self._finished, self._index)

    def _move(self, stop: Tensor | None, size: int, round_index: int) -> list[Tensor]:
        rounds, tensors = self._rounds, self._rounds.outputs()
        if stop is None or not self._finished:  # Otherwise `stop` holds the op to the batch's size.
            rounds.check_state(self.size, self._device, self._finished)
        if not self._finished:
            if self._slots is None:
                self._slots = torch.arange(self._rows, device=self._device)
            self._finished = [x.new_empty(self._rows, *x.shape[1:]) for x in tensors]
            self._index = self._slots.new_empty(self._rows)
            self._mover = RowMover(self._finished, self._slots, self._index)
        if size >= 0:
            tensors += rounds.remembered()
        try:
            return self._mover(tensors, stop, size, round_index)
        except ValueError:  # Said again in the caller's terms.
            rounds.check_state(self.size, self._device, self._finished)
            rounds.check_memory(self.size, self._device, ())
            raise
