"""Choosing tokens from logits."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from fastexit._core.checks import as_float, result_dtype
from fastexit.runtime.arguments import as_count


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        if not 0 <= as_float("temperature", self.temperature) < inf:
            raise ValueError(f"temperature must be finite and at least 0, got {self.temperature}")
        if not 0 < as_float("top_p", self.top_p) <= 1:
            raise ValueError(f"top_p must be in (0, 1], got {self.top_p}")
        if self.top_k is not None:
            as_count("top_k", self.top_k)
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top_k and top_p need a temperature above 0, since 0 is greedy")

    def __call__(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits.argmax(1)
        logits, tokens = logits.to(result_dtype(logits.dtype)), None
        # Of the whole row, so that a NaN is refused wherever a device's sort would put it.
        top = logits.amax(1, keepdim=True)
        if self.top_k is not None or self.top_p < 1:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # The maximum goes first, so that a tiny temperature cannot overflow.
        temperature = max(self.temperature, torch.finfo(logits.dtype).tiny)
        probs = ((logits - top) / temperature).softmax(1)
        if self.top_p < 1:
            probs = probs.masked_fill(probs.cumsum(1) - probs >= self.top_p, 0)
        drawn = probs.multinomial(1, generator=self.generator)
        return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]
