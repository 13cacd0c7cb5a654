"""Rounds over whole sequences, as in training and recording.

Nothing is written in place: the keys and values that a later round reads are results of the earlier
one. So a layer can be run again in the backward pass, and traced.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastexit.looped.context import Context, Stage
from fastexit.looped.grids import Grid
from fastexit.looped.rules import Rule
from fastexit.looped.stages import Model, State, check_layers, run_stage

REENTRANT_CHECKPOINTING = (
    "reentrant checkpointing would lose the gradients of the keys and values that later rounds or "
    "tokens read. Checkpoint with use_reentrant=False"
)
_Stored = dict[int, tuple[Tensor, Tensor]]


class Layout(Protocol):
    """Which packed tokens see each other."""

    positions: Tensor
    longest: int
    """No sequence has more tokens."""

    def grid(self, running: Tensor | None = None) -> Grid:
        """Attention among all the tokens, or the `running` ones, as `Unroll` gives those."""


@dataclass(frozen=True)
class Recomputation:
    """Which layers run again in the backward pass, and the keywords of torch's `checkpoint`."""

    every_n_layers: int
    options: dict[str, Any]


class _Call(NamedTuple):
    stage: Stage
    positions: Tensor
    round_index: Tensor
    rule: Rule
    grid: Grid
    longest: int
    running: Tensor | None
    earlier: _Stored
    """The keys and values that the rounds before have left to this one."""


class _UnrolledContext(Context):
    def __init__(self, call: _Call, recomputation: Recomputation | None) -> None:
        super().__init__(call.stage, call.positions, call.round_index)
        self._call, self._recomputation, self._checkpoints = call, recomputation, 0
        self._wants_grad = torch.is_grad_enabled()
        self.stored: _Stored = {}
        self.has_returned = False
        """From then on, a call is a model's own checkpointing, running again in backward."""

    def rand(self, *shape: int) -> Tensor:
        tokens, device = self.positions.shape[0], self.positions.device
        return torch.rand(tokens, *shape, dtype=torch.float32, device=device)

    def checkpoint(self, function: Callable[..., Any], *inputs: Any) -> Any:
        again, number = self._recomputation, self._checkpoints
        self._checkpoints += 1
        if again is None or number % again.every_n_layers:
            return function(*inputs, self)
        result, layers, stored = checkpoint(
            _run_apart, function, self._call, *inputs, use_reentrant=False, **again.options
        )
        for layer in layers:
            self._claim(layer)
        self.stored.update(stored)
        return result

    def _claim(self, layer: int) -> None:
        # A traced checkpoint of the model's own may change nothing outside it, such as this list.
        is_needed = self._call.rule.carries_over or self.stage == "coda"
        if not self.has_returned and (is_needed or not torch.compiler.is_compiling()):
            super()._claim(layer)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        call, running = self._call, self._call.running
        if call.rule.carries_over and self._wants_grad and not torch.is_grad_enabled():
            raise RuntimeError(REENTRANT_CHECKPOINTING)
        earlier = call.earlier.get(layer)
        if earlier is not None and not call.rule.stores_every_round:
            key, value = earlier
        elif earlier is not None and running is not None:
            key, value = _update(earlier[0], running, key), _update(earlier[1], running, value)
        if call.rule.carries_over and not self.has_returned:
            self.stored[layer] = key, value
        window = None if window is None or window >= call.longest else window
        if earlier is None or running is None or running.dtype is torch.bool:
            return call.grid.attend(query, key, value, scale, window)
        # With a blank query for each token that has left, attention is causal and needs no mask.
        query = _update(query.new_zeros(len(key), *query.shape[1:]), running, query)
        return call.grid.attend(query, key, value, scale, window).index_select(0, running)


def _update(old: Tensor, running: Tensor, new: Tensor) -> Tensor:
    if running.dtype is torch.bool:
        return torch.where(running[:, None, None], new, old)
    return old.to(new.dtype).index_copy(0, running, new)


def _run_apart(function: Callable[..., Any], call: _Call, *inputs: Any) -> tuple[Any, Any, _Stored]:
    """It changes nothing outside itself, as a traced checkpoint requires."""
    ctx = _UnrolledContext(call, None)
    result = function(*inputs, ctx)
    ctx.has_returned = True
    return result, ctx.layers, ctx.stored


class Unroll:
    """Runs the prelude, then each round and its coda in order, on the tokens of one layout."""

    def __init__(
        self, model: Model, layout: Layout, rule: Rule, recomputation: Recomputation | None = None
    ) -> None:
        self._model, self._layout, self._rule = model, layout, rule
        self._recomputation = recomputation if torch.is_grad_enabled() else None
        self._grid = layout.grid()
        self._stored: dict[Stage, _Stored] = {}
        self.layers: dict[Stage, list[int]] = {}
        """Those that attend, in each stage that has run."""

    def run(
        self, stage: Stage, inputs: State, round_index: int = 0, running: Tensor | None = None
    ) -> Any:
        """`running` is None for all tokens, or the indices of those that `inputs` holds.

        Where shapes are fixed, `inputs` holds all of them and `running` is a mask.
        """
        layout, grid, again = self._layout, self._grid, self._recomputation
        positions = layout.positions
        if running is not None and running.dtype is not torch.bool:
            positions = positions[running]
        if running is not None and not self._rule.carries_over:
            grid = layout.grid(running)
        rounds, earlier = torch.full_like(positions, round_index), self._stored.get(stage, {})
        call = _Call(stage, positions, rounds, self._rule, grid, layout.longest, running, earlier)
        ctx, function = _UnrolledContext(call, again), partial(run_stage, self._model, stage)
        if self._model.checkpoints_by_layer:
            result = function(inputs, ctx)
        else:
            result = ctx.checkpoint(function, inputs)
        ctx.has_returned = True
        check_layers(stage, self.layers.setdefault(stage, ctx.layers), ctx.layers)
        self._stored[stage] = ctx.stored
        return result
