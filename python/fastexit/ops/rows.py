"""`torch.ops.fastexit.retire_rows`: a round's partition and all of its moves in one call.

`fastexit.reference.rows` says what it does.
"""

from array import array
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import check_device
from fastexit.ops.allocation import empty_beside
from fastexit.ops.launch import launch
from fastexit.ops.registry import define_op
from fastexit.reference import rows as reference

PARTITION_BLOCKS = 256  # As in csrc/api/runtime.h.


def _check_vector(
    name: str, vector: Tensor, dtype: torch.dtype, length: int, device: torch.device
) -> None:
    if (
        vector.dtype is not dtype
        or vector.numel() < length
        or vector.device != device
        or not vector.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be contiguous {dtype} [{length}] on {device}, got {vector.dtype} "
            f"{list(vector.shape)} on {vector.device}"
        )


@lru_cache(maxsize=4096)
def _outline(shape: torch.Size) -> tuple[int | None, tuple[int, ...], tuple[int, ...]]:
    """The rows, the shape of one, and contiguous strides."""
    strides = tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    return shape[0] if shape else None, tuple(shape[1:]), strides


class FreshRows(NamedTuple):
    """Rows that join the next batch, after those that go on."""

    sources: list[Tensor | None]
    """One for each tensor of the batch. None gives zeros."""
    first: int
    rows: int
    first_slot: int


class RowMover:
    """The op, with what stays the same from round to round checked once."""

    def __init__(self, finished: list[Tensor], slots: Tensor, index: Tensor | None) -> None:
        if not finished or not finished[0].dim():
            raise ValueError("finished must hold at least one tensor, rows first")
        self._device, self._capacity = device, capacity = slots.device, finished[0].shape[0]
        _check_vector("slots", slots, torch.int64, 0, device)
        if index is not None:
            _check_vector("index", index, torch.int64, capacity, device)
        self._results = []
        for position, result in enumerate(finished):
            count, row_shape, _ = _outline(result.shape)
            if count != capacity or result.device != device or not result.is_contiguous():
                raise ValueError(
                    f"finished[{position}] must be contiguous [{capacity}, ...] on {device}"
                )
            self._results.append((result.dtype, row_shape, result.data_ptr()))
        self._slots, self._most_rows = slots, slots.numel()
        scratch = slots.new_empty(PARTITION_BLOCKS + 2 * self._most_rows)
        self._index_address = None if index is None else index.data_ptr()
        self._slots_address, self._scratch_address = slots.data_ptr(), scratch.data_ptr()
        self._kept_alive = [*finished, index, scratch]

    def _changed(
        self,
        position: int,
        tensor: Tensor,
        dtype: torch.dtype,
        shape: list[int],
        device: torch.device,
    ) -> ValueError:
        """The loops put the policy's memory, which has no results, last."""
        name = "the state"
        if position >= len(self._results):
            name, position = "the policy's memory", position - len(self._results)
        return ValueError(
            f"tensor {position} of {name} must keep its dtype and the shape of a row, with one row "
            f"for each row of the batch: expected {dtype} {shape} on {device}, got {tensor.dtype} "
            f"{list(tensor.shape)} on {tensor.device}"
        )

    def __call__(
        self,
        live: list[Tensor],
        stop: Tensor | None,
        rows: int,
        size: int,
        round_index: int,
        fresh: FreshRows | None = None,
    ) -> list[Tensor]:
        """The tensors are contiguous, and `stop` has been checked."""
        if rows > self._most_rows or size > self._most_rows:
            raise ValueError(f"slots must have {max(rows, size)} entries, got {self._most_rows}")
        kept: list[Tensor] = []
        table: list[int] = []
        device, results, empty = self._device, iter(self._results), empty_beside(self._slots)
        for position, tensor in enumerate(live):
            count, row_shape, strides = _outline(tensor.shape)
            dtype, expected, finished = next(results, None) or (tensor.dtype, row_shape, 0)
            if (
                count != rows
                or row_shape != expected
                or tensor.dtype is not dtype
                or tensor.device != device
            ):
                raise self._changed(position, tensor, dtype, [rows, *expected], device)
            address = 0
            if size >= 0:
                kept.append(output := empty((size, *row_shape), strides, dtype))
                address = output.data_ptr()
            row_bytes, fresh_address = tensor.nbytes // rows, 0
            if fresh and (source := fresh.sources[position]) is not None:
                available, source_shape, _ = _outline(source.shape)
                if (
                    source_shape != row_shape
                    or source.dtype is not dtype
                    or source.device != device
                    or (available or 0) < fresh.first + fresh.rows
                ):
                    raise self._changed(
                        position, tensor, source.dtype, [rows, *source_shape], source.device
                    )
                fresh_address = source.data_ptr() + fresh.first * row_bytes
            table += tensor.data_ptr(), fresh_address, address, finished, row_bytes
        arrays = array("q", table)
        args = (
            None if stop is None else stop.data_ptr(),
            self._slots_address,
            rows,
            size,
            fresh and fresh.rows,
            fresh and fresh.first_slot,
            self._capacity,
            self._index_address,
            round_index,
            self._scratch_address,
            arrays.buffer_info()[0],
            len(live),
        )
        if launch(_native.kernels.retire_rows, args, self._slots):
            raise ValueError(f"more rows go on than the size of the next batch, {size}")
        return kept


