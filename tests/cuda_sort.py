"""CUDA's order for NaN on the CPU: first when its sign bit is set, and otherwise last."""

import torch
from torch.overrides import TorchFunctionMode


class SortingLikeCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name not in ("sort", "argsort", "topk") or not args[0].is_floating_point():
            return function(*args, **kwargs)
        values = args[0]
        keys = values.masked_fill(values.isnan() & values.signbit(), -torch.inf)
        found = function(keys, *args[1:], **kwargs)
        if name == "argsort":
            return found
        return type(found)((values.gather(-1, found.indices), found.indices))
