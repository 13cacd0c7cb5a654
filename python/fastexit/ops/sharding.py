"""Runs a function of rows on DTensors: each rank works on its own rows, with no communication.

Every step here can be differentiated, so the backward ops see plain tensors and need no rules.

Inputs move to the first one's split of rows, and a plain tensor beside DTensors stands for the
whole. If the first is plain, all must be. The reference and `torch.ops.fastexit` take no DTensors.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.torch_internals import tree_leaves, tree_map, tree_map_only

Function = Callable[..., Any]


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which takes longer than the rest of the package."""
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def accepting_dtensors(
    function: Function,
    inner_axes: Callable[..., int] = lambda *_: 1,
    shared: Collection[int] = (),
    random: Collection[int] = (),
) -> Function:
    """Wraps `function` so that its first argument may also be a DTensor, or a list of them.

    That argument's axes are rows, but for the last `inner_axes(*args)`. Every other tensor starts
    with the same axes or is a scalar, but for those at the positions in `shared`. So do the
    results, where a scalar is a sum over rows. `random` has the positions of random numbers.
    """

    def call(*args: Any) -> Any:
        first = args[0][0] if type(args[0]) is list else args[0]
        if not is_dtensor(first):
            return function(*args)
        rows = first.shape[: max(first.dim() - inner_axes(*args), 0)]
        return _run_on_local_rows(function, args, first.device_mesh, rows, shared, random)

    return call


def _row_placements(args: list[Any], mesh: Any, rows: torch.Size) -> list[Any]:
    """Along each axis of the mesh, the first split of rows that an argument already has."""
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = [Replicate()] * mesh.ndim
    for tensor in reversed([x for x in tree_leaves(args) if is_dtensor(x)]):
        for axis, placement in enumerate(tensor.placements):
            if type(placement) is Shard and _spans(tensor, placement.dim, rows):
                placements[axis] = placement
    return placements


def _spans(tensor: Tensor, axis: int, rows: torch.Size) -> bool:
    return axis < min(len(rows), tensor.dim()) and tensor.shape[axis] == rows[axis]


def _run_on_local_rows(
    function: Function,
    args: tuple[Any, ...],
    mesh: Any,
    rows: torch.Size,
    shared: Collection[int],
    random: Collection[int],
) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    for tensor in tree_leaves(args):
        if is_dtensor(tensor) and tensor.device_mesh != mesh:
            raise ValueError(f"DTensors must share one mesh, got {mesh} and {tensor.device_mesh}")
    # A run on meta tensors makes every rank raise the same error, and gives the global shapes.
    metas = function(*tree_map_only(Tensor, _as_meta, args))
    placements = _row_placements([x for k, x in enumerate(args) if k not in shared], mesh, rows)
    replicated = [Replicate()] * mesh.ndim

    def to_local(tensor: Any, position: int) -> Tensor:
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, replicated, run_check=False)
        # What is not split with the rows gets a part of its gradient from each rank.
        of_grad = [
            p if p.is_replicate() or (position not in shared and _spans(tensor, p.dim, rows))
            else Partial()
            for p in placements
        ]  # fmt: skip
        wanted = [Replicate() if p.is_partial() else p for p in of_grad]
        if list(tensor.placements) != wanted:
            tensor = tensor.redistribute(mesh, wanted)
        local: Tensor = tensor.to_local(grad_placements=of_grad)
        return local

    local_args: list[Any] = []
    for position, arg in enumerate(args):
        if type(arg) is list:
            local_args.append([to_local(tensor, position) for tensor in arg])
        elif not isinstance(arg, Tensor):
            local_args.append(arg)
        elif position in random and not is_dtensor(arg):
            local_args.append(_broadcast_to_replicas(to_local(arg, position), mesh, placements))
        else:
            local_args.append(to_local(arg, position))

    def from_local(local: Tensor, meta: Tensor) -> Tensor:
        if meta.dim() == 0:
            parts = [p if p.is_replicate() else Partial() for p in placements]
            total = DTensor.from_local(local, mesh, parts, run_check=False)
            return total.redistribute(mesh, replicated)
        # A redistributed input may have changed its layout, and with it that of the result.
        order = sorted(range(meta.dim()), key=meta.stride, reverse=True)
        local = local.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
        return DTensor.from_local(
            local, mesh, placements, run_check=False, shape=meta.shape, stride=meta.stride()
        )

    return tree_map(from_local, function(*local_args), metas)


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _broadcast_to_replicas(random: Any, mesh: Any, placements: list[Any]) -> Any:
    """Ranks that hold copies of a row must choose the same exit, whatever their seeds."""
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            random = random.clone(memory_format=torch.contiguous_format)
            dist.broadcast(random, group=mesh.get_group(axis), group_src=0)
    return random
