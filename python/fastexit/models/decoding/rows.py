"""Work on some of the rows, by leaving the others out or, in fixed shapes, by masking them."""

import torch
from torch import Tensor


def along_rows(mask: Tensor, like: Tensor) -> Tensor:
    return mask.view(*mask.shape, *[1] * (like.dim() - mask.dim()))


class Rows:
    """Where `mask` is true. On the CPU, reading it waits for nothing, and idle rows cost time."""

    def __init__(self, mask: Tensor, keeps_shapes: bool) -> None:
        self._mask = mask if keeps_shapes else None
        self._some, self.is_empty = None, False
        if not keeps_shapes and len(found := mask.nonzero()) < len(mask):
            self._some, self.is_empty = found[:, 0], not len(found)

    def take(self, values: Tensor) -> Tensor:
        return values if self._some is None else values.index_select(0, self._some)

    def put(self, old: Tensor, new: Tensor) -> Tensor:
        """`old` with these rows replaced. `new` is shaped as what `take` returns."""
        if self._mask is not None:
            return torch.where(along_rows(self._mask, old), new, old)
        # In place, since under one half type autocast refuses `index_copy` of the other.
        return new if self._some is None else old.clone().index_copy_(0, self._some, new)
