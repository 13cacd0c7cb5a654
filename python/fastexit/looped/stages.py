"""What a looped model provides, and the checks that hold it to that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastexit._core.signals import Signals
from fastexit._core.torch_internals import count_writes
from fastexit.looped.context import Context, Stage
from fastexit.looped.rules import CacheRule
from fastexit.policies.base import Policy

State = Tensor | tuple[Tensor, ...]
"""Each tensor has tokens first. The first is the looped one."""


class Model(Protocol):
    """`LoopedModel` explains each of these."""

    rounds: int
    cache_rule: CacheRule
    default_policy: Policy | None
    eos_token_id: list[int]
    max_positions: int | None
    checkpoints_by_layer: bool
    lm_head: nn.Module

    @property
    def device(self) -> torch.device: ...

    @property
    def vocab_size(self) -> int: ...

    def run_prelude(self, ids: Tensor, ctx: Context) -> Any: ...

    def run_round(self, state: Any, ctx: Context) -> Any: ...

    def run_coda(self, state: Any, ctx: Context) -> Tensor: ...

    def exit_signals(self, state: Any) -> Signals | None: ...


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """What is recorded is what decodes, and neither has dropout. Each module gets its mode back."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def tensors_of(state: State) -> tuple[Tensor, ...]:
    return (state,) if isinstance(state, Tensor) else state


def like_state(like: State, tensors: Any) -> State:
    """A state of these tensors, of the type of `like`: a tensor, a tuple or a named tuple."""
    if isinstance(like, Tensor):
        first: Tensor = tensors[0]
        return first
    return type(like)(*tensors) if hasattr(like, "_fields") else tuple(tensors)


def _describe(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def run_stage(model: Model, stage: Stage, inputs: State, ctx: Context) -> Any:
    """Broadcasting would hide a wrong shape until the results were wrong."""
    tokens = ctx.positions.shape[0]
    given = () if torch.compiler.is_compiling() else tensors_of(inputs)
    writes = [count_writes(x) for x in given]
    result = getattr(model, f"run_{stage}")(inputs, ctx)
    if [count_writes(x) for x in given] != writes:
        raise ValueError(
            f"run_{stage} changed its input in place, which other rounds' results still refer to. "
            "Write x = x + y, and not x += y"
        )
    if stage == "coda":
        width = getattr(model.lm_head, "in_features", None)
        if not isinstance(result, Tensor) or result.shape != (tokens, width or result.shape[-1]):
            raise ValueError(
                f"run_coda must return a tensor [{tokens}, {width or 'hidden'}] for {tokens} "
                f"tokens, which lm_head takes, got {_describe(result)}"
            )
        return result
    parts = result if isinstance(result, tuple) else (result,)
    if not parts or any(not isinstance(x, Tensor) or x.shape[:1] != (tokens,) for x in parts):
        raise ValueError(
            f"run_{stage} must return a tensor [{tokens}, ...] for {tokens} tokens, or a tuple of "
            f"them, got {_describe(result)}"
        )
    if stage == "round" and (
        isinstance(result, Tensor) != isinstance(inputs, Tensor)
        or [x.shape for x in parts] != [x.shape for x in tensors_of(inputs)]
    ):
        raise ValueError(
            f"run_round must return a state like the one that it gets, {_describe(inputs)}, "
            f"got {_describe(result)}"
        )
    return result


def check_layers(stage: Stage, first: list[int], now: list[int]) -> None:
    """A layer that some tokens leave out would have no keys for later ones to read."""
    if sorted(first) != sorted(now):
        raise ValueError(
            f"every call of run_{stage} must give ctx.attend the same layer numbers, but one gave "
            f"{sorted(first)} and another {sorted(now)}"
        )