def _run(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
    round_index: int,
) -> list[Tensor]:
    rows = _check_shapes(live, finished, slots, stop, size, index)
    move = RowMover(finished, slots, index)
    if not rows:
        return _allocate(live, finished, slots, stop, size, index, round_index)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in live + finished):
        raise ValueError("retire_rows carries no gradient, but live or finished requires one")
    live = [tensor.contiguous() for tensor in live]
    if stop is not None:
        stop = stop.contiguous()
        _check_vector("stop", stop, torch.bool, rows, slots.device)
    written = [*finished, slots] if index is None else [*finished, slots, index]
    _check_apart(written, live if stop is None else [*live, stop])
    capacity = finished[0].shape[0]
    if slots.is_cpu and slots.numel() and (last := int(slots[:rows].max())) >= capacity:
        raise ValueError(f"slots must be below the {capacity} rows of finished, got {last}")
    torch.autograd.graph.increment_version(written)
    return move(live, stop, rows, size, round_index)


def _check_shapes(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
) -> int:
    """Returns the rows. One meta tensor sends a whole call to the fake kernel, so it checks too."""
    if not live or not live[0].dim():
        raise ValueError("live must hold at least one tensor, rows first")
    rows, device = live[0].shape[0], live[0].device
    for position, tensor in enumerate(live):
        if tensor.shape[:1] != (rows,):
            raise ValueError(
                f"tensor {position} of live must have shape [{rows}, ...], got {list(tensor.shape)}"
            )
    for name, tensors in (("live", live), ("finished", finished)):
        for tensor in tensors:
            check_device(name, tensor, device)
    for name, vector in (("slots", slots), ("stop", stop), ("index", index)):
        if vector is not None:
            check_device(name, vector, device)
            if vector.dim() != 1:
                raise ValueError(f"{name} must have one axis, got {list(vector.shape)}")
    if stop is not None and stop.shape[0] != rows:
        raise ValueError(f"stop must have shape [{rows}], got {list(stop.shape)}")
    if len(finished) > len(live):
        raise ValueError(f"finished must hold at most {len(live)} tensors, got {len(finished)}")
    if size < -1:
        raise ValueError(f"size must be at least -1, got {size}")
    if size > 0 and not rows:
        raise ValueError(f"an empty batch has no row to pad {size} rows with")
    return rows


def _check_apart(written: list[Tensor], read: list[Tensor]) -> None:
    """All are contiguous. Those that are only read may overlap each other."""
    spans = [(x.data_ptr(), x.nbytes, k < len(written)) for k, x in enumerate(written + read)]
    any_end = written_end = 0
    for start, length, is_written in sorted(span for span in spans if span[1]):
        if start < (any_end if is_written else written_end):
            raise ValueError("finished, slots and index must share no memory with another argument")
        any_end = max(any_end, start + length)
        written_end = start + length if is_written else written_end


def _allocate(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
    round_index: int,
) -> list[Tensor]:
    _check_shapes(live, finished, slots, stop, size, index)
    return [tensor.new_empty(size, *tensor.shape[1:]) for tensor in live] if size >= 0 else []


retire_rows = define_op(
    "retire_rows(Tensor[] live, Tensor(a!)[] finished, Tensor(b!) slots, Tensor? stop, "
    "SymInt size, Tensor(c!)? index, int round_index) -> Tensor[]",
    native=_run,
    fake=_allocate,
    reference=reference.retire_rows,
)
