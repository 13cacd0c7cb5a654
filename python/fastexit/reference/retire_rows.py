"""The adaptive loop's bookkeeping in plain PyTorch. Gradients flow through it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def retire_rows(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
    round_index: int,
    fresh: Sequence[Tensor] = (),
    fresh_start: int = 0,
    fresh_rows: int = 0,
    fresh_slot: int = 0,
) -> list[Tensor]:
    """Copies the rows that stop to their slots among the results, and returns the next batch.

    Args:
        live: The batch's tensors, rows first.
        finished: The results of the first few of them. Written in place.
        slots: Each row's own place among the results, or -1 for an idle row. Updated in place to
            describe the next batch; entries past its end mean nothing.
        stop: Which rows stop. None stops them all.
        size: The rows of the next batch: those that go on, in order, then the fresh ones, then
            idle copies of row 0. At -1 nothing is returned, and the rows that stop become idle
            where they are.
        index: Gets `round_index` at the slots of the rows that stop.
        fresh: New rows for the last few tensors of `live`. The others get zeros.
        fresh_start: Where in those the `fresh_rows` rows start.
        fresh_slot: The slot of the first fresh row. The others follow it.
    """
    before = slots[: live[0].shape[0]].clone()
    stops = before >= 0 if stop is None else (before >= 0) & stop
    done = stops.nonzero()[:, 0]
    targets = before[done]
    for results, tensor in zip(finished, live, strict=False):
        results.index_copy_(0, targets, tensor.index_select(0, done))
    if index is not None:
        index[targets] = round_index
    if size < 0:
        slots[done] = -1
        return []
    kept = ((before >= 0) & ~stops).nonzero()[:, 0]
    if len(kept) + fresh_rows > size:
        raise ValueError(f"more rows go on than the size of the next batch, {size}")
    slots[:size] = -1
    slots[: len(kept)] = before[kept]
    sources = torch.cat([kept, kept.new_zeros(size - len(kept))])
    batch = [tensor.index_select(0, sources) for tensor in live]
    if fresh_rows:
        places = slice(len(kept), len(kept) + fresh_rows)
        slots[places] = torch.arange(fresh_slot, fresh_slot + fresh_rows, device=slots.device)
        for k, tensor in enumerate(batch, len(fresh) - len(batch)):
            tensor[places] = fresh[k].narrow(0, fresh_start, fresh_rows) if k >= 0 else 0
    return batch
