"""Runs a stage of the model on a pass's tokens, against the cache."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastexit.engine import graphs
from fastexit.engine.costs import Meter
from fastexit.engine.request import Token
from fastexit.engine.sampling import noise_key, random_bits
from fastexit.looped.cache import HIDDEN, PagedCache, Plan, PromptPlan, as_table, long_runs
from fastexit.looped.context import Context, Stage
from fastexit.looped.loop import Loop
from fastexit.looped.rules import RULES
from fastexit.looped.stages import Model, State, check_layers, like_state, run_stage, tensors_of

_STAGES: tuple[Stage, ...] = "prelude", "round", "coda"
# With graphs, the cache starts with room for so many tokens a sequence, as growing captures again.
_FIRST_TOKENS, _MOST_FIRST_SLOTS = 512, 2**14


class _CachedContext(Context):
    def __init__(
        self,
        stage: Stage,
        plan: Callable[..., Tensor],
        positions: Tensor,
        rounds: Tensor,
        seeds: Tensor,
    ) -> None:
        super().__init__(stage, positions, rounds)
        self._plan, self._seeds, self.rand_calls = plan, seeds, 0

    def rand(self, *shape: int) -> Tensor:
        self.rand_calls += 1
        stream = (self.rand_calls * 4 + _STAGES.index(self.stage)) * 2**16 + self.round_index
        counters = torch.arange(prod(shape), device=self.positions.device)
        bits = random_bits(*noise_key(self._seeds, self.positions, stream), counters)
        return ((bits >> 9).float() + 0.5).mul_(2.0**-23).view(-1, *shape)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        return self._plan(layer, query, key, value, scale, window)


def _call(
    model: Model, stage: Stage, inputs: State, plan: Any, *numbers: Tensor
) -> tuple[Any, list[int], int]:
    ctx = _CachedContext(stage, plan, *numbers)
    return run_stage(model, stage, inputs, ctx), ctx.layers, ctx.rand_calls


@cache
def _compiled_call() -> Callable[..., Any]:
    """Dynamic, so that other lengths and later engines share it."""
    return torch.compile(_call, fullgraph=True, dynamic=True)


def _call_compiled(*arguments: Any) -> Any:
    """Each model and stage adds a graph, and by default torch raises at a process's ninth."""
    config: Any = torch.compiler.config
    with config.patch(recompile_limit=config.accumulated_recompile_limit):
        return _compiled_call()(*arguments)


