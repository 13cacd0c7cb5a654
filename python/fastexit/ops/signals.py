"""The signal ops. Each reduces the last axis."""

from dataclasses import fields
from functools import partial

import torch
from torch import Tensor

from fastexit._core.checks import as_tensor, result_dtype
from fastexit._core.results import ReadoutSignals, StateChange
from fastexit._core.states import check_readouts, check_state_pair, promote
from fastexit.ops.allocation import quickly
from fastexit.ops.launch import Struct, launch
from fastexit.ops.registry import define_op
from fastexit.ops.row_layout import lay_out
from fastexit.reference import signals as reference


@quickly
def _empty_outputs(like: Tensor, integers: int, floats: int) -> list[Tensor]:
    dtypes = [torch.int64] * integers + [result_dtype(like.dtype)] * floats
    return [like.new_empty(like.shape[:-1], dtype=dtype) for dtype in dtypes]


def _allocate_readout(logits: Tensor, previous: Tensor | None) -> list[Tensor]:
    check_readouts(logits, previous)
    return _empty_outputs(logits, 1, 3 if previous is None else 4)


def _allocate_change(state: Tensor, previous: Tensor) -> list[Tensor]:
    check_state_pair(state, previous)
    return _empty_outputs(state, 0, 3)


def _fill(
    kernel: str, names: list[str], outputs: list[Tensor], current: Tensor, previous: Tensor | None
) -> None:
    if not current.numel():
        return
    shape, rows = lay_out(outputs[0].shape, [current] if previous is None else [current, previous])
    args: Struct = dict(zip(names, [*outputs, None], strict=False))  # There may be no kl.
    args["rows"] = {
        "shape": shape,
        "current": rows[0],
        "previous": None if previous is None else rows[1],
    }
    launch(kernel, args, current)


def _as_list(result: object) -> list[Tensor]:
    return [value for value in vars(result).values() if value is not None]


_readout_op = define_op(
    "readout_signals(Tensor logits, Tensor? previous) -> Tensor[]",
    allocate=_allocate_readout,
    fill=partial(_fill, "readout_signals", [field.name for field in fields(ReadoutSignals)]),
    reference=lambda *args: _as_list(reference.readout_signals(*args)),
    inner_axes=lambda *_: 1,
)
_change_op = define_op(
    "state_change(Tensor state, Tensor previous) -> Tensor[]",
    allocate=_allocate_change,
    fill=partial(_fill, "state_change", [field.name for field in fields(StateChange)]),
    reference=lambda *args: _as_list(reference.state_change(*args)),
    inner_axes=lambda *_: 1,
)


def readout_signals(logits: Tensor, previous: Tensor | None = None) -> ReadoutSignals:
    """Measures of how certain q = softmax(logits) is, from one pass over the logits.

    The answer is argmax(logits), the confidence max(q), the margin max(q) minus the second largest
    and the entropy -sum(q * log(q)). With p = softmax(previous), kl is sum(p * log(p / q)). None of
    them has a gradient.

    The KL stays accurate where two readouts almost agree. On 49,152 float32 logits moved by normal
    noise, a KL of 5e-9 is right to 1e-5 of itself, where the plain formula is off by a factor of
    50. The hardest case is a flat readout in which only the top logit moves: a KL of 9e-9 is then
    1.5% high. A probability below e^-64 of the top one (e^-600 in float64) may count as 0, and an
    entropy below about 1e-6 is rough.

    A row with NaN, +inf or nothing but -inf gives NaN, as softmax does; in `previous`, only its kl
    does. A logit that falls to -inf gives a kl of +inf. On the CPU a row gets the same bits in any
    batch and on any number of threads, and on CUDA in equal shapes. Inputs are copied in the same
    cases as the states of `mix_states`.

    Args:
        logits: [..., vocabulary], of 2 to 2**30. An entry of -inf is left out of the vocabulary.
            For a binary head's one logit z, pass `torch.cat([torch.zeros_like(z), z], -1)`.
        previous: The previous round's logits, of the same shape.

    >>> import torch
    >>> result = readout_signals(torch.tensor([0.25, 0.75]).log(), torch.zeros(2))
    >>> result.answer, result.confidence, result.margin
    (tensor(1), tensor(0.7500), tensor(0.5000))
    >>> result.entropy, result.kl
    (tensor(0.5623), tensor(0.1438))
    """
    if previous is not None:
        logits, previous = promote("logits", logits, previous)
    return ReadoutSignals(*_readout_op(as_tensor("logits", logits), previous))


def state_change(state: Tensor, previous: Tensor) -> StateChange:
    """How far each [..., hidden] row moved in a round, in one pass and with no gradient.

    The distance is |state - previous|, and the relative change is that over |state|. A state that
    did not move has a relative change of 0, and a zero vector has a cosine of 0.

    The distance is summed from the differences, so a change of one bit is seen. Squares are float32
    as in `torch.linalg.vector_norm`: elements below about 1e-19 lose digits, states wholly below
    1e-23 look equal, and a norm above about 1e19 can overflow.

    >>> import torch
    >>> result = state_change(torch.tensor([3.0, 4.0]), torch.tensor([3.0, 0.0]))
    >>> result.distance, result.relative_change, result.cosine
    (tensor(4.), tensor(0.8000), tensor(0.6000))
    """
    return StateChange(*_change_op(*promote("state", state, previous)))
