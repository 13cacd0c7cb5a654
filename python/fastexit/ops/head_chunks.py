"""Runs the output head a chunk of logits at a time. torch does the matmuls."""

from collections.abc import Iterator, Sequence
from math import nan, prod
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.head import Head, Targets
from fastexit.ops.allocation import quickly
from fastexit.ops.build import HAS_BFLOAT16_MATMUL
from fastexit.ops.launch import has_kernels, launch
from fastexit.ops.row_layout import DTYPE_NAMES
from fastexit.ops.signals import readout_signals
from fastexit.reference import head as reference

LEAST_CHUNK_BYTES = 32 * 2**20
# Each chunk reads the weight twice and rewrites its gradient. To hide that behind arithmetic, a
# chunk grows with the weight: to three quarters of a float32 gradient, or to half of it where
# autocast's copy of the weight takes memory too.
_CHUNK_BYTES_PER_WEIGHT, _CHUNK_BYTES_PER_CAST_WEIGHT = 3, 2
# Matmuls work in tiles of rows, and a partial tile costs as much as a whole one.
_ROW_MULTIPLE = 64
_LINE_BYTES = 128  # One cache line of a GPU, and two of a CPU.
# A tile of a 16-bit matmul this size stays in the CPU's cache while it is cast to or from float32.
_TILE_ROWS = 1024
# Below this, an emulated 16-bit matmul is quicker than casting the weight to float32.
_ROWS_WORTH_WIDENING = 8
# Loss scaling for float16: the largest weight becomes this, so that gradients do not underflow.
_FLOAT16_PEAK = 2.0**15


class Gradients(NamedTuple):
    """Those that are wanted. `states` is laid out as `Head.states` is, and is contiguous."""

    states: list[Tensor]
    weight: Tensor | None
    bias: Tensor | None


