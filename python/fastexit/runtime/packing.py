"""Packs the tokens of a padded batch, and unpacks them again."""

import torch
from torch import Tensor

from fastexit._core.checks import (
    INTEGER_DTYPES,
    as_tensor,
    assert_values,
    check_device,
    check_dtype,
)


def _as_mask(name: str, mask: Tensor, like: Tensor) -> Tensor:
    # An additive float mask has zeros at the real tokens, and would be read inverted.
    check_dtype(name, as_tensor(name, mask), (torch.bool, *INTEGER_DTYPES))
    check_device(name, mask, like.device)
    if mask.shape != like.shape[:2]:
        raise ValueError(f"{name} must have shape {list(like.shape[:2])}, got {list(mask.shape)}")
    if mask.dtype is not torch.bool:  # An additive integer mask, or ids of packed documents.
        assert_values(f"{name} must hold only 0 and 1", mask, lambda x: (x < 0) | (x > 1))
    return mask.bool()


def keep_where(mask: Tensor, values: Tensor, other: Tensor | int) -> Tensor:
    """`mask` spans the leading axes of `values`."""
    fill = other if isinstance(other, Tensor) else values.new_full((), other)
    return torch.where(mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())), values, fill)


class PackedTokens:
    """Maps [batch, tokens, ...] to [real tokens, ...] and back. Without a mask both are views.

    `keeps_padding` packs the padding too, so that no shape depends on the values of the mask.
    """

    rows: Tensor
    """Each token's sequence."""
    positions: Tensor
    """How many real tokens of its sequence come before each."""

    def __init__(
        self, name: str, mask: Tensor | None, like: Tensor, keeps_padding: bool = False
    ) -> None:
        self.shape = batch, tokens = like.shape[:2]
        self.mask = mask = None if mask is None else _as_mask(name, mask, like)
        self.keeps_padding, self.is_dense = keeps_padding, mask is None or keeps_padding
        if mask is None or keeps_padding:
            self.rows = torch.arange(batch, device=like.device).repeat_interleave(tokens)
        else:
            self.rows, self._columns = mask.nonzero().unbind(1)
        if mask is None:
            self.lengths = torch.full((batch,), tokens, device=like.device)
            self.positions = torch.arange(tokens, device=like.device).repeat(batch)
        else:
            self.lengths, self.positions = mask.sum(1), self.pack(mask.cumsum(1)) - 1

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_dense else padded[self.rows, self._columns]

    def unpack(self, packed: Tensor, padding: Tensor | int) -> Tensor:
        if self.is_dense:
            padded = packed.reshape(*self.shape, *packed.shape[1:])
            return padded if self.mask is None else keep_where(self.mask, padded, padding)
        if not isinstance(padding, Tensor):
            padding = packed.new_full((), padding).expand(*self.shape, *packed.shape[1:])
        return padding.index_put((self.rows, self._columns), packed)
