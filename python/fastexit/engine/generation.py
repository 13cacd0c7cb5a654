"""`generate`: a padded batch of prompts through an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fastexit._core.torch_internals import register_pytree_node
from fastexit.engine.request import Request, Sequence, Token, apply_processors
from fastexit.engine.scheduler import Engine
from fastexit.looped.stages import Model


@dataclass(frozen=True, eq=False)
class Generation:
    """The result of `LoopedModel.generate`."""

    tokens: Tensor
    """[batch, prompt + max_new_tokens]. A sequence that has ended is padded with an end token."""
    index: Tensor
    """[batch, max_new_tokens]: the round whose readout chose each token, or -1 after the end."""
    passes: int = 0
    """Trips through the looped layers after the prompt. All rows share each trip."""


# `passes` is kept out of the leaves, so that `tree_map` sees only tensors.
register_pytree_node(
    Generation,
    lambda made: ([made.tokens, made.index], made.passes),
    lambda leaves, passes: Generation(*leaves, passes=passes),  # type: ignore[misc]
)


class Streamer(Protocol):
    def put(self, value: Tensor) -> None: ...

    def end(self) -> None: ...


class LockstepEngine(Engine):
    """Calls logits processors and stopping criteria as transformers does, on the whole batch.

    They may keep state or treat each row differently, so a row's next token waits until every
    unfinished row has the logits for that column. Drafts still run ahead. A finished row is shown
    with padding tokens and scores of 0.

    Request k must continue row k of `prompts`, which include their padding.
    """

    def __init__(
        self,
        model: Model,
        prompts: Tensor,
        processors: list[Callable[..., Any]],
        criteria: list[Callable[..., Any]],
        end_tokens: list[int],
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        if self._max_sequences < len(prompts):
            raise ValueError(
                "logits_processor and stopping_criteria see the whole batch, but this model runs "
                "one row at a time, because its quantized layers share a scale between rows. "
                "Call generate on each row"
            )
        self._ids, self._end_tokens = prompts, end_tokens
        self._processors, self._criteria = processors, criteria
        self._requests: list[Request] = []
        self._scores: dict[int, Tensor] = {}

    def add(self, ids: list[int] | Tensor, max_new_tokens: int, **options: Any) -> Request:
        scores, row = self._scores, len(self._requests)
        request = super().add(
            ids, max_new_tokens, logits_processor=lambda *_: scores.pop(row), **options
        )
        self._requests.append(request)
        return request

    def _run_pass_or_find_culprit(self) -> list[Request]:
        """No row can go on alone, so an error ends the whole batch."""
        self._run_pass()
        changed: list[Request] = []
        while column := self._next_column():
            changed += [token.sequence.request for token in column.values()]
            self._append_column(column)
        for sequence in self._active:
            sequence.drop_finished_tokens()
            if self._speculate is False:  # A choice that waits for the processors is a draft.
                del sequence.ids[sequence.final :]
        return changed

    def _finalize(self, sequence: Sequence) -> bool:
        """Only `_append_column` makes tokens final."""
        return False

    def _next_column(self) -> dict[int, Token]:
        """The token that chooses next in each unfinished row, or nothing unless all have exited."""
        exited = {
            sequence.request: token
            for sequence in self._active
            for token in sequence.tokens
            if token.position == sequence.final - 1 and not token.is_open
        }
        unfinished = {row: one for row, one in enumerate(self._requests) if not one.done}
        if any(request not in exited for request in unfinished.values()):
            return {}
        return {row: exited[request] for row, request in unfinished.items()}

    def _append_column(self, column: Mapping[int, Token]) -> None:
        batch, logits = len(self._requests), torch.stack([x.scores() for x in column.values()])
        scores = logits.new_zeros(batch, logits.shape[1])
        scores[list(column)] = logits
        scores = apply_processors(self._processors, self._ids, scores)
        for row, token in column.items():
            self._scores[row] = scores[row, None]
            self._append(token.sequence, token)
        new = [
            request.tokens[-1] if row in column else _padding(request, self._end_tokens)
            for row, request in enumerate(self._requests)
        ]
        self._ids = torch.cat([self._ids, self._ids.new_tensor(new)[:, None]], 1)
        for criterion in self._criteria:
            stops = torch.as_tensor(criterion(self._ids, scores), device="cpu").flatten()
            if len(stops) not in (1, batch):
                raise ValueError(
                    f"a stopping criterion must return one bool, or one for each of {batch} rows, "
                    f"got {len(stops)}"
                )
            for request, stop in zip(self._requests, stops.expand(batch).tolist(), strict=True):
                request.done |= bool(stop)


def _padding(request: Request, end_tokens: list[int]) -> int:
    """The token that fills a finished row."""
    last = request.tokens[-1]
    return last if last in end_tokens or not end_tokens else end_tokens[0]


def complete(
    engine: Engine,
    requests: list[Request],
    prompts: Tensor,
    max_new_tokens: int,
    end_tokens: list[int],
    streamer: Streamer | None,
) -> Generation:
    """Runs the requests to their end. The streamer gets each column once all rows have it."""
    streamed = 0

    def watch(changed: list[Request]) -> None:
        nonlocal streamed
        for request in changed:
            if request.error is not None:
                raise request.error
        if changed and streamer is not None:
            unfinished = [len(one.tokens) for one in requests if not one.done]
            ready = min(unfinished or [max(len(one.tokens) for one in requests)])
            for column in range(streamed, ready):
                tokens = [
                    x.tokens[column] if column < len(x.tokens) else _padding(x, end_tokens)
                    for x in requests
                ]
                streamer.put(torch.tensor(tokens, device="cpu"))
            streamed = max(ready, streamed)

    engine._run(watch)
    engine._runner.keep()
    tokens, index = torch.full((2, len(requests), max_new_tokens), -1, device="cpu")
    for row, request in enumerate(requests if max_new_tokens else ()):
        tokens[row] = _padding(request, end_tokens)
        for table, own in ((tokens, request.tokens), (index, request.index)):
            table[row, : len(own)] = torch.tensor(own, device="cpu")
    whole = torch.cat([prompts, tokens.to(prompts.device)], 1)
    return Generation(whole, index.to(prompts.device), engine.passes - engine.prompt_passes)
