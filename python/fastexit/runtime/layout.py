"""Pytrees whose tensors have rows first."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.torch_internals import tree_flatten


class Layout:
    """The structure of one pytree, for taking apart and rebuilding others like it.

    A tensor and a (named) tuple of tensors skip torch's pytrees, which cost as much as a kernel.
    """

    def __init__(self, name: str, tree: Any) -> None:
        self.name = name
        self._is_tensor = isinstance(tree, Tensor)
        self._spec = None
        if self._is_tensor:
            self.count = 1
        elif _is_tensor_tuple(tree):
            self.count, self._tuple_type = len(tree), type(tree)
            self._make_tuple = getattr(self._tuple_type, "_make", tuple)
        else:
            leaves, self._spec = tree_flatten(tree)
            for leaf in leaves:
                if leaf is not None and not isinstance(leaf, Tensor):
                    raise TypeError(
                        f"{name} must be a pytree of tensors with rows first, but it holds a "
                        f"{type(leaf).__name__}. Keep what all rows share outside it, and register "
                        "a dataclass with torch.export.register_dataclass"
                    )
            self._is_filled = [leaf is not None for leaf in leaves]
            self.count = sum(self._is_filled)

    def tensors(self, tree: Any) -> list[Tensor]:
        if self._spec is None:
            if self._is_tensor:
                if isinstance(tree, Tensor):
                    return [tree]
            elif (
                type(tree) is self._tuple_type
                and len(tree) == self.count
                and _is_tensor_tuple(tree)
            ):
                return list(tree)
            raise self._changed(tree)
        try:
            leaves = self._spec.flatten_up_to(tree)  # This matches a dict's items by key.
        except ValueError:
            raise self._changed(tree) from None
        for leaf, is_filled in zip(leaves, self._is_filled, strict=True):
            if not (isinstance(leaf, Tensor) if is_filled else leaf is None):
                raise self._changed(tree)
        return [leaf for leaf in leaves if leaf is not None]

    def build(self, tensors: Sequence[Any]) -> Any:
        if self._spec is None:
            return tensors[0] if self._is_tensor else self._make_tuple(tensors)
        supply = iter(tensors)
        return self._spec.unflatten([next(supply) if full else None for full in self._is_filled])

    def _changed(self, tree: Any) -> ValueError:
        leaves, spec = tree_flatten(tree)
        found = spec.unflatten([type(leaf).__name__ for leaf in leaves])
        return ValueError(
            f"{self.name} must keep its structure, {self.build(['Tensor'] * self.count)}, "
            f"got {found}"
        )


def _is_tensor_tuple(tree: Any) -> bool:
    if type(tree) is not tuple and not (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return False
    for item in tree:  # noqa: SIM110  A generator would take three times as long.
        if not isinstance(item, Tensor):
            return False
    return True


def count_rows(name: str, tensors: Sequence[Tensor]) -> tuple[int, torch.device]:
    """The rows that all of `tensors` have, and their device."""
    if not tensors:
        raise ValueError(f"{name} must hold at least one tensor, got none")
    for position, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(
                f"tensor {position} of {name} must be dense, got a sparse, nested or quantized one"
            )
    rows, device = tensors[0].shape[0] if tensors[0].dim() else 0, tensors[0].device
    check_rows(name, tensors, rows, device)
    return rows, device


def join_rows(pieces: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each piece holds some rows of every tensor."""
    like = pieces[0][0]
    may_autocast = not like.is_cpu or torch.is_autocast_enabled("cpu")
    with (
        without_autocast(like) if may_autocast else nullcontext()
    ):  # Entering costs as much as cat.
        return [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def check_rows(name: str, tensors: Sequence[Tensor], rows: int, device: torch.device) -> None:
    for position, tensor in enumerate(tensors):
        shape = tensor.shape
        if not shape or shape[0] != rows or tensor.device != device:
            raise ValueError(
                f"tensor {position} of {name} must have shape [{rows}, ...] on {device}, with one "
                f"row for each row of the batch, got {list(shape)} on {tensor.device}"
            )


def check_like(name: str, tensors: Sequence[Tensor], earlier: Sequence[Tensor]) -> None:
    """Checks dtypes and row shapes, which a copy or `where` would silently cast and broadcast."""
    for position, (tensor, like) in enumerate(zip(tensors, earlier, strict=False)):
        if tensor.dtype != like.dtype or tensor.shape[1:] != like.shape[1:]:
            raise ValueError(
                f"tensor {position} of {name} must keep its dtype and the shape of a row: expected "
                f"{like.dtype} {list(like.shape[1:])}, got {tensor.dtype} {list(tensor.shape[1:])}"
            )
