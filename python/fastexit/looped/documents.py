"""The documents of a batch: one in each row, or several where `position_ids` return to 0."""

import torch
from torch import Tensor

from fastexit._core.checks import (
    INTEGER_DTYPES,
    as_tensor,
    assert_values,
    check_device,
    check_dtype,
)
from fastexit.looped.grids import DenseGrid, Grid, MaskedGrid, RaggedGrid
from fastexit.runtime.packing import PackedTokens

IGNORED = -100


class Documents:
    positions: Tensor
    """Of each packed token, as the model encodes it."""

    def __init__(
        self, tokens: PackedTokens, position_ids: Tensor | None, limit: int | None
    ) -> None:
        self._tokens, self.positions = tokens, tokens.positions
        self.longest = tokens.shape[1]
        self._numbers = None  # [batch, tokens]: how many documents have started in the row.
        if position_ids is None:
            return
        if as_tensor("position_ids", position_ids).shape == (1, tokens.shape[1]):
            position_ids = position_ids.expand(tokens.shape)
        position_ids = self._at_real_tokens("position_ids", position_ids, 0)
        limit = min(limit or 2**62, 2**62)
        assert_values(
            f"position_ids must be in [0, {limit}), by the model's max_positions",
            position_ids,
            lambda values: (values < 0) | (values >= limit),
        )
        self.positions = positions = tokens.pack(position_ids)
        falls = (positions < positions.roll(1)) & (tokens.positions > 0)
        assert_values(
            "position_ids may fall only to 0, which starts a document",
            tokens.unpack(positions * falls, 0),
            lambda values: values > 0,
        )
        self._numbers = tokens.unpack((positions == 0).long(), 0).cumsum(1)

    def _at_real_tokens(self, name: str, values: Tensor, padding: int) -> Tensor:
        tokens = self._tokens
        check_dtype(name, as_tensor(name, values), INTEGER_DTYPES)
        check_device(name, values, tokens.rows.device)
        if values.shape != tokens.shape:
            raise ValueError(
                f"{name} must have the shape of input_ids, {list(tokens.shape)}, "
                f"got {list(values.shape)}"
            )
        return values.long() if tokens.mask is None else values.long().where(tokens.mask, padding)

    def numbers(self) -> Tensor:
        """[batch, tokens], where an axis may be 1: a number that each document has alone."""
        batch, width = self._tokens.shape
        rows = torch.arange(batch, device=self.positions.device)[:, None]
        return rows if self._numbers is None else rows * (width + 1) + self._numbers

    def targets(self, labels: Tensor, vocabulary: int) -> Tensor:
        """For each packed token, the label of the next real token of its document."""
        labels = self._at_real_tokens("labels", labels, IGNORED)
        assert_values(
            f"labels must be in [0, {vocabulary}), or {IGNORED}",
            labels,
            lambda values: ((values < 0) & (values != IGNORED)) | (values >= vocabulary),
        )
        tokens, width = self._tokens, labels.shape[1]
        if self._numbers is not None:
            labels = labels.masked_fill(tokens.unpack(self.positions, 0) == 0, IGNORED)
        shifted = torch.nn.functional.pad(labels, (0, 1), value=IGNORED)[:, 1:]
        if tokens.mask is not None:
            # The last column holds no label, and stands for "no real token follows".
            columns = torch.arange(width, device=labels.device)
            before_real = columns.where(tokens.mask.roll(-1, 1), width - 1)
            nearest = before_real.flip(1).cummin(1).values.flip(1)
            shifted = shifted.gather(1, nearest).where(tokens.mask, IGNORED)
        return tokens.pack(shifted)

    def grid(self, running: Tensor | None = None) -> Grid:
        """Attention among all the tokens, or the `running` ones, as `Unroll` gives those."""
        tokens, numbers = self._tokens, self._numbers
        if tokens.mask is None and numbers is None and running is None:
            return DenseGrid(*tokens.shape)
        if tokens.keeps_padding:
            visible = tokens.mask if running is None else tokens.unpack(running, 0)
            return MaskedGrid(visible, numbers, tokens.positions)
        owners = tokens.rows if numbers is None else tokens.pack(self.numbers())
        own = slice(None) if running is None else running
        return RaggedGrid(owners[own].cpu(), tokens.positions[own])
