"""The signal ops in `torch.ops.fastexit`. Each reduces the last axis."""

import torch
from torch import Tensor

from fastexit import _native
from fastexit._core.checks import result_dtype
from fastexit._core.states import check_readouts, check_state_pair
from fastexit.ops.allocation import remembering
from fastexit.ops.launch import Kernel, launch
from fastexit.ops.registry import define_op
from fastexit.ops.row_layout import lay_out
from fastexit.reference import signals as reference

PARTIAL_FLOATS = 10  # As in csrc/api/signals.h.
# On CUDA, rows are split until there are about this many warps: two waves on a large card.
ENOUGH_WARPS = 16384
MAX_PARTS = 256
# A split costs a second launch, which shorter rows do not earn back.
LONGEST_WHOLE_ROW = 4096
SHORTEST_PART = 1024


def _reduce_rows(
    kernel: Kernel, current: Tensor, previous: Tensor | None, outputs: list[Tensor], *absent: None
) -> list[Tensor]:
    rows, length = outputs[0].numel(), current.shape[-1]
    if rows == 0:
        return outputs
    layout = lay_out(outputs[0].shape, [current] if previous is None else [current, previous])
    parts, partials = 1, None
    if length > LONGEST_WHOLE_ROW and 2 * rows <= ENOUGH_WARPS:
        parts = min(ENOUGH_WARPS // rows, length // SHORTEST_PART, MAX_PARTS)
        partials = outputs[-1].new_empty(rows * parts * PARTIAL_FLOATS)
    pairs = (
        layout.shape,
        layout.rows[0],
        None if previous is None else layout.rows[1],
        parts,
        None if partials is None else partials.data_ptr(),
    )
    launch(kernel, (pairs, *map(Tensor.data_ptr, outputs), *absent), current)
    return outputs


def _empty_floats(like: Tensor, count: int) -> list[Tensor]:
    return [like.new_empty(like.shape[:-1], dtype=result_dtype(like.dtype)) for _ in range(count)]


def _empty_readout(logits: Tensor, with_kl: bool) -> list[Tensor]:
    answer = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    return [answer, *_empty_floats(logits, 4 if with_kl else 3)]


_real_floats, _real_readout = remembering(_empty_floats), remembering(_empty_readout)


def _allocate_readout(logits: Tensor, previous: Tensor | None) -> list[Tensor]:
    check_readouts(logits, previous)
    return _empty_readout(logits, previous is not None)


def _run_readout(logits: Tensor, previous: Tensor | None) -> list[Tensor]:
    check_readouts(logits, previous)
    outputs, absent = _real_readout(logits, previous is not None), [None] * (previous is None)
    return _reduce_rows(_native.kernels.readout_signals, logits, previous, outputs, *absent)


def _allocate_change(state: Tensor, previous: Tensor) -> list[Tensor]:
    check_state_pair(state, previous)
    return _empty_floats(state, 3)


def _run_change(state: Tensor, previous: Tensor) -> list[Tensor]:
    check_state_pair(state, previous)
    return _reduce_rows(_native.kernels.state_change, state, previous, _real_floats(state, 3))


def _as_list(result: object) -> list[Tensor]:
    return [value for value in vars(result).values() if value is not None]


readout_signals = define_op(
    "readout_signals(Tensor logits, Tensor? previous) -> Tensor[]",
    native=_run_readout,
    fake=_allocate_readout,
    reference=lambda *args: _as_list(reference.readout_signals(*args)),
    inner_axes=lambda *_: 1,
)
state_change = define_op(
    "state_change(Tensor state, Tensor previous) -> Tensor[]",
    native=_run_change,
    fake=_allocate_change,
    reference=lambda *args: _as_list(reference.state_change(*args)),
    inner_axes=lambda *_: 1,
)
