"""`torch.ops.fastexit.retire_rows`: a round's partition and all of its moves in one call.

`fastexit.reference.rows` says what it does.
"""

from array import array

import torch
from torch import Tensor

from fastexit import _native
from fastexit.ops.launch import launch
from fastexit.ops.registry import define_op
from fastexit.reference import rows as reference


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


def _mismatch(position: int, tensor: Tensor, rows: int, like: Tensor, slots: Tensor) -> ValueError:
    return ValueError(
        f"tensor {position} of the state must keep its dtype and the shape of a row, with one row "
        f"for each row of the batch: expected {like.dtype} {[rows, *like.shape[1:]]} on "
        f"{slots.device}, got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    )


def _run(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
    round_index: int,
) -> list[Tensor]:
    try:
        rows, capacity = live[0].shape[0], finished[0].shape[0]
    except IndexError:
        raise ValueError("live and finished must hold at least one tensor, rows first") from None
    device, results = slots.device, len(finished)
    _check_vector("slots", slots, torch.int64, max(rows, size), device)
    if stop is not None:
        stop = stop.contiguous()
        _check_vector("stop", stop, torch.bool, rows, device)
    if index is not None:
        _check_vector("index", index, torch.int64, capacity, device)
    if not rows:
        return _allocate(live, finished, slots, stop, size, index, round_index)

    kept: list[Tensor] = []
    table: list[int] = []
    live = [tensor.contiguous() for tensor in live]
    for position, tensor in enumerate(live):
        count, *row_shape = tensor.shape or (None,)
        if count != rows or tensor.device != device:
            raise _mismatch(position, tensor, rows, tensor, slots)
        kept_address = finished_address = 0
        if position < results:
            result = finished[position]
            if result.shape != (capacity, *row_shape) or result.dtype is not tensor.dtype:
                raise _mismatch(position, tensor, rows, result, slots)
            if result.device != device or not result.is_contiguous():
                raise ValueError(f"tensor {position} of finished must be contiguous on {device}")
            finished_address = result.data_ptr()
        if size >= 0:
            kept.append(output := tensor.new_empty(size, *row_shape))
            kept_address = output.data_ptr()
        table += tensor.data_ptr(), kept_address, finished_address, tensor.nbytes // rows

    arrays = array("q", table)
    scratch = slots.new_empty(rows + max(size, 0))
    args = (
        None if stop is None else stop.data_ptr(),
        slots.data_ptr(),
        rows,
        size,
        capacity,
        None if index is None else index.data_ptr(),
        round_index,
        scratch.data_ptr(),
        arrays.buffer_info()[0],
        len(live),
    )
    if launch(_native.kernels.retire_rows, args, slots):
        raise ValueError(f"more rows go on than the size of the next batch, {size}")
    return kept


def _allocate(
    live: list[Tensor],
    finished: list[Tensor],
    slots: Tensor,
    stop: Tensor | None,
    size: int,
    index: Tensor | None,
    round_index: int,
) -> list[Tensor]:
    if size > 0 and not live[0].shape[0]:
        raise ValueError(f"an empty batch has no row to pad {size} rows with")
    return [tensor.new_empty(size, *tensor.shape[1:]) for tensor in live] if size >= 0 else []


retire_rows = define_op(
    "retire_rows(Tensor[] live, Tensor(a!)[] finished, Tensor(b!) slots, Tensor? stop, "
    "SymInt size, Tensor(c!)? index, int round_index) -> Tensor[]",
    native=_run,
    fake=_allocate,
    reference=reference.retire_rows,
)
