"""Choosing tokens from logits, with noise that belongs to a token's place and not to a moment."""

from math import inf

import torch
from torch import Tensor

from fastexit._core.checks import as_float, result_dtype
from fastexit.runtime.arguments import as_count

NO_TOKEN = -1
"""What is drawn from logits that are no distribution. Raising would wait for the device."""

_LOW_BITS = 2**32 - 1
# The shifts and factors of a 32-bit hash from Chris Wellons's search. No product passes 63 bits.
_MIX = (16, 0x21F0AAAD), (15, 0x735A2D97)


class Sampler:
    """Takes the largest of logit / temperature + Gumbel noise.

    Under one noise, two rounds whose distributions are close mostly draw the same token.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float,
        generator: torch.Generator | None,
    ) -> None:
        self.temperature = as_float("temperature", temperature)
        self.top_p, self._generator = as_float("top_p", top_p), generator
        if not 0 <= self.temperature < inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be in (0, 1], got {top_p}")
        self.top_k = None if top_k is None else as_count("top_k", top_k)
        if not temperature and (top_k is not None or top_p < 1):
            raise ValueError("top_k and top_p need a temperature above 0, since 0 is greedy")
        if temperature and not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator must be a torch.Generator or None, got {type(generator).__name__}"
            )

    def seed(self, draws: int, device: torch.device) -> None:
        """Fixes the noise of so many draws. This is the only use of the generator."""
        if self.temperature:
            self._keys = torch.randint(2**32, (draws, 2), generator=self._generator, device=device)
            self._keys[:, 0] |= 1

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `logits`. `draws` says whose noise each row takes."""
        if not self.temperature:
            return logits.argmax(1)
        logits, size = logits.to(result_dtype(logits.dtype)), logits.shape[1]
        # Of the whole row, so that a NaN is refused wherever a device's sort would put it.
        top = logits.amax(1, keepdim=True)
        if self.top_k is not None or self.top_p < 1:
            logits, tokens = logits.topk(min(self.top_k or size, size))
        else:
            tokens = torch.arange(size, device=logits.device).expand_as(logits)
        # The maximum goes first, so that a tiny temperature cannot overflow.
        scores = (logits - top) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        if self.top_p < 1:
            probs = scores.softmax(1)
            scores = scores.masked_fill(probs.cumsum(1) - probs >= self.top_p, -inf)
        winner = (scores + self._noise(tokens, draws, scores.dtype)).argmax(1, keepdim=True)
        return torch.where(top.isfinite(), tokens.gather(1, winner), NO_TOKEN)[:, 0]

    def _noise(self, tokens: Tensor, draws: Tensor, dtype: torch.dtype) -> Tensor:
        factor, offset = self._keys.index_select(0, draws).chunk(2, 1)
        bits = (tokens * factor).add_(offset).bitwise_and_(_LOW_BITS)
        for shift, mixer in _MIX:
            bits.bitwise_xor_(bits >> shift).mul_(mixer).bitwise_and_(_LOW_BITS)
        # The winners come from near 0, where a float keeps all the bits. It must not round to 1.
        uniform = bits.to(dtype).add_(0.5).mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1)
        return uniform.log1p_().neg_().log_().neg_()
