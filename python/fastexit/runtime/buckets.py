"""Sorts a stream's inputs into buckets by shape, since only rows of one shape can share a batch."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit.runtime.layout import Layout, check_rows, count_rows

RowShapes = tuple[torch.Size, ...]


class Input(NamedTuple):
    number: int
    rows: int
    tensors: list[Tensor]


class Buckets:
    """One bucket runs at a time, that of the oldest input. Inputs of other shapes wait.

    Results are yielded in order, so everything that is read after a waiting input stays in memory.
    Once that reaches `lookahead` rows, the running bucket ends.
    """

    layout: Layout
    device: torch.device

    def __init__(self, inputs: Iterator[Any], lookahead: int) -> None:
        self._inputs, self._lookahead = inputs, lookahead
        self._count = self._rows_read = 0
        self._kinds: list[tuple[torch.dtype, int]] = []
        # Each input is paired with the rows read before it. The oldest input's bucket is first.
        self._waiting: dict[RowShapes, deque[tuple[int, Input]]] = {}

    def __iter__(self) -> Iterator[Iterator[Input]]:
        while self._waiting or self._set_aside(self._read()):
            yield self._bucket(next(iter(self._waiting)))

    def _bucket(self, shapes: RowShapes) -> Iterator[Input]:
        own = self._waiting.pop(shapes)
        while own:
            yield own.popleft()[1]
        while not self._waiting or self._rows_held() < self._lookahead:
            if (found := self._read()) is None:
                return
            if found[0] == shapes:
                yield found[1]
            else:
                self._set_aside(found)

    def _rows_held(self) -> int:
        return self._rows_read - next(iter(self._waiting.values()))[0][0]

    def _set_aside(self, found: tuple[RowShapes, Input] | None) -> bool:
        if found is None:
            return False
        shapes, one = found
        if one.number:  # The iterator may write its next input over this one.
            one = one._replace(tensors=[tensor.clone() for tensor in one.tensors])
        before = self._rows_read - max(one.rows, 1)
        self._waiting.setdefault(shapes, deque()).append((before, one))
        return True

    def _read(self) -> tuple[RowShapes, Input] | None:
        for state in self._inputs:
            if not self._count:
                self.layout = Layout("each input's state", state)
            tensors = self.layout.tensors(state)
            rows, device = count_rows("each input", tensors)
            kinds = [(x.dtype, x.dim()) for x in tensors]
            if not self._count:
                self.device, self._kinds = device, kinds
            if device != self.device:
                check_rows("each input", tensors, rows, self.device)
            if kinds != self._kinds:
                self._refuse(kinds)
            self._count += 1
            self._rows_read += max(rows, 1)  # An empty input has a result to keep too.
            return tuple([x.shape[1:] for x in tensors]), Input(self._count - 1, rows, tensors)
        return None

    def _refuse(self, kinds: list[tuple[torch.dtype, int]]) -> None:
        position = next(k for k, kind in enumerate(kinds) if kind != self._kinds[k])
        expected, found = (
            f"{x[position][0]} with {x[position][1]} axes" for x in (self._kinds, kinds)
        )
        raise ValueError(
            f"tensor {position} of each input must keep its dtype and number of axes: "
            f"expected {expected}, got {found}"
        )
