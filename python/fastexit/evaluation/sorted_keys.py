"""Computes a sweep's figures at every limit from one sort, without a run for each limit.

A row has stopped by round t when the least of its keys so far is within the limit. Each such
(row, round) saves one round, and replaces the outcome of round t + 1 with that of round t. So the
figures at any limit are sums over the keys within it: a sort, then a binary search.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastexit._core.signals import Signals, recorded_like
from fastexit.evaluation.rows import Rows
from fastexit.evaluation.thresholds import ThresholdRule

BLOCK_VALUES = 1 << 19
_Result = TypeVar("_Result")
Sums = dict[str, Tensor]  # One value a limit.


def _sorted_on_device(values: Tensor, chosen: Tensor | None = None) -> Tensor:
    # CUDA would put a NaN first if its sign bit is set, as that of a negated signal is.
    known = ~values.isnan()
    return values[known if chosen is None else known & chosen].sort().values.cpu()


def sort(values: Tensor, chosen: Tensor | None = None) -> Tensor:
    """On the CPU. A NaN is last, or left out."""
    if not values.is_cpu:
        return _sorted_on_device(values, chosen)
    # NumPy selects without branches and sorts with SIMD, each several times faster than torch.
    array = values.numpy().copy() if chosen is None else values.numpy().compress(chosen.numpy())
    array.sort()
    return torch.from_numpy(array)


def count_within(keys: Tensor, limits: Tensor) -> Tensor:
    # Unlike torch's, this search takes NaN as the largest value.
    found = torch.from_numpy(keys.numpy().searchsorted(limits.numpy(), "right"))
    return found.masked_fill_(limits.isnan(), 0)


def _map(work: Tensor, function: Callable[..., _Result], *lists: Iterable[Any]) -> list[_Result]:
    """In threads if `work` is large, since NumPy uses one core a call and releases the GIL."""
    if not work.is_cpu or work.numel() <= BLOCK_VALUES:
        return list(map(function, *lists))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, *lists))


def _blocks(like: Tensor, least_rows: int = 1) -> list[slice]:
    """A CPU takes a block of rows at a time, so that the temporaries stay in its cache."""
    rows, rounds = like.shape
    size = max(1 << 12, BLOCK_VALUES // rounds, least_rows) if like.is_cpu else max(rows, 1)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def least_so_far(rule: ThresholdRule, signals: Signals, dtype: torch.dtype) -> Tensor:
    """[rounds - 1, rows]: the least key up to each round, or NaN while there is none."""
    import numpy

    like = recorded_like(signals)
    least = like.new_empty(like.shape[1] - 1, len(like), dtype=dtype)
    for part in _blocks(like):
        least[:, part] = rule.keys(signals[part]).T
    least[: rule.first_index] = torch.nan
    # Only NumPy's has SIMD on the CPU.
    fmin: Any = numpy.fmin if least.is_cpu else torch.fmin
    for before, now in pairwise(least.numpy() if least.is_cpu else least):
        fmin(before, now, out=now)
    return least


def rounds_first(correct: Tensor) -> Tensor:
    if not correct.is_cpu:
        return correct.T.contiguous()
    return torch.from_numpy(correct.numpy().T.copy())  # Quicker than torch's transpose of bytes.


def _with_running_loss(keys: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the loss that the first n of them add, from n = 0."""
    import numpy

    values = loss.cpu().numpy().T
    added = numpy.subtract(values[:-1], values[1:], dtype=numpy.float64, order="C").ravel()
    flat = keys.cpu().numpy().ravel()
    if not (is_known := flat == flat).all():  # A NaN would put the sort off its SIMD path.
        flat, added = flat.compress(is_known), added.compress(is_known)
    order, running = flat.argsort(), numpy.zeros(len(flat) + 1)
    added.take(order).cumsum(out=running[1:])
    return torch.from_numpy(flat.take(order)), torch.from_numpy(running)


class SortedKeys:
    """Sorted keys: of every (row, round), and of those where stopping changes the answer."""

    def __init__(self, keys: Tensor, right: Tensor | None, loss: Tensor | None) -> None:
        """`keys` is from `least_so_far`, `right` is [rounds, rows] and `loss` [rows, rounds]."""
        chosen: list[Tensor | None] = [None] if loss is None else []
        if right is not None:
            # In each of `_map`'s threads, torch would start threads of its own.
            flags: Any = right.numpy() if right.is_cpu else right
            turns_wrong, turns_right, final = (
                flags[1:] > flags[:-1],
                flags[:-1] > flags[1:],
                flags[-1],
            )
            # In rows that are right at full depth, stopping makes the answer wrong, or right
            # again. In the others, it makes the answer right, or wrong again.
            classes = [turns_wrong & final, turns_right & final]
            classes += [turns_right & ~final, turns_wrong & ~final]
            chosen += [torch.as_tensor(x, device=keys.device).flatten() for x in classes]
        self._keys, self._running = _map(keys, partial(sort, keys.flatten()), chosen), None
        if loss is not None:
            every, self._running = _with_running_loss(keys, loss)
            self._keys.insert(0, every)

    def distinct_keys(self) -> Tensor:
        every = self._keys[0]
        distinct: Tensor = every[: int(count_within(every, every.new_tensor([inf])))]
        return distinct.unique_consecutive()  # type: ignore[no-any-return]

    def sums(self, limits: Tensor) -> Sums:
        """Against full depth: the rounds saved, the rows harmed and rescued, and the loss added."""
        saved, *classes = _map(limits, partial(count_within, limits=limits), self._keys)
        found = {"saved": saved}
        if classes:
            harmed, spared, rescued, lost = classes
            found |= {"harmed": harmed.sub_(spared), "rescued": rescued.sub_(lost)}
        if self._running is not None:
            found["loss"] = self._running[saved]
        return found


def add(parts: list[Sums]) -> Sums:
    return {name: sum((part[name] for part in parts[1:]), x) for name, x in parts[0].items()}


def sums_by_block(
    rule: ThresholdRule, rows: Rows, right: Tensor | None, loss: Tensor | None, limits: Tensor
) -> Sums:
    """Sums add up, so with the limits known beforehand each block is sorted by itself."""

    def of_block(keys: Tensor, part: slice) -> Sums:
        labels = None if right is None else right[:, part], None if loss is None else loss[part]
        return SortedKeys(keys, *labels).sums(limits)

    # With fewer rows than limits in a block, the searches would outweigh the sorts.
    like = recorded_like(rows.signals)
    parts = _blocks(like, len(limits))
    keys = [least_so_far(rule, rows.signals[part], limits.dtype) for part in parts]
    return add(_map(like, of_block, keys, parts))
