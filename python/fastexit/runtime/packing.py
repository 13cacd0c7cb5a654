"""The real tokens of a padded batch, side by side."""

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_tensor, check_device, check_dtype, check_values


class PackedTokens:
    """Maps [batch, tokens, ...] to [real tokens, ...] and back. Without a mask both are views."""

    rows: Tensor
    """Each token's sequence."""
    positions: Tensor
    """How many real tokens of its sequence come before each."""

    def __init__(self, name: str, mask: Tensor | None, like: Tensor) -> None:
        self.shape = batch, tokens = like.shape[:2]
        self.is_dense = mask is None
        if mask is None:
            self.lengths = torch.full((batch,), tokens, device=like.device)
            self.rows = torch.arange(batch, device=like.device).repeat_interleave(tokens)
            self.positions = torch.arange(tokens, device=like.device).repeat(batch)
            return
        # An additive float mask has zeros at the real tokens, and would be read upside down.
        check_dtype(name, as_tensor(name, mask), (torch.bool, *INTEGER_DTYPES))
        check_device(name, mask, like.device)
        if mask.shape != self.shape:
            raise ValueError(f"{name} must have shape {list(self.shape)}, got {list(mask.shape)}")
        if mask.dtype is not torch.bool:  # So would an integer one, or the ids of packed texts.
            check_values(f"{name} must hold only 0 and 1", mask, lambda x: (x < 0) | (x > 1))
        mask = mask.bool()
        self.lengths = mask.sum(1)
        self.rows, self._columns = mask.nonzero().unbind(1)
        self.positions = self.pack(mask.cumsum(1)) - 1

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_dense else padded[self.rows, self._columns]

    def unpack(self, packed: Tensor, padding: Tensor | int) -> Tensor:
        if self.is_dense:
            return packed.reshape(*self.shape, *packed.shape[1:])
        if not isinstance(padding, Tensor):
            padding = packed.new_full((), padding).expand(*self.shape, *packed.shape[1:])
        return padding.index_put((self.rows, self._columns), packed)
