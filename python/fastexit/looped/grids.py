"""Causal attention among packed tokens, laid out as the padded batch that torch wants."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from fastexit._core.autocast import without_autocast

MASK_ROWS = 256
"""A mask covers so many queries at a time, so that its memory is linear in the length."""


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A blocking copy to a CUDA device would wait for all the work that is queued there."""
    return values.to(device, non_blocking=device.type == "cuda")


class Grid(Protocol):
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Each token sees itself and the earlier tokens of its sequence, within the window."""


class DenseGrid:
    """Sequences of one length. It reads no values, so it can be compiled.

    `ranks` is each token's index in its sequence, where tokens may be missing or padding.
    """

    def __init__(self, batch: int, tokens: int, ranks: Tensor | None = None) -> None:
        self._shape, self._ranks = (batch, tokens), ranks

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if not query.shape[0]:
            # DDP and FSDP wait for a gradient for the weights behind every input.
            return query.sum(2, keepdim=True).to(value.dtype) + value.sum((0, 1)) + key.sum()
        query, key, value = (
            x.reshape(*self._shape, *x.shape[1:]).transpose(1, 2) for x in (query, key, value)
        )
        if window is None:
            read = attention(query, key, value, None, scale)
        else:
            read = self._attend_in_window(query, key, value, scale, window)
        return read.transpose(1, 2).flatten(0, 1)

    def _first_key(self, query: int, window: int) -> int:
        return max(query - window + 1, 0)

    def _attend_in_window(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        columns = torch.arange(self._shape[1], device=query.device)
        ranks = columns[None] if self._ranks is None else self._ranks.view(self._shape)
        parts = []
        for start in range(0, self._shape[1], MASK_ROWS):
            own = slice(start, start + MASK_ROWS)
            seen = slice(self._first_key(start, window), own.stop)
            mask = columns[own, None] >= columns[seen]
            mask = mask & (ranks[:, None, own, None] - ranks[:, None, None, seen] < window)
            parts.append(
                attention(query[:, :, own], key[:, :, seen], value[:, :, seen], mask, scale)
            )
        with without_autocast(query):
            return torch.cat(parts, 2)


class RaggedGrid:
    """Sequences of any lengths, with one attention call for those within a factor of two.

    Padded to the longest, many short documents beside a long one would cost their product.
    """

    def __init__(self, rows: Tensor, ranks: Tensor) -> None:
        """Each token's sequence, in order and on the CPU; and its index there, on the device."""
        self._ranks, device = ranks, ranks.device
        _, sequence, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        self._cells = self._token_cells = None
        self._shapes = [(len(counts), len(rows) // max(len(counts), 1))]
        if not counts.diff().any():
            return
        starts, classes = counts.cumsum(0) - counts, (counts.max() / counts).log2().long()
        self._shapes, first_cells = [], torch.empty_like(counts)
        cells: list[Tensor] = []
        for members in (classes == one for one in classes.unique()):
            own = counts[members, None]
            columns = torch.arange(int(own.max()), device="cpu").minimum(own - 1)
            offsets = torch.arange(len(own), device="cpu") * columns.shape[1]
            first_cells[members] = sum(len(earlier) for earlier in cells) + offsets
            cells.append((starts[members, None] + columns).flatten())
            self._shapes.append((len(own), columns.shape[1]))
        token_cells = torch.arange(len(rows), device="cpu") + (first_cells - starts)[sequence]
        self._cells, self._token_cells = (
            upload(torch.cat(cells), device),
            upload(token_cells, device),
        )

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._cells is None or self._token_cells is None:
            return DenseGrid(*self._shapes[0], self._ranks).attend(query, key, value, scale, window)
        sizes = [sequences * longest for sequences, longest in self._shapes]
        parts = [
            x.index_select(0, self._cells).split(sizes) for x in (self._ranks, query, key, value)
        ]
        read = [
            DenseGrid(shape[0], shape[1], ranks).attend(queries, keys, values, scale, window)
            for shape, ranks, queries, keys, values in zip(self._shapes, *parts, strict=True)
        ]
        return (read[0] if len(read) == 1 else torch.cat(read)).index_select(0, self._token_cells)


class MaskedGrid(DenseGrid):
    """Rows of one length, with hidden tokens or several documents, in shapes that never vary.

    A mask would take [tokens, tokens]. Instead each head gets a few more features, whose product is
    exactly 0 between a query and a key that it may see, and hugely negative otherwise. For
    documents they are the bits of a rising number: a later one has a bit that an earlier one lacks.
    """

    # Exact in every float type. Its square outweighs any score, and float32 still resolves units.
    _WEIGHT = 2.0**10

    def __init__(self, visible: Tensor | None, documents: Tensor | None, ranks: Tensor) -> None:
        """`visible` and `documents` are [batch, tokens], and one of them may be None."""
        marks = [] if visible is None else [visible[..., None]]
        if documents is not None:
            bits = torch.arange(15 if documents.shape[1] < 2**15 else 31, device=documents.device)
            marks.append(((documents[..., None] >> bits) & 1).bool())
        self._marks = torch.cat(marks, -1)
        super().__init__(self._marks.shape[0], self._marks.shape[1], ranks)

    def _first_key(self, query: int, window: int) -> int:
        return 0  # Any amount of padding may lie inside a window.

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        count = self._marks.shape[2]
        added = count + -(query.shape[2] + count) % 8  # As the fused kernels want.

        def extend(heads: Tensor, features: Tensor) -> Tensor:
            features = pad(features.flatten(0, 1).to(heads.dtype), (0, added - count))
            return torch.cat([heads, features[:, None].expand(-1, heads.shape[1], -1)], -1)

        query = extend(query, self._marks * -self._WEIGHT)
        key = extend(key, ~self._marks * self._WEIGHT)
        read = super().attend(query, key, pad(value, (0, added)), scale, window)
        return read[..., : value.shape[2]]


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """On [sequences, heads, tokens, size]. `mask` is [sequences, 1, queries, keys]; None is causal.

    With `enable_gqa`, a mask or float32 can take torch to its back end that holds every score.
    """
    batch, heads, queries, size = query.shape
    groups = heads // key.shape[1]
    if groups > 1 and mask is not None:
        folded = query.reshape(batch, key.shape[1], groups * queries, size)
        read = scaled_dot_product_attention(folded, key, value, mask.tile(groups, 1), scale=scale)
        return read.reshape(batch, heads, queries, value.shape[3])
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    )
