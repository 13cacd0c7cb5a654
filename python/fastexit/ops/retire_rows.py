"""`torch.ops.fastexit.retire_rows` and `refill_rows`: a round's partition and all of its moves.

`fastexit.reference.retire_rows` says what they do.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import check_device
from fastexit.ops.allocation import empty_beside
from fastexit.ops.launch import Struct, are_plain, launch, may_launch_directly
from fastexit.ops.registry import define_op
from fastexit.reference import retire_rows as reference


class _Move(NamedTuple):
    live: list[Tensor]
    finished: list[Tensor]
    slots: Tensor
    stop: Tensor | None
    size: int
    exit_index: Tensor | None
    round_index: int
    fresh: Sequence[Tensor] = ()
    fresh_start: int = 0
    fresh_rows: int = 0
    fresh_slot: int = 0


def _check_vector(name: str, vector: Tensor, dtype: torch.dtype, least: int, like: Tensor) -> None:
    check_device(name, vector, like.device)
    if vector.dim() != 1:
        raise ValueError(f"{name} must have one axis, got {list(vector.shape)}")
    if vector.dtype is not dtype or vector.numel() < least:
        raise ValueError(
            f"{name} must have shape [{least}] and {dtype}, got {list(vector.shape)} {vector.dtype}"
        )


def _check_rows(name: str, tensors: Sequence[Tensor], likes: list[Tensor], rows: int) -> None:
    for position, (tensor, like) in enumerate(zip(tensors, likes, strict=False)):
        check_device(name, tensor, like.device)
        shape = (rows, *tuple(like.shape)[1:])
        if tensor.shape != shape or tensor.dtype is not like.dtype:
            raise ValueError(
                f"tensor {position} of {name} must keep its dtype and the shape of a row: expected "
                f"{like.dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )


def _check(move: _Move) -> None:
    """The binding checks the slots' values, and that what is written overlaps nothing."""
    live, finished, slots, stop, size, index, _, fresh, start, count, _ = move
    if not (live and finished and live[0].dim() and finished[0].dim()):
        raise ValueError("live and finished must each hold at least one tensor, rows first")
    if max(len(finished), len(fresh)) > len(live):
        raise ValueError(f"finished and fresh must each hold at most {len(live)} tensors")
    first = live[0]
    rows, capacity, device = first.shape[0], finished[0].shape[0], first.device
    for position, tensor in enumerate(live):
        if not tensor.dim() or tensor.shape[0] != rows or tensor.device != device:
            raise ValueError(
                f"tensor {position} of live must have shape [{rows}, ...] on {device}, "
                f"got {list(tensor.shape)} on {tensor.device}"
            )
    _check_rows("finished", finished, live, capacity)
    if fresh:
        available = fresh[0].shape[0] if fresh[0].dim() else 0
        _check_rows("fresh", fresh, live[-len(fresh) :], max(available, start + count))
    if min(start, count, size + 1) < 0:
        raise ValueError(
            f"size must be at least -1, and fresh_start and fresh_rows at least 0, "
            f"got {size}, {start} and {count}"
        )
    if size > 0 and not rows:
        raise ValueError(f"an empty batch has no row to pad {size} rows with")
    _check_vector("slots", slots, torch.int64, max(rows, size), first)
    if index is not None:
        _check_vector("index", index, torch.int64, capacity, first)
    if stop is not None:
        _check_vector("stop", stop, torch.bool, rows, first)
        if stop.numel() != rows:
            raise ValueError(f"stop must have shape [{rows}], got {list(stop.shape)}")


def _allocate(move: _Move) -> list[Tensor]:
    _check(move)
    size = move.size
    return [x.new_empty(size, *tuple(x.shape)[1:]) for x in move.live] if size >= 0 else []


def _fill(kept: list[Tensor], move: _Move) -> None:
    written = [x for x in (*move.finished, move.slots, move.exit_index) if x is not None]
    if not all(map(Tensor.is_contiguous, written)):
        raise ValueError("finished, slots and index must be contiguous")
    if move.live[0].shape[0]:
        torch.autograd.graph.increment_version(written)
        _launch(_struct(kept, move), move.slots)


def _struct(kept: list[Tensor], move: _Move) -> Struct:
    live, finished, slots, stop, size, index, round_index, fresh, start, count, slot = move
    rows = live[0].shape[0]
    zeros = [None] * (len(live) - len(fresh))
    sources = [*zeros, *(x.narrow(0, start, count).contiguous() for x in fresh)]
    return {
        "stop": None if stop is None else stop.contiguous(),
        "slots": slots,
        "rows": rows,
        "size": size,
        "fresh_rows": count,
        "fresh_slot": slot,
        "capacity": finished[0].shape[0],
        "index": index,
        "round_index": round_index,
        "arrays": [
            {
                "live": x.contiguous(),
                "fresh": source,
                "kept": new,
                "finished": results,
                "row_bytes": x.nbytes // rows,
            }
            for x, source, new, results in zip_longest(live, sources, kept, finished)
        ],
        "array_count": len(live),
    }


