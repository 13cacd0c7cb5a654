"""Joining what each rank of a process group found in its own rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from fastexit.evaluation.names import Names
from fastexit.evaluation.recording import check_one_cache_rule, policy_name
from fastexit.evaluation.rows import Group, Rows

_Part = TypeVar("_Part")


class Extent(NamedTuple):
    """The size and origin of some rows, and the request that is being answered on them."""

    rows: int
    rounds: int
    cache_rule: str | None
    request: str

    @staticmethod
    def of(rows: Rows, request: str) -> "Extent":
        count, rounds = rows.shape
        names = "correct", "loss", "cluster", "by", "choices"
        request += f" with {', '.join(x for x in names if getattr(rows, x) is not None)}"
        request += " (by names)" * isinstance(rows.by, Names)
        request += "" if rows.policy is None else f" from {policy_name(rows.policy)}"
        return Extent(count, rounds, rows.cache_rule, request)


def from_every_rank(group: Group, work: Callable[[], _Part]) -> list[_Part]:
    """Each rank's result, in rank order. If one rank fails all do, so that none is left waiting."""
    if group is None:
        return [work()]
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a torch.distributed process group, got {type(group).__name__}. "
            "To report on subsets of the rows, use by="
        )
    replies: list[Any] = [None] * dist.get_world_size(group)
    try:
        part = work()
    except Exception as error:
        dist.all_gather_object(replies, (None, f"{type(error).__name__}: {error}"), group)
        raise
    dist.all_gather_object(replies, (part, None), group)
    for rank, (_, failure) in enumerate(replies):
        if failure is not None:
            raise RuntimeError(f"rank {rank} of the group failed with {failure}")
    return [part for part, _ in replies]


def from_every_shard(
    group: Group, work: Callable[[], tuple[Extent, _Part]]
) -> tuple[Extent, list[_Part]]:
    """Checks that the shards match. Returns their joint extent, and each one's result."""
    extents, parts = zip(*from_every_rank(group, work), strict=True)
    check_one_cache_rule(extent.cache_rule for extent in extents)
    first = extents[0]
    for rank, extent in enumerate(extents):
        if (extent.rounds, extent.request) != (first.rounds, first.request):
            raise ValueError(
                f"every rank must ask the same, but rank 0 has {first.request} on {first.rounds} "
                f"rounds and rank {rank} has {extent.request} on {extent.rounds}"
            )
    rows = sum(extent.rows for extent in extents)
    if not rows:
        raise ValueError("there are no rows to score: the signals are empty or all masked")
    return first._replace(rows=rows), list(parts)
