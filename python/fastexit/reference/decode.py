"""Attention in a decoding pass. Off the CPU this is what runs."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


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