def _launch(args: Struct, like: Tensor) -> None:
    if launch("retire_rows", args, like):
        raise ValueError(f"more rows go on than the size of the next batch, {args['size']}")


def _in_torch(move: _Move) -> list[Tensor]:
    _check(move)
    return reference.retire_rows(*move)


retire_rows, refill_rows = (
    define_op(
        f"{name}(Tensor[] live, Tensor(a!)[] finished, Tensor(b!) slots, Tensor? stop, "
        f"SymInt size, Tensor(c!)? index, int round_index{more}) -> Tensor[]",
        parse=lambda *args: (_Move(*args),),
        allocate=_allocate,
        fill=_fill,
        reference=_in_torch,
        backward="reference",
    )
    for name, more in [
        ("retire_rows", ""),
        ("refill_rows", ", Tensor[] fresh, int fresh_start, int fresh_rows, int fresh_slot"),
    ]
)


class RowMover:
    """The ops, for a loop that made `finished`, `slots` and `index` itself.

    While the batch's tensors stay plain and of one kind, it reuses the kernel's arguments.
    """

    def __init__(self, finished: list[Tensor], slots: Tensor, index: Tensor | None) -> None:
        self._finished, self._slots, self._index = finished, slots, index
        self._is_direct = may_launch_directly(slots) and are_plain(finished)
        # For each tensor of the batch: a row's shape, the strides, the dtype and its `RowArray`.
        self._kinds: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, Struct]] = []

    def __call__(
        self, live: list[Tensor], stop: Tensor | None, size: int, round_index: int, *fresh: Any
    ) -> list[Tensor]:
        """`fresh` is nothing, or the last four arguments of `refill_rows`."""
        read = [*live, *fresh[0]] if fresh else live
        is_direct = self._is_direct and are_plain(read if stop is None else [stop, *read])
        if is_direct and self._kinds:
            kept = self._repeat(live, stop, size, round_index, *fresh)
            if kept is not None:
                return kept
        args: Any = live, self._finished, self._slots, stop, size, self._index, round_index, *fresh
        if not is_direct:
            # A subclass that wraps several tensors would run the op on each, moving `slots` twice.
            if any(type(x) is not Tensor and hasattr(x, "__tensor_flatten__") for x in read):
                return _in_torch(_Move(*args))
            return list((refill_rows if fresh else retire_rows)(*args))
        kept = _allocate(move := _Move(*args))
        self._args = _struct(kept, move)
        _launch(self._args, self._slots)
        self._kinds = [
            (tuple(x.shape)[1:], x.stride(), x.dtype, array)
            for x, array in zip(kept, self._args["arrays"], strict=False)
        ]
        for array in self._args["arrays"]:  # Or the old batch would outlive the next round.
            array["live"] = array["fresh"] = array["kept"] = None
        return kept

    def _repeat(
        self,
        live: list[Tensor],
        stop: Tensor | None,
        size: int,
        round_index: int,
        fresh: Sequence[Tensor] = (),
        start: int = 0,
        count: int = 0,
        slot: int = 0,
    ) -> list[Tensor] | None:
        """None if anything needs a closer look."""
        args, device, empty, kept = self._args, self._slots.device, empty_beside(self._slots), []
        is_usual = stop is None or (stop.is_contiguous() and stop.device == device)
        if not is_usual or size > self._slots.numel():
            return None
        rows = live[0].shape[0] if stop is None else stop.numel()
        for x, (row_shape, strides, dtype, array) in zip(live, self._kinds, strict=False):
            is_alike = x.shape == (rows, *row_shape) and x.dtype is dtype and x.device == device
            if not (is_alike and x.is_contiguous()):
                return None
            array["live"], array["kept"] = x.data_ptr(), None
            if size >= 0:
                kept.append(new := empty((size, *row_shape), strides, dtype))
                array["kept"] = new.data_ptr()
        for x, (row_shape, _, dtype, array) in zip(fresh[::-1], self._kinds[::-1], strict=False):
            is_alike = x.shape[1:] == row_shape and x.dtype is dtype and x.device == device
            if not (is_alike and x.is_contiguous()):
                return None
            array["fresh"] = x.data_ptr() + start * array["row_bytes"]
        args.update(stop=stop, rows=rows, size=size, round_index=round_index, array_count=len(live))
        args.update(fresh_rows=count, fresh_slot=slot)
        _launch(args, self._slots)
        return kept