class Runner:
    """Holds the caches and the graphs. It learns what each stage does from its first call."""

    def __init__(self, model: Model, loop: Loop, max_sequences: int, compile: bool | None) -> None:
        self._model, self._device, self._compiles = model, model.device, compile
        self._max_sequences = max_sequences
        self._settings = loop.policy is None, loop.rule, loop.rounds, max_sequences, compile
        # Without a policy only the last round's coda counts, so drafts can share its one line.
        self.has_one_coda = loop.policy is None and loop.rule.stores_every_round
        self.caches: dict[Stage, PagedCache] = {
            "prelude": PagedCache(RULES["full"], 1, self._device),
            "round": PagedCache(loop.rule, loop.rounds, self._device),
            "coda": PagedCache(loop.rule, 1 if self.has_one_coda else loop.rounds, self._device),
        }
        """Of the stages that attend, or have not run yet."""
        self.meters: dict[str, Meter] = {}
        self.is_random = False
        self._layers: dict[Stage, list[int]] = {}
        self.graphs: graphs.Graphs | None = None
        self._moves, self._fingerprint = 0, list[object]()

    @staticmethod
    def kept_or_new(model: Model, loop: Loop, max_sequences: int, compile: bool | None) -> "Runner":
        new, kept = Runner(model, loop, max_sequences, compile), vars(model).pop("_runner", None)
        if isinstance(kept, Runner) and kept._settings == new._settings:
            return kept if kept._fingerprint == graphs.fingerprint(cast(nn.Module, model)) else new
        return new

    def keep(self) -> None:
        """Leaves its graphs with the model, for the next engine of the same settings."""
        if self.graphs is not None:
            vars(self._model)["_runner"] = self

    def follow_model(self) -> None:
        """While no request runs: drops the graphs if the model has changed since their capture."""
        if self._compiles is False or not graphs.has_graphs(self._device):
            return
        model = cast(nn.Module, self._model)
        if (fingerprint := graphs.fingerprint(model)) != self._fingerprint:
            self._fingerprint = fingerprint
            self.graphs = graphs.Graphs(self._device) if graphs.can_capture(model) else None
        for own in self.caches.values() if self.graphs is not None else ():
            slots = min(self._max_sequences * own.lines * _FIRST_TOKENS, _MOST_FIRST_SLOTS)
            own.reserve(self._max_sequences, 2 * _FIRST_TOKENS, slots)

    def run(self, stage: Stage, tokens: list[Token], inputs: State) -> Any:
        cache = self.caches.get(stage)
        rounds, positions = [x.round for x in tokens], [x.position for x in tokens]
        slots, lines = [HIDDEN] * len(tokens), [0] * len(tokens)
        if cache is not None:
            sequences = [x.sequence.batch_index for x in tokens]
            stored = lines if stage == "coda" and self.has_one_coda else rounds
            slots, lines = (
                cache.assign(sequences, positions, stored),
                cache.lines_of(sequences, stored),
            )
        seeds = [x.sequence.model_seed for x in tokens]
        numbers = as_table([slots, lines, positions, rounds, seeds], self._device)
        runs = [] if cache is None else long_runs(lines)
        is_plain = bool(runs) or stage not in self._layers
        if self.graphs is not None and not is_plain and len(tokens) <= graphs.MOST_ROWS:
            return self._replay(self.graphs, stage, numbers, inputs)

        own = numbers.unbind()
        plan: Any = self._refusal(stage)
        if cache is not None:
            plan = Plan(cache, cache.table[:, : max(positions) + 1], *own[:3])
            plan = PromptPlan(plan, runs, slots, positions) if runs else plan
        call = _call_compiled if self._compiles and not is_plain else _call
        with (meter := self._meter(stage)) or nullcontext():
            result, layers, rand_calls = call(self._model, stage, inputs, plan, *own[2:])
        if meter is not None:
            self.meters[stage], self._layers[stage] = meter, layers
            if not layers:
                self.caches.pop(stage, None)
        elif layers != self._layers[stage]:
            check_layers(stage, self._layers[stage], layers)
        self.is_random |= rand_calls > 0
        return result

    def _meter(self, name: str) -> Meter | None:
        return None if name in self.meters else Meter()

    def _refusal(self, stage: Stage) -> Callable[..., None]:
        return lambda layer, *_: check_layers(stage, [], [layer])

    def _replay(self, replay: graphs.Graphs, stage: Stage, numbers: Tensor, inputs: State) -> Any:
        if (moves := sum(own.moves for own in self.caches.values())) != self._moves:
            self._moves = moves
            replay.clear()

        def work(numbers: Tensor, *tensors: Tensor) -> Any:
            # A padding row stores nothing, and reads the first position of the first line.
            slots, own = numbers[:, 0].contiguous(), numbers.clamp(min=0).T.contiguous().unbind()
            cache, call = self.caches.get(stage), _call_compiled if self._compiles else _call
            plan = (
                self._refusal(stage)
                if cache is None
                else Plan(cache, cache.table, slots, *own[1:3])
            )
            return call(self._model, stage, like_state(inputs, tensors), plan, *own[2:])[0]

        return replay(stage, work, [numbers.T, *tensors_of(inputs)])

    def logits(self, hidden: Tensor) -> Tensor:
        with (meter := self._meter("head")) or nullcontext():
            logits: Tensor = self._model.lm_head(hidden)
        if meter is not None:
            self.meters["head"] = meter
        return logits

    def truncate(self, sequence: int, length: int) -> None:
        for own in self.caches.values():
            own.truncate(sequence, length)

    def shrink(self) -> None:
        for own in self.caches.values() if self.graphs is None else ():
            own.shrink()

    def forget_dtypes(self) -> None:
        """While the caches are empty. Each stage's next call makes its pools anew."""
        self._layers.clear()
        self.meters.clear()
        self._fingerprint = []
        for own in self.caches.values():
            own.pools.clear()
