"""A request as its caller sees it, and as the scheduler works on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import result_dtype
from fastexit.engine.drafts import Copies
from fastexit.engine.sampling import NO_TOKEN, Sampling, log_probabilities, noise_key
from fastexit.looped.cache import LONG_RUN
from fastexit.policies.base import Policy

# Below LONG_RUN, where attention uses a mask that would let a draft's NaN reach earlier tokens.
MOST_DRAFTS = LONG_RUN - 2


class Request:
    """What `Engine.add` returns. Its lists hold the new tokens, each once it is final.

    A finished request keeps its keys and values for `reuse=` until nothing refers to it, the
    weights change, or newer requests take more than the engine's `max_reuse_bytes`.
    """

    tokens: list[int]
    """The end token is included, if one came."""
    index: list[int]
    """The zero-based round whose readout chose each token."""
    logprobs: list[float]
    """Each token's log-probability at its exit, before temperature, top-k, top-p and processors."""
    done: bool
    error: Exception | None
    """Why it failed: NaN logits, or an exception from the model, a processor or a criterion."""

    def __init__(self, owner: object, model_seed: int) -> None:
        self.tokens, self.index, self.logprobs = [], [], []
        self.done, self.error = False, None
        self._owner, self._model_seed = owner, model_seed
        self._prefix = -1

    def cancel(self) -> None:
        """Ends the request with the tokens that it has, and frees its slot at the next pass."""
        self.done = True

    def __repr__(self) -> str:
        status = "failed" if self.error else "done" if self.done else "not done"
        return f"Request({len(self.tokens)} tokens, {status})"


@dataclass(eq=False, slots=True)
class Token:
    """One position of a sequence, from its prelude until its rounds are run and it is final."""

    sequence: "Sequence"
    position: int
    chooses: bool
    """Whether its logits choose the next token. Of a prompt's tokens, only the last one's do."""
    is_open: bool
    """Whether it has yet to exit."""
    least_rounds: int
    """The rounds that it runs even if it exits sooner, since later tokens read their keys."""
    round: int = 0
    """The index of the round that it is running, or runs next."""
    runs: bool = True
    row: int = -1
    """Its row in the state of the last pass."""
    index: int = -1
    choice: int = NO_TOKEN
    logprob: float = 0.0
    logits: Tensor | None = None
    """The logits at its exit, kept only for a processor or a criterion."""
    drafts: list[tuple[int, int]] = field(default_factory=list)
    """(rounds run, token id) for each draft that it made before its exit."""
    _key: tuple[int, int] = (0, 0)

    def noise_key(self) -> tuple[int, int]:
        if not self._key[0] and self.sequence.sampling.temperature:
            self._key = noise_key(self.sequence.seed, self.position)
        return self._key

    def scores(self) -> Tensor:
        """A copy of `logits` in float32 or wider, which a processor may change in place."""
        assert self.logits is not None
        return self.logits.to(result_dtype(self.logits.dtype), copy=True)


@dataclass(eq=False, kw_only=True)
class Sequence:
    """The scheduler's state for one request."""

    request: Request
    ids: list[int]
    """The prompt, the final tokens, and then the drafts."""
    prompt: int
    """The length of the prompt."""
    limit: int
    """The most tokens that it may have, with the prompt."""
    sampling: Sampling
    seed: int
    model_seed: int
    """The seed of `ctx.rand`. The cache depends on it, so `reuse=` may pass it on."""
    end_tokens: list[int]
    processors: list[Callable[..., Any]]
    criteria: list[Callable[..., Any]]
    reused: Request | None
    batch_index: int = -1
    """Its row in the KV cache's table."""
    weights: object = None
    """Identifies the model's weights at the time when this sequence joined."""
    started: int = 0
    """How many positions have begun."""
    tokens: list[Token] = field(default_factory=list)
    copies: Copies = field(default_factory=Copies)
    policy: Policy | None = None
    first_memory: list[Tensor] = field(default_factory=list)
    """The policy's initial memory by position, so that a rolled-back token samples alike again."""

    @property
    def final(self) -> int:
        """How many of `ids` can no longer change."""
        return self.prompt + len(self.request.tokens)

    @property
    def complete(self) -> int:
        """How many positions are final and have all their keys and values in the cache."""
        return min(self.tokens[0].position if self.tokens else self.started, self.final)

    @property
    def room_for_drafts(self) -> int:
        return MOST_DRAFTS - (self.started - self.final)

    def drop_finished_tokens(self) -> None:
        """Keeps those that still run, or whose choice is not yet final."""
        final = self.final
        self.tokens = [x for x in self.tokens if x.runs or x.position >= final - 1]

    def can_start(self, position: int) -> bool:
        """The last token and an end token never run, since nothing would use their logits."""
        return position < min(len(self.ids), self.limit - 1) and (
            position < self.prompt or self.ids[position] not in self.end_tokens
        )

    def process(self, token: Token) -> Tensor:
        """Chooses the token again from the processed logits, and returns those."""
        assert token.logits is not None
        scores = token.scores()[None]
        if not self.processors:
            return scores
        ids = torch.tensor([self.ids[: self.final]], device=scores.device)
        scores = apply_processors(self.processors, ids, scores)
        choice = self.sampling.choose(scores, [token.noise_key()])
        token.choice = int(choice)
        token.logprob = float(log_probabilities(token.logits[None], choice))
        return scores

    def meets_criteria(self, scores: Tensor) -> bool:
        if not self.criteria:
            return False
        ids = torch.tensor([self.ids[: self.final]], device=scores.device)
        # A criterion may keep state, so each is called even after another has said stop.
        decisions = [bool(criterion(ids, scores)) for criterion in self.criteria]
        return any(decisions)


def apply_processors(processors: list[Callable[..., Any]], ids: Tensor, scores: Tensor) -> Tensor:
    shape = scores.shape
    for processor in processors:
        scores = processor(ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"a logits processor must return scores of shape {list(shape)}, got {found}"
            )
    return scores
