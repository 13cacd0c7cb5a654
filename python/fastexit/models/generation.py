"""The host's side of `generate`: the prompt, the passes, and a look now and then."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastexit._core.torch_internals import register_pytree_node
from fastexit.models.config import DecoderConfig
from fastexit.models.decoding import judges
from fastexit.models.decoding.attention import LaneCache
from fastexit.models.decoding.guessing import Account, Costs
from fastexit.models.decoding.pipeline import Pipeline
from fastexit.models.decoding.products import few_row_products
from fastexit.models.decoding.replay import Replayed
from fastexit.models.layers import Stack
from fastexit.models.observer import Observer
from fastexit.models.passes import Pass, new_cache
from fastexit.models.sampling import NO_TOKEN, Sampler
from fastexit.policies.base import Adapter, Policy
from fastexit.policies.combinations import Combination
from fastexit.runtime.cache import CacheRule
from fastexit.runtime.packing import PackedTokens
from fastexit.runtime.token_grid import upload

_PASSES_BETWEEN_LOOKS = 8
_SHORTEST_KEYS = 128


@dataclass(frozen=True, eq=False)
class Generation:
    """The result of `LoopedDecoder.generate`."""

    tokens: Tensor
    """[batch, prompt + max_new_tokens]. A sequence that has ended repeats its end of text."""
    index: Tensor
    """[batch, max_new_tokens]: the round whose readout chose each token, or -1 after the end."""
    passes: int = 0
    """Trips through the layers after the prompt. A batch's trip counts once."""


# The count is no leaf, so that a map over the result meets only tensors.
register_pytree_node(
    Generation,
    lambda made: ([made.tokens, made.index], made.passes),
    lambda leaves, passes: Generation(*leaves, passes=passes),  # type: ignore[misc]
)


class Streamer(Protocol):
    def put(self, value: Tensor) -> None: ...

    def end(self) -> None: ...


class _Look(NamedTuple):
    """For each sequence."""

    final: list[int]
    live_lanes: list[int]
    started: list[int]


def _runs_ahead(like: Tensor) -> bool:
    """Whether the host only queues work, so that reading a value would stall it."""
    return not like.is_cpu


def _has_graphs(like: Tensor) -> bool:
    return like.is_cuda


def _is_built_in(policy: Policy | None) -> bool:
    if isinstance(policy, Combination):
        return all(map(_is_built_in, policy.policies))
    is_ours = type(policy).__module__.startswith("fastexit.") and not isinstance(policy, Adapter)
    return policy is None or is_ours


@cache
def _compiled_pass() -> Callable[..., None]:
    """Dynamic, so that other lengths and later calls share it."""
    return torch.compile(Pipeline.advance, fullgraph=True, dynamic=True)


def _advance_compiled(pipeline: Pipeline, *key: object) -> None:
    """Each model and policy adds a graph, and by default torch raises at a process's ninth."""
    config: Any = torch.compiler.config
    with config.patch(recompile_limit=config.accumulated_recompile_limit):
        _compiled_pass()(pipeline, *key)


