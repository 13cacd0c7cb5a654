"""Finds layers that quantize their input with one scale for all rows."""

import torch
from torch import Tensor, nn


def rows_share_a_scale(model: nn.Module, device: torch.device) -> bool:
    """With such a layer, a draft or another request would change a token's result.

    One linear layer of each kind with a weight of its own format is tried on two pairs of rows.
    """
    seen: set[object] = set()
    for layer in model.modules():
        weight, width = getattr(layer, "weight", None), getattr(layer, "in_features", None)
        if not isinstance(width, int) or type(weight) in (nn.Parameter, Tensor, type(None)):
            continue
        kind = type(layer), type(weight), repr(getattr(weight, "act_quant_kwargs", None))
        if kind in seen:
            continue
        seen.add(kind)
        is_float = isinstance(weight, Tensor) and weight.is_floating_point()
        dtype = weight.dtype if isinstance(weight, Tensor) and is_float else torch.float32
        row = torch.arange(width, device=device).sin().to(dtype)
        alike, apart = (layer(torch.stack([row, factor * row]))[0] for factor in (1, 7))
        if not alike.equal(apart):
            return True
    return False
