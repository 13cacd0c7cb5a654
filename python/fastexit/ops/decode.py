"""The matmul and the attention of a decoding pass. On a GPU, torch's own matmul serves."""

from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_device, check_dtype
from fastexit.ops.launch import launch
from fastexit.ops.registry import define_op
from fastexit.ops.row_layout import DTYPE_NAMES
from fastexit.reference import decode as reference

INT8_INPUTS = torch.float16, torch.bfloat16, torch.float32
_CPU = torch.device("cpu")


def _check(
    name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device, *shape: int | None
) -> None:
    """None in `shape` stands for any size."""
    if tensor.dtype is not dtype or tensor.layout is not torch.strided:
        check_dtype(name, tensor, (dtype,))
    if tensor.device != device:
        check_device(name, tensor, device)
    found = tensor.shape
    if found != shape and (
        len(found) != len(shape)
        or any(size is not None and size != own for size, own in zip(shape, found, strict=True))
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{expected}], got {list(found)}")


def _allocate_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None
) -> list[Tensor]:
    if scales is None:
        check_dtype("weight", weight)
        _check("weight", weight, weight.dtype, _CPU, None, None)
    else:
        check_dtype("rows", rows, INT8_INPUTS)
        _check("weight", weight, torch.int8, _CPU, None, None)
        _check("scales", scales, torch.float32, _CPU, weight.shape[0])
    _check(
        "rows", rows, weight.dtype if scales is None else rows.dtype, _CPU, None, weight.shape[1]
    )
    if bias is not None:
        _check("bias", bias, rows.dtype, _CPU, weight.shape[0])
    return [rows.new_empty(rows.shape[0], weight.shape[0])]


def _fill_linear(outputs: list[Tensor], *call: Any) -> None:
    rows, weight = (x.contiguous() for x in call[:2])
    bias, scales = (x if x is None else x.contiguous() for x in call[2:])
    if not rows.numel():
        outputs[0][:] = 0 if bias is None else bias
        return
    args = {
        "input": rows,
        "weight": weight,
        "scales": scales,
        "bias": bias,
        "output": outputs[0],
        "dtype": DTYPE_NAMES[rows.dtype],
        "rows": rows.shape[0],
        "width": rows.shape[1],
        "features": weight.shape[0],
    }
    launch("decode_linear", args, rows)


_linear = define_op(
    "decode_linear(Tensor rows, Tensor weight, Tensor? bias, Tensor? scales) -> Tensor",
    allocate=_allocate_linear,
    fill=_fill_linear,
    reference=lambda *call: [reference.decode_linear(*call)],
    backward="reference",
)


def decode_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """`reference.decode_linear`, in which a row's bits depend on no other row.

    For an int8 weight each row is first rounded to 16 bits, under a scale of its own. A row that
    is not finite then gives NaN throughout.
    """
    output: Tensor = _linear(rows, weight, bias, scales)
    return output


def _allocate_attention(*call: Any) -> list[Tensor]:
    query, key, value, keys, values, slots, table, lines, positions, _, window = call
    check_dtype("keys", keys)
    dtype, device = keys.dtype, keys.device
    _check("keys", keys, dtype, device, None, None, None)
    slot_count, kv_heads, dim = keys.shape
    _check("values", values, dtype, device, slot_count, kv_heads, None)
    _check("query", query, dtype, device, None, None, dim)
    (rows, heads, _), value_dim = query.shape, values.shape[2]
    _check("key", key, dtype, device, rows, kv_heads, dim)
    _check("value", value, dtype, device, rows, kv_heads, value_dim)
    _check("slots", slots, torch.int64, device, rows)
    _check("table", table, torch.int32, device, None, None)
    _check("lines", lines, torch.int64, device, rows)
    _check("positions", positions, torch.int64, device, rows)
    if not (keys.is_contiguous() and values.is_contiguous() and keys.numel() and value_dim):
        raise ValueError("keys and values must be contiguous, and not empty")
    if heads % kv_heads:
        raise ValueError(f"query must have a multiple of {kv_heads} heads, got {heads}")
    if window < 0:
        raise ValueError(f"window must be positive, or 0 for none, got {window}")
    return [query.new_empty(rows, heads, value_dim)]


def _fill_attention(outputs: list[Tensor], *call: Any) -> None:
    query, key, value, keys, values, slots, table, lines, positions, scale, window = call
    if not query.numel():
        return
    (rows, heads, dim), (slot_count, kv_heads, value_dim) = query.shape, values.shape
    table = table if table.stride(1) == 1 else table.contiguous()
    args = {
        "query": query.contiguous(),
        "key": key.contiguous(),
        "value": value.contiguous(),
        "keys": keys,
        "values": values,
        "slots": slots.contiguous(),
        "table": table,
        "lines": lines.contiguous(),
        "positions": positions.contiguous(),
        "output": outputs[0],
        "dtype": DTYPE_NAMES[keys.dtype],
        "rows": rows,
        "kv_heads": kv_heads,
        "group": heads // kv_heads,
        "dim": dim,
        "value_dim": value_dim,
        "slot_count": slot_count,
        "line_count": table.shape[0],
        "capacity": table.shape[1],
        "line_stride": table.stride(0),
        "scale": scale,
        "window": window,
    }
    if launch("cached_attention", args, query):
        raise ValueError(
            f"slots and the table's entries must be below {slot_count}, and lines and positions "
            f"must lie in the table, of shape {list(table.shape)}"
        )


cached_attention = define_op(
    "cached_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, "
    "Tensor slots, Tensor table, Tensor lines, Tensor positions, float scale, int window) "
    "-> Tensor",
    allocate=_allocate_attention,
    fill=_fill_attention,
    reference=lambda *call: [reference.cached_attention(*call)],
    backward="reference",
)
