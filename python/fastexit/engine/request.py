"""A request as its caller sees it, and as the scheduler works on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastexit.engine.drafts import Copies
from fastexit.engine.sampling import NO_TOKEN, Sampling, log_probabilities, noise_key
from fastexit.looped.cache import LONG_RUN
from fastexit.policies.base import Policy

# Fewer than a long run, whose mask would not hide a draft's NaN from the tokens before it.
MOST_DRAFTS = LONG_RUN - 2


class Request:
    """What `Engine.add` returns. Its lists hold the new tokens, each once it is final.

    It may keep its keys and values in the cache for `reuse=`, until nothing refers to it.
    """

    tokens: list[int]
    """They end with the end of text, if one came."""
    index: list[int]
    """The zero-based round whose readout chose each token."""
    logprobs: list[float]
    """The model's own for each token, before temperature, cuts and processors."""
    done: bool
    error: Exception | None
    """Why it ended, if it failed: NaN logits, or what the model or a callable raised on it."""

    def __init__(self, owner: object, model_seed: int) -> None:
        self.tokens, self.index, self.logprobs = [], [], []
        self.done, self.error = False, None
        self._owner, self._model_seed = owner, model_seed
        self._prefix = -1

    def cancel(self) -> None:
        """Ends it with the tokens that it has. Its place is free from the next pass on."""
        self.done = True

    def __repr__(self) -> str:
        status = "failed" if self.error else "done" if self.done else "not done"
        return f"Request({len(self.tokens)} tokens, {status})"


@dataclass(eq=False, slots=True)
class Token:
    """One position of a sequence, from its prelude until nothing is left to do for it."""

    sequence: "Sequence"
    position: int
    chooses: bool
    """Its readout chooses the next token, so it is not inside the prompt."""
    is_open: bool
    """Its exit is still to be decided."""
    least_rounds: int
    """It runs so many even after its exit, for the tokens that read its keys and values."""
    round: int = 0
    """The one that it runs next, or is running."""
    runs: bool = True
    row: int = -1
    """In the last pass's state."""
    index: int = -1
    choice: int = NO_TOKEN
    logprob: float = 0.0
    logits: Tensor | None = None
    """Those of its exit, kept for a processor or a criterion."""
    drafts: list[tuple[int, int]] = field(default_factory=list)
    """Each earlier choice, after how many rounds it was made."""
    _key: tuple[int, int] = (0, 0)

    def noise_key(self) -> tuple[int, int]:
        if not self._key[0] and self.sequence.sampling.temperature:
            self._key = noise_key(self.sequence.seed, self.position)
        return self._key

    def scores(self) -> Tensor:
        """A copy of `logits` in float32 or wider, which a processor may change in place."""
        assert self.logits is not None
        return self.logits.to(torch.promote_types(self.logits.dtype, torch.float32), copy=True)


@dataclass(eq=False, kw_only=True)
class Sequence:
    request: Request
    ids: list[int]
    """The prompt, the final tokens, and then the drafts."""
    prompt: int
    limit: int
    """The most tokens that it may have, with the prompt."""
    sampling: Sampling
    seed: int
    model_seed: int
    """That of `ctx.rand`. A second turn may inherit it, since the cache depends on it."""
    end_tokens: list[int]
    processors: list[Callable[..., Any]]
    criteria: list[Callable[..., Any]]
    reused: Request | None
    place: int = -1
    """Its number in the cache."""
    weights: object = None
    """Stands for the model as it was when this sequence joined."""
    started: int = 0
    """How many positions have begun."""
    tokens: list[Token] = field(default_factory=list)
    copies: Copies = field(default_factory=Copies)
    policy: Policy | None = None
    first_memory: list[Tensor] = field(default_factory=list)
    """What the policy starts from at each position. A token that starts again draws the same."""

    @property
    def final(self) -> int:
        """How many of `ids` can no longer change."""
        return self.prompt + len(self.request.tokens)

    @property
    def complete(self) -> int:
        """How many positions are final, and have stored all that they will."""
        return min(self.tokens[0].position if self.tokens else self.started, self.final)

    @property
    def room_for_drafts(self) -> int:
        return MOST_DRAFTS - (self.started - self.final)

    def can_start(self, position: int) -> bool:
        """Nothing reads what follows the last token or an end of text."""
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
