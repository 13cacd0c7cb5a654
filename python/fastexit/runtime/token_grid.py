"""Packed tokens, laid out as the padded batch that attention wants."""

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A blocking copy to a CUDA device would wait for all the work that is queued there."""
    return values.to(device, non_blocking=device.type == "cuda")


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


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool = False
) -> Tensor:
    """`mask` is [sequences, 1, queries, keys].

    With `enable_gqa`, a mask or float32 can take torch to its back end that holds every score.
    """
    attend = torch.nn.functional.scaled_dot_product_attention
    batch, heads, queries, head_dim = query.shape
    groups = heads // key.shape[1]
    if groups == 1:
        return attend(query, key, value, mask, is_causal=is_causal)
    if is_causal:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        return attend(query, key, value, mask, is_causal=True)
    if mask is not None and mask.shape[-2] > 1:
        mask = mask.tile(groups, 1)
    folded = query.reshape(batch, key.shape[1], groups * queries, head_dim)
    return attend(folded, key, value, mask).reshape(query.shape)


def attend_to_nothing(query: Tensor, *others: Tensor | None) -> Tensor:
    """For zero tokens. DDP and FSDP wait for a gradient for the weights behind every input."""
    return query + sum(other.sum() for other in others if other is not None)
