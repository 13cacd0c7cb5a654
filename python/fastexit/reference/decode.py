"""The ops of a decoding pass."""

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu


def decode_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """`rows @ weight.T * scales + bias`. An int8 weight comes with one scale a feature."""
    if scales is None:
        return linear(rows, weight, bias)
    output = linear(rows.float(), weight.float()) * scales
    return (output if bias is None else output + bias).to(rows.dtype)


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Half-split RoPE. `heads` is [tokens, heads, dim], and the tables are [tokens, 1, dim]."""
    rotated = heads * cos + heads.roll(heads.shape[-1] // 2, -1) * signed_sin
    return rotated.to(heads.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def _store(pool: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Writes each row to its cache slot. Dropping those with a negative slot would be a host sync.

    So those repeat the write of one donor row. If no row stores, the donor rewrites slot 0.
    """
    stores, targets = slots >= 0, slots.clamp(min=0)
    entries = entries.where(stores[:, None, None], pool.index_select(0, targets))
    donor = stores.byte().argmax(0, keepdim=True)
    is_own = stores.index_fill(0, donor, True)
    entries = entries.where(is_own[:, None, None], entries.detach().index_select(0, donor))
    pool.index_copy_(0, targets.where(is_own, targets.index_select(0, donor)), entries)


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    table: Tensor,
    lines: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Stores every row's key and value, and then lets each row attend to its line of the table.

    A row sees the slots `table[lines[row], p]` for the last `window` positions p up to its own, or
    for all of them if `window` is 0. A row that sees nothing gives zeros. This gathers the table's
    whole width for each row, so pass a narrow view of it.

    Args:
        query: [rows, a multiple of kv_heads, dim].
        key: [rows, kv_heads, dim].
        value: [rows, kv_heads, value_dim].
        keys: [slots, kv_heads, dim]. Slots that no row sees may hold anything.
        values: [slots, kv_heads, value_dim].
        slots: [rows], int64: where each row is stored. A negative one stores nothing.
        table: [lines, capacity], int32. A negative entry is hidden.
        lines: [rows], int64, as `positions` is.

    Returns:
        [rows, heads, value_dim].
    """
    (rows, heads, dim), (_, kv_heads, value_dim) = query.shape, values.shape
    if not rows:
        return query.new_empty(0, heads, value_dim)
    _store(keys, slots, key)
    _store(values, slots, value)
    seen = table.index_select(0, lines)
    age = positions[:, None] - torch.arange(table.shape[1], device=table.device)
    visible = (seen >= 0) & (age >= 0)
    if window:
        visible = visible & (age < window)
    picks, hidden = seen.where(visible, 0).flatten(), ~visible[:, :, None, None]
    read_keys, read_values = (
        pool.index_select(0, picks).unflatten(0, seen.shape).masked_fill_(hidden, 0).transpose(1, 2)
        for pool in (keys, values)
    )
    # A row that sees nothing averages the zeros instead.
    mask = (visible | ~visible.any(1, keepdim=True))[:, None, None]
    # All that share a key head go on the query axis: with a mask, `enable_gqa` is not fused.
    query = query.reshape(rows, kv_heads, heads // kv_heads, dim)
    read: Tensor = scaled_dot_product_attention(query, read_keys, read_values, mask, scale=scale)
    return read.reshape(rows, heads, value_dim)
