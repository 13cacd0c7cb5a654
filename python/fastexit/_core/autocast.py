"""Turns autocast off where it gets in the way, and clears its weight cache after `no_grad`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Under one half type, `cat`, `stack`, `index_copy` and `index_put` refuse the other."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if kind in ("cpu", "cuda") else nullcontext()


class without_gradients(torch.no_grad):
    """`torch.no_grad`, as a context or a decorator, that empties autocast's weight cache on exit.

    Some versions of torch cache a weight's cast without its gradient, and hand it to a later
    training step in the same autocast block (pytorch/pytorch#112583). The cache stays on inside,
    where a decoding loop would otherwise cast every weight at every step.
    """

    def __exit__(self, *exception: object) -> None:
        torch.clear_autocast_cache()
        super().__exit__(*exception)
