"""Refuses a model whose tokens affect each other outside `ctx.attend`.

Such a model may train well: RoPE from `torch.arange` is right for whole sequences. It would then
decode wrong tokens without any error, since a pass holds a few tokens of many sequences.
"""

from contextlib import suppress
from copy import copy
from math import prod
from typing import cast
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fastexit._core.torch_internals import has_forward_hooks
from fastexit.looped.context import Context, Stage
from fastexit.looped.stages import Model, State, run_stage, tensors_of

# Well above bfloat16's rounding, and well below the change that one step of RoPE makes.
_TOLERANCE = 0.05
_checked: WeakSet[nn.Module] = WeakSet()


class _ProbeContext(Context):
    """Each token attends to itself alone, and all get the same noise."""

    def __init__(self, stage: Stage, positions: Tensor) -> None:
        super().__init__(stage, positions, torch.zeros_like(positions))
        self.seen: list[Tensor] = []

    def rand(self, *shape: int) -> Tensor:
        noise = torch.linspace(0.1, 0.9, prod(shape), device=self.positions.device)
        return noise.repeat(len(self.positions)).view(-1, *shape)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        self.seen += [query.clone(), key.clone()]
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def _trace(model: Model, tokens: list[int], row: int) -> list[tuple[Stage, Tensor]]:
    """The queries, keys and results of one row. A token's number gives its id and its position."""
    numbers = torch.tensor(tokens, device=model.device)
    positions = numbers % (model.max_positions or 64)
    # The first ids are often special tokens, whose embedding may be zero.
    state: State = (numbers + model.vocab_size // 2) % model.vocab_size
    found: list[tuple[Stage, Tensor]] = []
    for stage in cast(tuple[Stage, ...], ("prelude", "round", "coda")):
        state = run_stage(model, stage, state, ctx := _ProbeContext(stage, positions))
        found += [(stage, x[row].float()) for x in (*ctx.seen, *tensors_of(state))]
    return found


def _first_difference(model: Model, token: int, moved: bool) -> Stage | None:
    """Between two calls with `token`: in the second row, and then, if `moved`, in the first."""
    second_row = [token - 1, token], 1
    again = ([token, token + 1], 0) if moved else second_row
    pairs = zip(_trace(model, *second_row), _trace(model, *again), strict=True)
    return next(
        (stage for (stage, x), (_, y) in pairs if (x - y).norm() > _TOLERANCE * x.norm()), None
    )


def _mixing_stage(model: Model) -> Stage | None:
    # A second token rules out a near tie in a router, which rounding can tip.
    stage = _first_difference(model, 1, moved=True) and _first_difference(model, 3, moved=True)
    # A model that draws noise of its own differs between any two calls, which proves nothing.
    return None if stage and _first_difference(model, 1, moved=False) else stage


def _twin(module: nn.Module) -> nn.Module:
    """It shares the weights, and takes whatever a call would note on the model's own attributes."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy(value) if isinstance(value, list | dict | set) else value
    for name, child in module.named_children():
        twin.add_module(name, _twin(child))
    return twin


def check_tokens_are_independent(model: Model) -> None:
    """Runs one token in two rows, beside other tokens. It costs two passes, once for each model."""
    module, device, stage = cast(nn.Module, model), model.device, None
    # A hook would see calls that no request made.
    if module in _checked or any(map(has_forward_hooks, module.modules())):
        return
    # Any other fault shows in the first real pass, which reports it for the user's own input.
    with torch.random.fork_rng([device] * (device.type == "cuda")), suppress(Exception):
        stage = _mixing_stage(cast(Model, _twin(module)))
    if stage:
        raise ValueError(
            f"run_{stage} gives a token another result in another row, or beside other tokens, so "
            "decoding would be wrong. Take positions from ctx.positions and not from torch.arange, "
            "and let tokens meet only in ctx.attend"
        )
    _checked.add(module)
