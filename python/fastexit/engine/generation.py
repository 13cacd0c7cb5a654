"""`generate`: a padded batch of prompts through an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fastexit._core.torch_internals import register_pytree_node
from fastexit.engine.request import Request
from fastexit.engine.scheduler import Engine


@dataclass(frozen=True, eq=False)
class Generation:
    """The result of `LoopedModel.generate`."""

    tokens: Tensor
    """[batch, prompt + max_new_tokens]. A sequence that has ended is padded with an end of text."""
    index: Tensor
    """[batch, max_new_tokens]: the round whose readout chose each token, or -1 after the end."""
    passes: int = 0
    """Trips through the looped layers after the prompt. A batch's trip counts once."""


# The count is no leaf, so that a map over the result meets only tensors.
register_pytree_node(
    Generation,
    lambda made: ([made.tokens, made.index], made.passes),
    lambda leaves, passes: Generation(*leaves, passes=passes),  # type: ignore[misc]
)


class Streamer(Protocol):
    def put(self, value: Tensor) -> None: ...

    def end(self) -> None: ...


def after_padding(callables: list[Callable[..., Any]], padding: Tensor) -> list[Callable[..., Any]]:
    """transformers' processors and criteria count a prompt's length with its padding."""
    if not len(padding):
        return callables
    return [lambda ids, x, f=f: f(torch.cat([padding[None], ids], 1), x) for f in callables]


def complete(
    engine: Engine,
    requests: list[Request],
    prompts: Tensor,
    new: int,
    end_tokens: list[int],
    streamer: Streamer | None,
) -> Generation:
    """The streamer gets each column of tokens once it is final in every sequence."""
    streamed = 0

    def padding(request: Request) -> int:
        last = request.tokens[-1]
        return last if last in end_tokens or not end_tokens else end_tokens[0]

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
                    x.tokens[column] if column < len(x.tokens) else padding(x) for x in requests
                ]
                streamer.put(torch.tensor(tokens, device="cpu"))
            streamed = max(ready, streamed)

    engine._run(watch)
    engine._runner.keep()
    tokens, index = torch.full((2, len(requests), new), -1, device="cpu")
    for row, request in enumerate(requests if new else ()):
        tokens[row] = padding(request)
        for table, own in ((tokens, request.tokens), (index, request.index)):
            table[row, : len(own)] = torch.tensor(own, device="cpu")
    whole = torch.cat([prompts, tokens.to(prompts.device)], 1)
    return Generation(whole, index.to(prompts.device), engine.passes - engine.prompt_passes)
