"""The ops of a decoding pass."""

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention


def decode_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """`rows @ weight.T * scales + bias`. An int8 weight comes with one scale a feature."""
    if scales is None:
        return linear(rows, weight, bias)
    output = linear(rows.float(), weight.float()) * scales
    return (output if bias is None else output + bias).to(rows.dtype)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    targets: Tensor,
    planes: Tensor | slice,
    mask: Tensor,
) -> Tensor:
    """Stores each row's key and value, and returns what its queries read in one plane.

    Args:
        query: [rows, a multiple of heads, head_dim].
        key: [rows, heads, head_dim], as `value` is.
        keys: [batch, slots, heads, capacity, head_dim], as `values` is. A plane is one slot of one
            sequence.
        targets: [rows, copies, heads]: where each head goes in `keys.view(-1, head_dim)`.
        planes: Each row's. A slice needs no gather, and gives each plane as many rows in turn.
        mask: [rows, length], added to the scores of a plane's first tokens.
    """
    (rows, length), (heads, _, head_dim) = mask.shape, keys.shape[2:]
    seen = []
    for stored, entry in ((keys, key), (values, value)):
        copies = entry[:, None].expand(*targets.shape, head_dim).reshape(-1, head_dim)
        stored.view(-1, head_dim).index_copy_(0, targets.flatten(), copies)
        seen.append(stored.flatten(0, 1)[planes, :, :length])
    # All that share a key head go on the query axis: with a mask, `enable_gqa` is not fused.
    count, group = seen[0].shape[0], query.shape[1] // heads
    sharing = rows // count
    query = query.reshape(count, sharing, heads, group, head_dim).transpose(1, 2).flatten(2, 3)
    mask = mask.view(count, 1, sharing, 1, length).expand(-1, -1, -1, group, -1).flatten(2, 3)
    read: Tensor = scaled_dot_product_attention(query, seen[0], seen[1], mask)
    read = read.unflatten(2, (sharing, group))
    return read.transpose(1, 2).reshape(rows, -1, head_dim)


def _store(pool: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Leaving out the rows with a negative slot would need a host sync.

    So they repeat the write of one donor row. If no row stores, the donor rewrites slot 0.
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