@dataclass(kw_only=True)
class Decoding:
    """One call of `generate`, whose docstring explains the settings."""

    stack: Stack
    config: DecoderConfig
    policy: Policy | None
    observe: Observer
    sample: Sampler
    rule: CacheRule
    rounds: int
    new: int
    end_tokens: list[int]
    speculate: bool | None
    compile: bool | None
    streamer: Streamer | None

    def run(self, prompt: PackedTokens, embedded: Tensor, exits_in_prompt: bool) -> Generation:
        """Returns the new tokens alone."""
        if self.policy is None and self.rule != "share_first":
            self.rule = "full"  # Where no token leaves, these rules agree.
        self._lengths = prompt.lengths.tolist()
        self._keeps_shapes = bool(self.compile) or _runs_ahead(embedded)
        self._products = few_row_products(self.config, embedded)
        batch, longest = len(self._lengths), max(self._lengths)
        costs = Costs(self.config, embedded, self.sample, self.rounds)
        overlaps = self.speculate
        if overlaps is None:
            # A user's own policy may count on one row a sequence, and on seeing no guess.
            overlaps = _is_built_in(self.policy) and costs.overlap_can_pay(batch, longest)
        self._width = self.rounds if overlaps else 1
        self._account = None
        if self.speculate is None and self._width > 1 and not self._keeps_shapes:
            self._account = Account(costs, batch, longest, self.new)
        with self._products:
            self._pipeline = self._prefill(prompt, embedded, exits_in_prompt)
        self._decode(embedded)
        return Generation(*self._final_columns(0, self.new), int(self._pipeline.passes))

    def _judge(self, like: Tensor) -> judges.Judge:
        if self.policy is None:
            return judges.Judge(self.rounds)
        if self.rule == "full" and judges.needs_every_round(self.policy):
            return judges.HindsightJudge(self.rounds, self.policy, self.observe, like)
        tokens = self.new * len(self._lengths)
        if self.rule == "full" and not _is_built_in(self.policy):
            return judges.RetracingJudge(self.rounds, self.policy, self.observe, like, tokens)
        return judges.LiveJudge(self.rounds, self.policy, self.observe, like, tokens)

    def _prefill(self, prompt: PackedTokens, embedded: Tensor, exits_in_prompt: bool) -> Pipeline:
        batch, device = len(self._lengths), embedded.device
        # The last new token is never read back.
        self._capacity = max(self._lengths) + self.new - 1
        size = self._capacity + self._width
        entries = new_cache(self.config, self.rule, self.rounds, batch, size, embedded)
        self.sample.seed(self.new * batch, device)
        judge, last = self._judge(embedded), prompt.lengths.cumsum(0) - 1
        run = Pass(self.stack, self.config, embedded, prompt.rows, prompt.positions, entries)
        if exits_in_prompt and self.policy is not None and self.rule != "full":
            state, index = (x[last] for x in run.until_exit(self.rounds, self.policy, self.observe))
        else:
            state, index = judges.judge_rounds(judge, run.every_round(self.rounds, last))
        pipeline = Pipeline(
            self.stack,
            self.config,
            self.observe.readout,
            judge,
            self.sample,
            LaneCache(entries, self._width),
            upload(torch.tensor([NO_TOKEN, *self.end_tokens], device="cpu"), device),
            prompt.lengths,
            rounds=self.rounds,
            width=self._width,
            new=self.new,
            keeps_shapes=self._keeps_shapes,
        )
        pipeline.begin(state, index)
        return pipeline

    def _decode(self, like: Tensor) -> None:
        advance: Callable[..., None] = self._pipeline.advance
        if self.compile:
            advance = partial(_advance_compiled, self._pipeline)
        # A user's own policy may read values on the host, which no graph can.
        may_replay = _is_built_in(self.policy) if self.compile is None else self.compile
        if may_replay and _has_graphs(like):
            advance = Replayed(advance, like.device)
        in_step = self._width == 1 and (self.policy is None or self.rule == "full")
        passes = streamed = 0
        while True:
            look = self._look()
            streamed = self._stream(look, streamed)
            if not (busy := [k for k, lanes in enumerate(look.live_lanes) if lanes]):
                return
            reach = max(self._lengths[k] + look.started[k] - 1 for k in busy)
            guesses = self._width > 1 and self._allows_guess(look, len(busy), reach)
            # A pass starts at most one token a sequence, so only an end of text takes fewer.
            needed = self.new + 1 - min(look.started[k] for k in busy)
            with self._products:
                for ahead in range(min(needed, _PASSES_BETWEEN_LOOKS) if _runs_ahead(like) else 1):
                    common_round = passes % self.rounds if in_step else None
                    if self._width > 1 and not guesses:
                        common_round = self._pipeline.find_common_round()
                    advance(self._key_length(reach + ahead), common_round, guesses)
                    passes += 1

    def _key_length(self, needed: int) -> int:
        if self._keeps_shapes:
            needed = max(1 << (needed - 1).bit_length(), _SHORTEST_KEYS)
        return min(needed, self._capacity)

    def _look(self) -> _Look:
        pipeline = self._pipeline
        live = pipeline.lanes.is_live.view(-1, self._width).sum(1)
        return _Look(*torch.stack([pipeline.count_final(), live, pipeline.started]).tolist())

    def _allows_guess(self, look: _Look, sequences: int, length: int) -> bool:
        if self._account is None:
            return True
        lanes = self._pipeline.lanes
        settled = int((lanes.round * lanes.is_open).view(-1, self._width).amax(1).sum())
        if self.rule == "full" or self.policy is None:
            settled += self.rounds * sum(look.final)
        else:
            exits = zip(self._pipeline.index, look.final, strict=True)
            settled += sum(int(index[:count].sum()) + count for index, count in exits)
        return self._account.allows_guess(settled, sequences, sum(look.live_lanes), length)

    def _stream(self, look: _Look, streamed: int) -> int:
        """Gives the streamer each column that is final in every sequence. Returns how many are."""
        if self.streamer is None:
            return streamed
        unfinished = [n for n, lanes in zip(look.final, look.live_lanes, strict=True) if lanes]
        if (ready := min(unfinished, default=max(look.final))) > streamed:
            for column in self._final_columns(streamed, ready)[0].cpu().unbind(1):
                self.streamer.put(column)
        return max(ready, streamed)

    def _final_columns(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        pipeline = self._pipeline
        places = torch.arange(start, end, device=pipeline.tokens.device)
        last = pipeline.started[:, None] - 1
        tokens = pipeline.tokens.gather(1, places.minimum(last))
        if self.sample.temperature and (tokens == NO_TOKEN).any():
            raise RuntimeError("cannot sample a token: the model's logits hold nan or inf")
        return tokens, torch.where(places <= last, pipeline.index[:, start:end], -1)
