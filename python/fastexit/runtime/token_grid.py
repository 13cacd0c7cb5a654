"""Packed tokens, laid out as the padded batch that attention wants."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A blocking copy to a CUDA device would wait for all the work that is queued there."""
    return values.to(device, non_blocking=device.type == "cuda")


class CausalGrid(Protocol):
    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


class TokenGrid:
    """Maps [tokens, heads, head_dim] to [sequences, heads, longest, head_dim] and back.

    Only sequences that have a token take part. Padding follows a sequence's tokens and repeats its
    last one, so it is finite wherever they are, and causal attention never shows it to them.
    """

    def __init__(self, rows: Tensor, device: torch.device) -> None:
        """`rows` is each token's sequence, in order and on the CPU."""
        self.rows, sequence, self.counts = rows.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self.longest = int(self.counts.max()) if len(rows) else 0
        self._sequences = len(self.rows)
        self.starts = self.counts.cumsum(0) - self.counts
        self.ranks = torch.arange(len(rows), device="cpu") - self.starts[sequence]
        """Each token's place among those of its sequence."""
        self._cells = self._places = None
        if len(rows) != len(self.rows) * self.longest:
            ranks = torch.arange(self.longest, device="cpu").minimum(self.counts[:, None] - 1)
            self._cells = upload((self.starts[:, None] + ranks).flatten(), device)
            self._places = upload(sequence * self.longest + self.ranks, device)

    def spread(self, packed: Tensor) -> Tensor:
        if self._cells is not None:
            packed = packed.index_select(0, self._cells)
        return packed.reshape(self._sequences, self.longest, *packed.shape[1:]).transpose(1, 2)

    def pack(self, padded: Tensor) -> Tensor:
        packed = padded.transpose(1, 2).flatten(0, 1)
        return packed if self._places is None else packed.index_select(0, self._places)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each token sees itself and the earlier tokens of its sequence among these."""
        if not self.longest:
            return attend_to_nothing(query, key, value)
        query, key, value = self.spread(query), self.spread(key), self.spread(value)
        return self.pack(attention(query, key, value, None, is_causal=True))


class DenseGrid(TokenGrid):
    """Sequences of one length. It reads no values, so it can be compiled."""

    def __init__(self, batch: int, tokens: int) -> None:
        self._sequences, self.longest = batch, tokens if batch else 0
        self._cells = self._places = None


class RaggedGrid:
    """Sequences of any lengths, with one attention call for those within a factor of two.

    Padded to the longest, many short documents beside a long one would cost their product.
    """

    def __init__(self, rows: Tensor, device: torch.device) -> None:
        """`rows` is each token's sequence, in order and on the CPU."""
        _, sequence, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        self._cells = self._places = None
        self._shapes = [(len(counts), len(rows) // max(len(counts), 1))]
        if not counts.diff().any():
            return
        starts, classes = counts.cumsum(0) - counts, (counts.max() / counts).log2().long()
        self._shapes, first_cells = [], torch.empty_like(counts)
        cells: list[Tensor] = []
        for members in (classes == one for one in classes.unique()):
            own = counts[members, None]
            ranks = torch.arange(int(own.max()), device="cpu").minimum(own - 1)
            offsets = torch.arange(len(own), device="cpu") * ranks.shape[1]
            first_cells[members] = sum(len(earlier) for earlier in cells) + offsets
            cells.append((starts[members, None] + ranks).flatten())
            self._shapes.append((len(own), ranks.shape[1]))
        places = torch.arange(len(rows), device="cpu") + (first_cells - starts)[sequence]
        self._cells, self._places = upload(torch.cat(cells), device), upload(places, device)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._cells is None or self._places is None:
            return DenseGrid(*self._shapes[0]).attend_causally(query, key, value)
        sizes = [sequences * longest for sequences, longest in self._shapes]
        parts = [x.index_select(0, self._cells).split(sizes) for x in (query, key, value)]
        read = [
            DenseGrid(*shape).attend_causally(*own)
            for shape, *own in zip(self._shapes, *parts, strict=True)
        ]
        return (read[0] if len(read) == 1 else torch.cat(read)).index_select(0, self._places)


class MaskedGrid:
    """Rows of one length, with hidden tokens or several documents, in shapes that never vary.

    A mask would take [tokens, tokens]. Instead each head gets a few more features, whose product is
    exactly 0 between a query and a key that it may see, and hugely negative otherwise. For
    documents they are the bits of a rising number: a later one has a bit that an earlier one lacks.
    """

    # Exact in every float type. Its square outweighs any score, and float32 still resolves units.
    _WEIGHT = 2.0**10

    def __init__(self, visible: Tensor | None, documents: Tensor | None) -> None:
        """Each is [batch, tokens], and one may be None. A hidden token reads something finite."""
        marks = [] if visible is None else [visible[..., None]]
        if documents is not None:
            bits = torch.arange(15 if documents.shape[1] < 2**15 else 31, device=documents.device)
            marks.append(((documents[..., None] >> bits) & 1).bool())
        self._marks = torch.cat(marks, -1)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (batch, tokens, count), head_dim = self._marks.shape, query.shape[-1]
        if not batch or not tokens:
            return attend_to_nothing(query, key, value)
        added = count + -(head_dim + count) % 8  # As the fused kernels want.

        def extend(heads: Tensor, features: Tensor) -> Tensor:
            features = pad(features.flatten(0, 1).to(heads.dtype), (0, added - count))
            return torch.cat([heads, features[:, None].expand(-1, heads.shape[1], -1)], -1)

        grid = DenseGrid(batch, tokens)
        query = grid.spread(extend(query, self._marks * -self._WEIGHT))
        key = grid.spread(extend(key, ~self._marks * self._WEIGHT))
        read = attention(
            query, key, grid.spread(pad(value, (0, added))), None, True, scale=head_dim**-0.5
        )
        return grid.pack(read[..., :head_dim])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`mask` is [sequences, 1, queries, keys].

    With `enable_gqa`, a mask or float32 can take torch to its back end that holds every score.
    """
    batch, heads, queries, head_dim = query.shape
    groups = heads // key.shape[1]
    if groups > 1 and not is_causal:
        if mask is not None and mask.shape[-2] > 1:
            mask = mask.tile(groups, 1)
        folded = query.reshape(batch, key.shape[1], groups * queries, head_dim)
        read = scaled_dot_product_attention(folded, key, value, mask, scale=scale)
        return read.reshape(query.shape)
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def attend_to_nothing(query: Tensor, *others: Tensor | None) -> Tensor:
    """For zero tokens. DDP and FSDP wait for a gradient for the weights behind every input."""
    return query + sum(other.sum() for other in others if other is not None)
