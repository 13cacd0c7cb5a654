"""A layout in which sequences share the tokens of their common prefix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit.looped.grids import MASK_ROWS, Grid, attention, upload


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((k for k, (a, b) in pairs if a != b), min(len(one), len(other)))


class PrefixTree:
    """Each sequence reuses the tokens that it shares with the one before, and adds the rest.

    So tokens stand in depth-first order, and a token is seen by those from itself to the end of
    its subtree. Sorted sequences share the most.
    """

    ids: Tensor
    positions: Tensor
    paths: list[list[int]]
    """For each sequence, which of the packed tokens are its own."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        ends: list[int] = []
        path: list[int] = []
        self.paths, self.longest = [], max(map(len, sequences))
        for previous, sequence in zip([(), *sequences], [*sequences, ()], strict=True):
            shared = shared_length(previous, sequence)
            for token in path[shared:]:
                ends[token] = len(ids)
            path = path[:shared] + list(range(len(ids), len(ids) + len(sequence) - shared))
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            ends += [0] * (len(sequence) - shared)
            self.paths.append(path)
        self.paths.pop()  # Of the empty sequence, which ended every subtree.
        self._ends = torch.tensor(ends, device="cpu")
        self.ids, self.positions = (torch.tensor(x, device=device) for x in (ids, positions))

    def grid(self, running: Tensor | None = None) -> Grid:
        if running is None:
            return _TreeGrid(self._ends, self.positions)
        kept = running.cpu()
        return _TreeGrid(torch.searchsorted(kept, self._ends[kept]), self.positions[running])


class _TreeGrid:
    """A block of queries reads itself and the ancestors of its first token."""

    def __init__(self, ends: Tensor, positions: Tensor) -> None:
        self._ends, self._positions = upload(ends, positions.device), positions
        self._blocks: list[tuple[slice, Tensor]] = []
        seen = ends[:0]
        for start in range(0, len(ends), MASK_ROWS):
            own = slice(start, min(start + MASK_ROWS, len(ends)))
            seen = torch.cat(
                [seen[ends[seen] > start], torch.arange(start, own.stop, device="cpu")]
            )
            self._blocks.append((own, upload(seen, positions.device)))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        parts = []
        for own, seen in self._blocks:
            queries = seen[own.start - own.stop :, None]
            mask = (seen <= queries) & (queries < self._ends[seen])
            if window is not None:
                mask &= self._positions[own, None] - self._positions[seen] < window
            heads = query[own], key.index_select(0, seen), value.index_select(0, seen)
            queried, keys, values = (x.transpose(0, 1)[None] for x in heads)
            read = attention(queried, keys, values, mask[None, None], scale)
            parts.append(read[0].transpose(0, 1))
        with without_autocast(query):
            return torch.cat(parts)
