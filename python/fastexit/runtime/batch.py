"""Which rows of a batch are still looping, and the results of those that are not."""

import torch
from torch import Tensor

from fastexit.ops.rows import retire_rows
from fastexit.reference import rows as reference
from fastexit.runtime.layout import check_like, check_rows
from fastexit.runtime.rounds import AdaptiveResult, Rounds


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

    def count_exits(self, stop: Tensor) -> Tensor:
        if self.live < self.size:
            assert self._slots is not None
            stop = stop & (self._slots[: self.size] >= 0)
        return stop.count_nonzero()

    def retire(self, stop: Tensor | None, exits: int, size: int, round_index: int) -> None:
        """Stores the results of the `exits` rows that stop, and leaves a batch of `size` rows."""
        tensors = self._rounds.outputs()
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
        self._prepare(tensors)
        self._move(tensors, None, -1, round_index)
        return self._rounds.result(self._finished, self._index)

    def _prepare(self, outputs: list[Tensor]) -> None:
        if self._finished and outputs[0].shape[:1] == (self.size,):
            return  # The op compares the others with the first.
        check_rows("the state", outputs, self.size, self._device)
        if self._slots is None:
            self._slots = torch.arange(self._rows, device=self._device)
        self._finished = [tensor.new_empty(self._rows, *tensor.shape[1:]) for tensor in outputs]
        self._index = self._slots.new_empty(self._rows)

    def _move(
        self, tensors: list[Tensor], stop: Tensor | None, size: int, round_index: int
    ) -> list[Tensor]:
        assert self._slots is not None
        move = retire_rows
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors + self._finished):
            check_rows("the state", tensors, self.size, self._device)
            check_like("the state", tensors, self._finished)
            move = reference.retire_rows
        kept: list[Tensor] = move(
            tensors, self._finished, self._slots, stop, size, self._index, round_index
        )
        return kept