@quickly
def empty_operand(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """On huge pages, since a matmul walks across the rows of its operands."""
    return [like.new_empty(shape, dtype=dtype)]


def cross_entropy_in_place(
    logits: Tensor, classes: Tensor, weights: Tensor | None, losses: Tensor
) -> None:
    """Fills `losses`. With `weights`, the [rows, vocabulary] logits become their gradient."""
    if not has_kernels(logits):
        reference.cross_entropy_in_place(logits, classes, weights, losses)
        return
    args = {
        "logits": logits,
        "dtype": DTYPE_NAMES[logits.dtype],
        "rows": logits.shape[0],
        "vocabulary": logits.shape[1],
        "row_stride": logits.stride(0),
        "targets": classes,
        "weights": weights,
        "losses": losses,
    }
    launch("cross_entropy", args, logits)


def _chunk_rows(head: Head, rows: int, buffers: int = 1) -> int:
    """Splits the rows about evenly."""
    vocabulary, hidden = head.weight.shape
    share = (
        _CHUNK_BYTES_PER_WEIGHT if head.weight.dtype is head.dtype else _CHUNK_BYTES_PER_CAST_WEIGHT
    )
    budget = max(LEAST_CHUNK_BYTES, share * vocabulary * hidden)
    most = max(1, budget // (max(buffers * vocabulary, 4 * hidden) * head.dtype.itemsize))
    step = _ROW_MULTIPLE if most >= _ROW_MULTIPLE else 1
    chunks = -(-rows // (most // step * step))
    return min(rows, -(-rows // (chunks * step)) * step)


def _is_emulated(operand: Tensor) -> bool:
    """Whether the device lacks a matmul for this 16-bit dtype, so that float32 tiles must serve.

    torch's fallback takes many times as long on a CPU, and on a GPU refuses a float32 result.
    """
    is_bfloat16 = operand.dtype is torch.bfloat16
    if operand.is_cuda:
        return is_bfloat16 and torch.cuda.get_device_capability(operand.device) < (8, 0)
    return operand.is_cpu and operand.itemsize == 2 and not (is_bfloat16 and HAS_BFLOAT16_MATMUL)


def _tiles(length: int) -> list[slice]:
    return [slice(begin, begin + _TILE_ROWS) for begin in range(0, length, _TILE_ROWS)]


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if bias is None:
        return torch.mm(states, weight.T, out=out)
    return torch.addmm(bias, states, weight.T, out=out)


class _Projection:
    """The head in the dtype of its matmuls."""

    def __init__(self, head: Head) -> None:
        self.weight = head.weight.to(head.dtype)
        self.bias = None if head.bias is None else head.bias.to(head.dtype)

    def empty_logits(self, rows: int) -> Tensor:
        """Rows are an odd number of cache lines apart, so they are aligned and use every set."""
        vocabulary, line = self.weight.shape[0], _LINE_BYTES // self.weight.itemsize
        stride = (-(-vocabulary // line) | 1) * line if vocabulary > line else vocabulary
        return empty_operand(self.weight, (rows, stride), self.weight.dtype)[0][:, :vocabulary]

    def logits(self, states: Tensor, buffer: Tensor) -> Tensor:
        logits = buffer[: len(states)]
        is_emulated = len(states) >= _ROWS_WORTH_WIDENING and _is_emulated(states)
        # A CPU may sum a 16-bit matmul in a float32 buffer of its own, twice the result's size.
        in_tiles = is_emulated or (logits.is_cpu and logits.itemsize == 2)
        states = states.float() if is_emulated else states
        for tile in _tiles(len(self.weight)) if in_tiles else [slice(None)]:
            weight = self.weight[tile].to(states.dtype)
            bias = None if self.bias is None else self.bias[tile].to(states.dtype)
            if is_emulated:
                logits[:, tile] = _linear(states, weight, bias, None)
            else:
                _linear(states, weight, bias, logits[:, tile])
        return logits


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` may be float32 beside 16-bit factors."""
    if total.dtype is left.dtype:
        total.addmm_(left, right)
    elif _is_emulated(left):
        for inner in _tiles(len(right)):
            wide = right[inner].float()
            for rows in _tiles(len(total)):
                total[rows].addmm_(left[rows, inner].float(), wide)
    elif total.is_cuda:
        torch.addmm(total, left, right, torch.float32, out=total)
    else:
        # Only CUDA multiplies into a wider type, and a float16 result could overflow.
        right = right.float() if right.dtype is torch.float16 else right
        for rows in _tiles(len(total)):
            total[rows].add_(left[rows].to(right.dtype) @ right)


def _take_rows(state: Tensor, rows: Tensor) -> Tensor:
    """From [..., hidden], by flat position. Flattening a slice would copy all of it."""
    if state.dim() <= 2 or state.is_contiguous():
        return state.view(prod(state.shape[:-1]), state.shape[-1]).index_select(0, rows)
    shape = state.shape[:-1]
    return state[tuple(rows // prod(shape[k + 1 :]) % size for k, size in enumerate(shape))]


def _segments(begin: int, end: int, rows: Tensor) -> Iterator[tuple[int, Tensor, slice]]:
    """With the rounds' rows laid end to end, each round in [begin, end): its rows and its span."""
    count = len(rows)
    for index in range(begin // count, -(-end // count)):
        start = index * count
        first, last = max(begin, start), min(end, start + count)
        yield index, rows[first - start : last - start], slice(first - begin, last - begin)


def _flat_rounds(head: Head, tensors: list[Tensor]) -> Sequence[Tensor]:
    """[rows, hidden] views of contiguous tensors that are shaped as the states."""
    states = head.as_states()
    rows, hidden = prod(states.rows()), head.weight.shape[1]
    return [x for tensor in tensors for x in tensor.view(rows, -1, hidden).unbind(1)]


def fill_losses(
    head: Head, targets: Targets, mass: Tensor, losses: Tensor, gradients: Gradients
) -> None:
    """Each round's cross-entropy, and the gradients of sum(mass * losses). All start as zeros."""
    counted, rounds = targets.counted.flatten(), mass.shape[-1]
    # Only the CPU can leave out the rows that do not count without a host sync.
    on_cpu = counted.is_cpu
    rows = counted.nonzero()[:, 0] if on_cpu else torch.arange(len(counted), device=counted.device)
    if not (total := len(rows) * rounds):
        return
    classes = targets.classes.flatten()[rows].repeat(rounds)
    weights = mass.reshape(-1, rounds)[rows].T.contiguous().view(-1)
    found = torch.empty_like(weights)
    wanted = [x for x in (*gradients.states, gradients.weight, gradients.bias) if x is not None]
    unit = None
    if wanted and head.dtype is torch.float16:
        unit = (weights.abs().amax() / _FLOAT16_PEAK).clamp(min=torch.finfo(torch.float32).tiny)
        weights = weights / unit

    projection, size = _Projection(head), _chunk_rows(head, total)
    buffer = projection.empty_logits(size)
    state_buffer = projection.weight.new_empty(size, head.weight.shape[1])
    sources, destinations = head.as_states().each_round(), _flat_rounds(head, gradients.states)
    for begin in range(0, total, size):
        end = min(begin + size, total)
        states, own = state_buffer[: end - begin], weights[begin:end]
        segments = list(_segments(begin, end, rows))
        for index, taken, span in segments:
            states[span] = _take_rows(sources[index], taken)
        chunk = projection.logits(states, buffer)
        cross_entropy_in_place(chunk, classes[begin:end], own if wanted else None, found[begin:end])
        if gradients.weight is not None:
            # An unused state may hold NaN, which a gradient of 0 would not cancel.
            _add_matmul(gradients.weight, chunk.T, states.masked_fill_(own[:, None] == 0, 0))
        if gradients.bias is not None:
            _add_matmul(gradients.bias[:, None], chunk.T, states.new_ones(len(states), 1))
        if destinations:
            if unit is None and not _is_emulated(chunk):
                grad_states = torch.mm(chunk, projection.weight, out=states)
            else:
                grad_states = torch.zeros_like(states, dtype=torch.float32)
                _add_matmul(grad_states, chunk, projection.weight)
            for index, taken, span in segments:
                destinations[index].index_copy_(
                    0, taken, grad_states[span].to(destinations[index].dtype)
                )

    losses.view(-1, rounds).index_copy_(0, rows, found.view(rounds, -1).T)
    losses.masked_fill_(~targets.counted[..., None], 0)
    if unit is not None:
        for gradient in wanted:
            gradient *= unit


def fill_readout(head: Head, targets: Targets | None, outputs: list[Tensor]) -> None:
    """The outputs are those of `as_readout`, and contiguous."""
    states = head.as_states()
    if not (total := prod(states.rows())):
        return
    columns = [output.view(total, -1) for output in outputs]
    classes = None if targets is None else targets.classes.reshape(total, 1)
    projection, size = _Projection(head), _chunk_rows(head, total, buffers=2)
    buffers = [projection.empty_logits(size) for _ in range(min(2, states.rounds()))]
    for begin in range(0, total, size):
        end, previous = min(begin + size, total), None
        rows = torch.arange(begin, end, device=head.weight.device)
        for index, state in enumerate(states.each_round()):
            logits = projection.logits(_take_rows(state, rows).to(head.dtype), buffers[index % 2])
            read = readout_signals(logits, previous)
            kl = torch.full_like(read.entropy, nan) if read.kl is None else read.kl
            found = [read.answer, read.confidence, read.margin, read.entropy, kl]
            if classes is not None:
                found.append(_loss_from(logits, read.answer, read.confidence, classes[begin:end]))
            for column, values in zip(columns, found, strict=True):
                column[begin:end, index] = values
            previous = logits
    if targets is not None:
        outputs[-1].masked_fill_(~targets.counted[..., None], 0)


def _loss_from(logits: Tensor, answer: Tensor, confidence: Tensor, classes: Tensor) -> Tensor:
    """The top probability already holds the softmax's sum, so the logits need no second pass."""
    inside = classes.clamp(0, logits.shape[1] - 1)
    pair = logits.gather(1, torch.cat([answer[:, None], inside], 1)).to(confidence.dtype)
    return torch.where((inside == classes)[:, 0], pair[:, 0] - pair[:, 1] - confidence.log(), nan)
