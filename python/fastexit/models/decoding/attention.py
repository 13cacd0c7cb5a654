"""Attention for the lanes of a pass, planned on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastexit.ops.decode import decode_attention
from fastexit.ops.launch import has_kernels
from fastexit.reference import decode as reference
from fastexit.runtime.cache import KVCache
from fastexit.runtime.token_grid import upload


@dataclass
class LaneAttention:
    """One pass's plan, which each layer calls."""

    layers: list[list[Tensor]]
    targets: Tensor
    planes: Tensor | slice
    mask: Tensor
    needs_entries: bool
    has_kernel: bool

    def __call__(
        self, layer: int, query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Tensor:
        keys, values = self.layers[layer]
        if key is None or value is None:  # Then there are no targets.
            key = value = query[:, : keys.shape[2]]
        query, key, value = (x.to(keys.dtype) for x in (query, key, value))
        attend = decode_attention if self.has_kernel else reference.decode_attention
        read: Tensor = attend(query, key, value, keys, values, self.targets, self.planes, self.mask)
        return read


class LaneCache:
    """Takes over a `KVCache` after the prompt.

    The cache's last `width` positions are spare: a lane with nothing to store writes to its own.
    Dropping a token clears nothing, since no lane sees a later position than its own.
    """

    def __init__(self, cache: KVCache, width: int) -> None:
        self.rule, self.capacity = cache.rule, cache.max_tokens - width
        self._layers, self._width = cache._layers, width
        keys = self._layers[0][0]
        _, self._slots, heads, self._stride, _ = keys.shape
        self._has_kernel = keys.is_cpu and has_kernels(keys)
        self._positions = torch.arange(self._stride, device=keys.device)
        self._head_offsets = torch.arange(heads, device=keys.device) * self._stride
        self._every_slot = torch.arange(self._slots, device=keys.device)
        if self.rule == "skip":
            self._rounds_run = upload(cache._filled.sum(1), keys.device)

    def attention(
        self,
        lanes: Tensor,
        positions: Tensor,
        rounds: Tensor,
        is_live: Tensor,
        length: int,
        has_every_lane: bool,
        common_round: int | None,
    ) -> LaneAttention:
        """`length` covers every position. `common_round` is given if all lanes share it."""
        rows = lanes // self._width
        writes, slots, needs_entries = is_live, rounds, True
        if self.rule == "share_first":
            writes, slots = is_live & (rounds == 0), torch.zeros_like(rounds)
            needs_entries = not common_round if has_every_lane else bool(writes.any())
        columns = torch.where(writes, positions, self.capacity + lanes % self._width)
        first, written = rows * self._slots, slots[:, None]
        if self.rule == "copy_exit":  # To the later slots too, until their rounds replace it.
            written = written.maximum(self._every_slot)
        cells = (first[:, None] + written) * (len(self._head_offsets) * self._stride)
        targets = (cells + columns[:, None])[..., None] + self._head_offsets

        is_unseen = self._positions[:length] > positions[:, None]
        if self.rule == "skip":
            self._rounds_run.index_put_((rows, columns), rounds + 1)
            is_unseen = is_unseen | (self._rounds_run[rows, :length] <= rounds[:, None])
        mask = self._layers[0][0].new_zeros(is_unseen.shape).masked_fill_(is_unseen, -torch.inf)

        planes: Tensor | slice = first + slots
        if has_every_lane and not self._has_kernel:  # torch would gather, unless they are a view.
            if self._slots in (1, self._width):
                planes = slice(None)
            elif common_round is not None:
                planes = slice(common_round, None, self._slots)
        targets = targets if needs_entries else targets[:, :0]
        return LaneAttention(self._layers, targets, planes, mask, needs_entries, self._has_kernel)
