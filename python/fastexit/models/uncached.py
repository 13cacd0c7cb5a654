"""The cache rules for whole documents, as in training.

Nothing is written in place: the keys and values that a later round reads are results of the earlier
one. So a layer can be run again in the backward pass, and traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastexit.models.documents import Documents
from fastexit.models.layers import Rotary, Stack
from fastexit.runtime.cache import REENTRANT_CHECKPOINTING, CacheRule
from fastexit.runtime.token_grid import CausalGrid

Entries = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Recomputation:
    """Which layers run again in the backward pass, and the keywords of torch's `checkpoint`."""

    every_n_layers: int
    options: dict[str, Any]


class _Attend:
    """One layer in one round. `entries` is then what the next round starts from."""

    def __init__(
        self, rule: CacheRule, grid: CausalGrid, running: Tensor | None, earlier: Entries | None
    ) -> None:
        self._grid, self._running, self._earlier = grid, running, earlier
        self._shares = rule in ("copy_exit", "share_first")
        self._wants_grad = torch.is_grad_enabled()
        self.needs_entries = earlier is None or rule != "share_first"
        self.entries: Entries | None = None

    def __call__(
        self, layer: int, query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Tensor:
        if self._shares and self._wants_grad and not torch.is_grad_enabled():
            raise RuntimeError(REENTRANT_CHECKPOINTING)
        running, earlier = self._running, self._earlier
        if key is None or value is None:
            assert earlier is not None
            key, value = earlier
        elif earlier is not None and running is not None:
            key, value = _update(earlier[0], running, key), _update(earlier[1], running, value)
        if self._shares:
            self.entries = key, value
        if earlier is None or running is None or running.dtype is torch.bool:
            return self._grid.attend_causally(query, key, value)
        # With a blank query for each token that has left, attention is causal and needs no mask.
        query = _update(query.new_zeros(len(key), *query.shape[1:]), running, query)
        return self._grid.attend_causally(query, key, value).index_select(0, running)


def _update(old: Tensor, running: Tensor, new: Tensor) -> Tensor:
    if running.dtype is torch.bool:
        return torch.where(running[:, None, None], new, old)
    return old.index_copy(0, running, new)


def _run_layer(
    layer: Callable[..., Tensor], hidden: Tensor, positions: Rotary, *context: Any
) -> tuple[Tensor, Entries | None]:
    """It changes nothing outside itself, as a traced checkpoint requires."""
    attend = _Attend(*context)
    return layer(hidden, positions, attend), attend.entries


class Uncached:
    def __init__(
        self, rule: CacheRule, documents: Documents, recomputation: Recomputation | None
    ) -> None:
        self._rule, self._documents, self._recomputation = rule, documents, recomputation
        self._grid = documents.grid()
        self._entries: dict[int, Entries | None] = {}

    def run_round(
        self, stack: Stack, hidden: Tensor, positions: Rotary, running: Tensor | None
    ) -> Tensor:
        """`running` is None for all tokens, or the indices of those that `hidden` holds.

        Where shapes are fixed, `hidden` holds all of them and `running` is a mask.
        """
        skips = self._rule == "skip" and running is not None
        grid = self._documents.grid(running) if skips else self._grid
        again = self._recomputation if torch.is_grad_enabled() else None
        for index, layer in enumerate(stack.layers):
            inputs = layer, hidden, positions, self._rule, grid, running, self._entries.get(index)
            if again is None or index % again.every_n_layers:
                hidden, self._entries[index] = _run_layer(*inputs)
            else:
                hidden, self._entries[index] = checkpoint(
                    _run_layer, *inputs, use_reentrant=False, **again.options
                )
        return stack.end_round(hidden)
