"""Which rows of a batch are still looping, and the results of those that are not."""

import torch
from torch import Tensor

from fastexit.ops.direct import are_plain
from fastexit.ops.rows import RowMover, retire_rows
from fastexit.reference import rows as reference
from fastexit.runtime.layout import check_like, check_rows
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
        self._mover: RowMover | None = None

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
        tensors = self._rounds.outputs()
        if not self._finished:
            self._prepare(tensors)
        if size == self.size:
            self._move(tensors, stop, -1, round_index)
        else:
            tensors += self._rounds.remembered()
            self._rounds.replace(self._move(tensors, stop, size, round_index))
        self.size, self.live = size, self.live - exits

    def finish(self, round_index: int) -> AdaptiveResult:
        """Every row that is still live exits."""
        tensors = self._rounds.outputs()
        if self._slots is None:
            check_rows("the state", tensors, self.size, self._device)
            index = torch.full((self.size,), round_index, device=self._device)
            return self._rounds.result(tensors, index)
        # With no live row, this still ties the rounds that were run for other ranks into the
        # graph, so that every rank's backward pass meets the same collectives.
        if not self._finished:
            self._prepare(tensors)
        self._move(tensors, None, -1, round_index)
        return self._rounds.result(self._finished, self._index)

    def _prepare(self, outputs: list[Tensor]) -> None:
        check_rows("the state", outputs, self.size, self._device)
        if self._slots is None:
            self._slots = torch.arange(self._rows, device=self._device)
        self._finished = [tensor.new_empty(self._rows, *tensor.shape[1:]) for tensor in outputs]
        self._index = self._slots.new_empty(self._rows)
        if self._rounds.is_direct and are_plain(self._finished):
            self._mover = RowMover(self._finished, self._slots, self._index)

    def _move(
        self, tensors: list[Tensor], stop: Tensor | None, size: int, round_index: int
    ) -> list[Tensor]:
        if self._mover and self.size and are_plain(tensors, stop):
            return self._mover(tensors, stop, self.size, size, round_index)
        assert self._slots is not None
        check_rows("the state", tensors, self.size, self._device)
        move = retire_rows
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors + self._finished):
            check_like("the state", tensors, self._finished)
            move = reference.retire_rows
        kept: list[Tensor] = move(
            tensors, self._finished, self._slots, stop, size, self._index, round_index
        )
        return kept
