"""The ops of a decoding pass on the CPU. On a GPU, torch's own product and attention serve."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastexit._core.checks import check_device, check_dtype
from fastexit.ops.launch import launch
from fastexit.ops.registry import define_op
from fastexit.ops.row_layout import DTYPE_NAMES
from fastexit.reference import decode as reference

_CPU = torch.device("cpu")


def _check(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> None:
    """None in `shape` stands for any size."""
    if tensor.dtype is not dtype or tensor.layout is not torch.strided:
        check_dtype(name, tensor, (dtype,))
    if not tensor.is_cpu:
        check_device(name, tensor, _CPU)
    found = tensor.shape
    if len(found) != len(shape) or any(
        size is not None and size != own for size, own in zip(shape, found, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{expected}], got {list(found)}")


def _allocate_linear(rows: Tensor, weight: Tensor) -> list[Tensor]:
    check_dtype("weight", weight)
    _check("weight", weight, weight.dtype, None, None)
    _check("rows", rows, weight.dtype, None, weight.shape[1])
    return [rows.new_empty(rows.shape[0], weight.shape[0])]


def _fill_linear(outputs: list[Tensor], rows: Tensor, weight: Tensor) -> None:
    if not rows.numel():
        outputs[0].zero_()
        return
    args = {
        "input": rows.contiguous(),
        "weight": weight.contiguous(),
        "output": outputs[0],
        "dtype": DTYPE_NAMES[weight.dtype],
        "rows": rows.shape[0],
        "width": rows.shape[1],
        "features": weight.shape[0],
    }
    launch("decode_linear", args, rows)


decode_linear = define_op(
    "decode_linear(Tensor rows, Tensor weight) -> Tensor",
    allocate=_allocate_linear,
    fill=_fill_linear,
    reference=lambda rows, weight: [linear(rows, weight)],
    backward="reference",
)


def _allocate_attention(*call: Tensor) -> list[Tensor]:
    query, key, value, keys, values, targets, planes, mask = call
    check_dtype("keys", keys)
    dtype = keys.dtype
    _check("keys", keys, dtype, None, None, None, None, None)
    _check("values", values, dtype, *keys.shape)
    heads, capacity, head_dim = keys.shape[2:]
    _check("query", query, dtype, None, None, head_dim)
    rows = query.shape[0]
    _check("key", key, dtype, rows, heads, head_dim)
    _check("value", value, dtype, rows, heads, head_dim)
    _check("targets", targets, torch.int64, rows, None, heads)
    _check("planes", planes, torch.int64, rows)
    _check("mask", mask, dtype, rows, None)
    if not (keys.is_contiguous() and values.is_contiguous() and keys.numel()):
        raise ValueError("keys and values must be contiguous, and not empty")
    if query.shape[1] % heads:
        raise ValueError(f"query must have a multiple of {heads} heads, got {query.shape[1]}")
    if not 0 < mask.shape[1] <= capacity:
        raise ValueError(f"mask must cover 1 to {capacity} tokens, got {mask.shape[1]}")
    return [query.new_empty(query.shape)]


_ATTENTION_INPUTS = "query", "key", "value", "keys", "values", "targets", "planes", "mask"


def _fill_attention(outputs: list[Tensor], *call: Tensor) -> None:
    query, _, _, keys, _, targets, _, mask = call
    if not query.numel():
        return
    batch, slots, heads, capacity, head_dim = keys.shape
    args = {
        **{name: x.contiguous() for name, x in zip(_ATTENTION_INPUTS, call, strict=True)},
        "output": outputs[0],
        "dtype": DTYPE_NAMES[keys.dtype],
        "rows": query.shape[0],
        "heads": heads,
        "group": query.shape[1] // heads,
        "head_dim": head_dim,
        "plane_count": batch * slots,
        "capacity": capacity,
        "copies": targets.shape[1],
        "length": mask.shape[1],
    }
    if launch("decode_attention", args, query):
        raise ValueError(f"targets and planes must lie in the cache, of shape {list(keys.shape)}")


decode_attention = define_op(
    "decode_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, "
    "Tensor targets, Tensor planes, Tensor mask) -> Tensor",
    allocate=_allocate_attention,
    fill=_fill_attention,
    reference=lambda *call: [reference.decode_attention(*call)],
    backward="reference",
)
