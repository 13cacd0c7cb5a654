"""Choosing tokens from logits, with noise that a request's seed and the position fix."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import as_float, result_dtype
from fastexit.looped.cache import as_indices, as_table
from fastexit.ops import fused
from fastexit.runtime.arguments import as_count

NO_TOKEN = -1
"""What is chosen from logits that are no distribution. It is an error only once it is final."""

_LOW_BITS = 2**32 - 1
# The shifts and factors of a 32-bit hash from Chris Wellons's search. No product passes 63 bits.
_MIX = (16, 0x21F0AAAD), (15, 0x735A2D97)


def _mix(bits: Any) -> Any:
    """Of an int, or in place of a tensor."""
    bits &= _LOW_BITS
    for shift, mixer in _MIX:
        bits ^= bits >> shift
        bits *= mixer
        bits &= _LOW_BITS
    return bits


def noise_key(seed: Any, position: Any, stream: Any = 0) -> tuple[Any, Any]:
    """For `random_bits`. Each argument is an int, or a tensor of one shape."""
    offset = _mix(_mix(_mix(stream + 1) + position) ^ seed)
    return _mix(offset + (seed >> 32) + 1) | 1, _mix(offset ^ (offset >> 15) ^ (seed >> 32))


def random_bits(factor: Tensor, offset: Tensor, counters: Tensor) -> Tensor:
    """32 bits for each row's key and each counter, as [rows, counters]."""
    bits: Tensor = _mix((counters * factor[:, None]).add_(offset[:, None]))
    return bits


class Sampling(NamedTuple):
    """Takes the largest of logit / temperature + Gumbel noise.

    Under one noise, two rounds whose distributions are close mostly choose the same token.
    """

    temperature: float
    top_k: int | None
    top_p: float

    @staticmethod
    def checked(temperature: float, top_k: int | None, top_p: float) -> "Sampling":
        temperature, top_p = as_float("temperature", temperature), as_float("top_p", top_p)
        if not 0 <= temperature < inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be in (0, 1], got {top_p}")
        if not temperature and (top_k is not None or top_p < 1):
            raise ValueError("top_k and top_p need a temperature above 0, since 0 is greedy")
        return Sampling(temperature, None if top_k is None else as_count("top_k", top_k), top_p)

    def choose(self, logits: Tensor, keys: list[tuple[int, int]]) -> Tensor:
        """A token for each row of `logits`, under the noise of that row's key."""
        if not self.temperature:
            top, tokens = logits.max(1)
            return tokens.where(top.isfinite(), NO_TOKEN)
        own_keys, has_cuts = as_table(keys, logits.device), self.top_k or self.top_p < 1
        if not has_cuts and (found := fused.sample(logits, own_keys, self.temperature)) is not None:
            return found
        logits, size = logits.to(result_dtype(logits.dtype)), logits.shape[1]
        # Of the whole row, so that a NaN is refused wherever a device's sort would put it.
        top = logits.amax(1, keepdim=True)
        if has_cuts:
            logits, tokens = logits.topk(min(self.top_k or size, size))
        else:
            tokens = torch.arange(size, device=logits.device).expand_as(logits)
        # The maximum goes first, so that a tiny temperature cannot overflow.
        scores = (logits - top) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        if self.top_p < 1:
            probs = scores.softmax(1)
            scores = scores.masked_fill(probs.cumsum(1) - probs >= self.top_p, -inf)
        factor, offset = own_keys.unbind(1)
        bits = random_bits(factor, offset, tokens)
        # The winners come from near 0, where a float keeps all the bits. It must not round to 1.
        uniform = bits.to(scores.dtype).add_(0.5).mul_(-(2.0**-32)).clamp_(min=2.0**-24 - 1)
        winner = scores.sub_(uniform.log1p_().neg_().log_()).argmax(1, keepdim=True)
        return torch.where(top.isfinite(), tokens.gather(1, winner), NO_TOKEN)[:, 0]


def choose_each(logits: Tensor, samplings: list[Sampling], keys: list[tuple[int, int]]) -> Tensor:
    """For rows that may each have their own settings."""
    if len(kinds := set(samplings)) == 1:
        return samplings[0].choose(logits, keys)
    tokens = torch.empty(len(keys), dtype=torch.int64, device=logits.device)
    for kind in kinds:
        rows = [k for k, own in enumerate(samplings) if own == kind]
        index = as_indices(rows, logits.device)
        tokens[index] = kind.choose(logits[index], [keys[k] for k in rows])
    return tokens


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    logs = logits.log_softmax(1, result_dtype(logits.dtype))
    return logs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
