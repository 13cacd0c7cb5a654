"""Losses and signals from any output head, without holding all its logits.

A plain weight goes through the fused head. Any other module is called on chunks of rows.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.modules import module as modules
from torch.utils.checkpoint import checkpoint

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import check_values, result_dtype
from fastexit._core.head import LinearReadout, as_readout
from fastexit.looped.documents import IGNORED
from fastexit.ops.head import linear_readout
from fastexit.ops.signals import readout_signals

_LEAST_CHUNK_ROWS = 256
_SHARDED_CHUNKS = 16


def plain_weights(head: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if calling `head` would do nothing but apply them."""
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return None
    if head._forward_hooks or head._forward_pre_hooks:
        return None
    if head._backward_hooks or head._backward_pre_hooks:
        return None
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None
    weight, bias = head.weight, head.bias
    for tensor in (weight,) if bias is None else (weight, bias):
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided:
            return None
    return weight, bias  # type: ignore[return-value]


def _sharded_modules(head: nn.Module) -> list[Any]:
    return [module for module in head.modules() if hasattr(module, "unshard")]


def _count_chunks(head: nn.Module, rows: int, hidden: int) -> int:
    # Each call of a head that FSDP shards on its own is a collective. Ranks hold different numbers
    # of tokens, and must make the same number of calls.
    if _sharded_modules(head):
        return _SHARDED_CHUNKS
    # Each call reads the whole weight, so a chunk's logits may be half as large as the weight.
    return max(1, -(-rows // max(_LEAST_CHUNK_ROWS, hidden // 2)))


def _split(rows: Tensor, chunks: int, filler: int) -> tuple[Tensor, ...]:
    """Pads `rows` into equal chunks. None is empty, since quantized layers refuse empty input."""
    size = max(1, -(-len(rows) // chunks))
    extra = (0, 0) * (rows.dim() - 1) + (0, size * chunks - len(rows))
    return torch.split(pad(rows, extra, value=filler), size)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    with without_autocast(logits):
        wide = logits.to(result_dtype(logits.dtype))
        return cross_entropy(wide, targets, ignore_index=IGNORED, reduction="none")


def _without_nan(states: Tensor) -> tuple[Tensor, Tensor]:
    """Which rounds ran, and the states with ones in the others.

    NaN would spoil the head's gradient, or a shared scale. A head may divide by a state's norm.
    """
    ran = states.isfinite().all(-1)
    return ran, states.where(ran[..., None], 1)


def round_losses(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of `head(states)`, [tokens, rounds], with gradients.

    It is 0 where the target is ignored, and otherwise NaN where the state is. The backward pass
    makes each chunk's logits again, with the same dropout.
    """

    def of_chunk(rows: Tensor, classes: Tensor) -> Tensor:
        # The FSDP of torch 2.10 leaves the weights sharded when it recomputes a second chunk.
        for module in _sharded_modules(head):
            module.unshard()
        return _cross_entropy(head(rows), classes)

    ran, states = _without_nan(states)
    counted = (targets != IGNORED)[:, None]
    rows, classes = states.flatten(0, 1), targets[:, None].where(ran, IGNORED).flatten()
    # Only eager code on the CPU can leave rows out without waiting for a device.
    kept = None
    if rows.is_cpu and not torch.compiler.is_compiling():
        kept = (classes != IGNORED).nonzero()[:, 0]
        rows, classes = rows[kept], classes[kept]
    chunks = _count_chunks(head, *rows.shape)
    pairs = zip(_split(rows, chunks, 1), _split(classes, chunks, IGNORED), strict=True)
    parts = [
        checkpoint(of_chunk, *pair, use_reentrant=False) if chunks > 1 else of_chunk(*pair)
        for pair in pairs
    ]
    losses = torch.cat(parts)[: len(rows)]
    if kept is not None:
        losses = losses.new_zeros(ran.numel()).index_put((kept,), losses)
    return losses.view(ran.shape).masked_fill(counted & ~ran, torch.nan)


def _read_chunk(head: nn.Module, states: Tensor, targets: Tensor) -> list[Tensor]:
    logits = head(states.flatten(0, 1)).unflatten(0, states.shape[:2])
    vocabulary = logits.shape[-1]
    check_values(
        f"targets must be from 0 to {vocabulary - 1}, or {IGNORED}",
        targets,
        lambda x: ((x < 0) & (x != IGNORED)) | (x >= vocabulary),
    )
    columns, previous = [], None
    for current in logits.unbind(1):
        read = readout_signals(current, previous)
        kl = torch.full_like(read.entropy, torch.nan) if read.kl is None else read.kl
        loss = _cross_entropy(current, targets)
        columns.append([read.answer, read.confidence, read.margin, read.entropy, kl, loss])
        previous = current
    return [torch.stack(field, 1) for field in zip(*columns, strict=True)]


def _read_in_chunks(head: nn.Module, states: Tensor, targets: Tensor | None) -> LinearReadout:
    ran, states = _without_nan(states)
    tokens, rounds, hidden = states.shape
    classes = torch.full_like(ran[:, 0], IGNORED, dtype=torch.int64) if targets is None else targets
    chunks = _count_chunks(head, tokens * rounds, hidden)
    pairs = zip(_split(states, chunks, 1), _split(classes.long(), chunks, IGNORED), strict=True)
    parts = [_read_chunk(head, *pair) for pair in pairs]
    answer, *signals, kl, loss = (torch.cat(x)[:tokens] for x in zip(*parts, strict=True))
    found = [answer, *(x.where(ran, torch.nan) for x in signals)]
    found.append(kl.where(ran & ran.roll(1, 1), torch.nan))
    if targets is not None:
        found.append(loss.where(ran | (targets == IGNORED)[:, None], torch.nan))
    return as_readout(found)


@torch.no_grad()
def read_out(head: nn.Module, states: Tensor, targets: Tensor | None = None) -> LinearReadout:
    """`linear_readout` of any head's own logits.

    `states` is [tokens, rounds, hidden] and `targets` [tokens]. A round that a token did not run
    has a state of NaN, and gives NaN and an answer of -1. A target of -100 gives a loss of 0.
    """
    if (weights := plain_weights(head)) is None:
        found = _read_in_chunks(head, states, targets)
    else:
        found = linear_readout(states, weights[0], targets, weights[1], ignore_index=IGNORED)
    answer, confidence = found.signals.answer, found.signals.confidence
    assert answer is not None and confidence is not None
    signals = replace(found.signals, answer=answer.masked_fill(confidence.isnan(), -1))
    return replace(found, signals=signals)
