"""Refuses a model whose tokens affect each other outside `ctx.attend`.

Such a model may train well: RoPE from `torch.arange` is right for whole sequences. It would then
decode wrong tokens without any error, since a pass holds a few tokens of many sequences and rounds.
"""

from contextlib import suppress
from copy import copy
from math import prod
from typing import Literal, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fastexit._core.autocast import without_gradients
from fastexit._core.torch_internals import has_forward_hooks
from fastexit.engine.scales import rows_share_a_scale
from fastexit.looped.context import Context, Stage
from fastexit.looped.stages import Model, State, in_eval_mode, run_stage, tensors_of

# Above what rounding does, and well below the change that one step of RoPE makes.
_TOLERANCE, _HALF_TOLERANCE = 0.002, 0.05
# Decoding checks again, since weights that start at zero can hide a fault from the first forward.
_checked: dict[str, WeakSet[nn.Module]] = {"forward": WeakSet(), "decoding": WeakSet()}


class _ProbeContext(Context):
    """Each token attends to itself alone, and all get the same noise."""

    def __init__(self, stage: Stage, positions: Tensor, rounds: Tensor) -> None:
        super().__init__(stage, positions, rounds * (stage != "prelude"))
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


def _first_difference(model: Model, token: int, moved: bool) -> Stage | None:
    """Between two calls with one token: in the second row, and then, if `moved`, in the first.

    The calls take turns at each stage, so that whatever one leaves on the model reaches the other.
    """
    offsets = torch.tensor([[0, 1], [1, 2] if moved else [0, 1]], device=model.device)
    numbers, rows = offsets + token - 1, (1, 0 if moved else 1)
    positions, rounds = numbers % (model.max_positions or 64), offsets % model.rounds
    # The first ids are often special tokens, whose embedding may be zero.
    states: list[State] = list((numbers + model.vocab_size // 2) % model.vocab_size)
    is_half = torch.is_autocast_enabled(model.device.type) or any(
        x.itemsize <= 2 for x in cast(nn.Module, model).parameters()
    )
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    for stage in cast(tuple[Stage, ...], ("prelude", "round", "coda")):
        found = []
        for call, row in enumerate(rows):
            ctx = _ProbeContext(stage, positions[call], rounds[call])
            states[call] = run_stage(model, stage, states[call], ctx)
            found.append([x[row].float() for x in (*ctx.seen, *tensors_of(states[call]))])
        if any((x - y).norm() > tolerance * x.norm() for x, y in zip(*found, strict=True)):
            return stage
    return None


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


def check_tokens_are_independent(model: Model, use: Literal["forward", "decoding"]) -> None:
    """Runs one token in two rows, beside others. It costs two passes, once a model and use."""
    module, stage = cast(nn.Module, model), None
    # A hook would see calls that no request made.
    if module in _checked[use] or any(map(has_forward_hooks, module.modules())):
        return
    # Any other fault shows in the first real call, which reports it for the user's own input.
    with suppress(Exception), without_gradients(), in_eval_mode(module.modules()):
        device = model.device
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            if not rows_share_a_scale(module, device):
                stage = _mixing_stage(cast(Model, _twin(module)))
    if stage:
        raise ValueError(
            f"run_{stage} gives a token another result in another row, or beside other tokens. One "
            "call mixes sequences, positions and rounds, so this would give wrong results. Take "
            "positions from ctx.positions and not from torch.arange, use each token's own "
            "ctx.round_index, pass tensors on in the state and not on self, and let tokens meet "
            "only in ctx.attend"
        )
    _checked[use].add(module)
