"""The exact curve of accuracy against rounds, without a run for each threshold.

A row has stopped by round t when the least of its keys so far is within the limit. Each such
(row, round) saves one round, and swaps the answer of round t + 1 for that of round t. So the
figures at any limit are counts of keys within it: a sort, then a binary search.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.limits import as_size
from fastexit._core.signals import Signals, present, recorded_like
from fastexit.evaluation.dials import Dial, dial_for, make_policy
from fastexit.evaluation.recording import Recording, as_rows
from fastexit.evaluation.shards import Extent, Group, from_every_rank, from_every_shard
from fastexit.policies import Policy

BLOCK_VALUES = 1 << 19


@dataclass(frozen=True, eq=False)
class Sweep:
    """The result of `sweep`. Each tensor is on the CPU, with one value a point of the curve."""

    kind: type[Policy]
    thresholds: Tensor
    """The policy's setting: int64 for `FixedDepth` and `Patience`, otherwise float64."""
    accuracy: Tensor
    mean_rounds: Tensor
    harm: Tensor
    """The share of rows that are right at full depth, and wrong here."""
    rows: int
    final_accuracy: float
    oracle_accuracy: float
    cache_rule: str | None
    min_rounds: int = field(repr=False)

    def __len__(self) -> int:
        return len(self.thresholds)

    def policy(self, point: int) -> Policy:
        """The policy that gives exactly this point's figures."""
        return make_policy(self.kind, self.thresholds[point].item(), self.min_rounds)


def _sorted_on_device(values: Tensor, chosen: Tensor | None = None) -> Tensor:
    # CUDA would put a NaN first if its sign bit is set, as that of a negated signal is.
    known = ~values.isnan()
    return values[known if chosen is None else known & chosen].sort().values.cpu()


def _sorted(values: Tensor, chosen: Tensor | None = None) -> Tensor:
    """On the CPU. A NaN is last, or left out."""
    if not values.is_cpu:
        return _sorted_on_device(values, chosen)
    # NumPy selects without branches and sorts with SIMD, each several times faster than torch.
    array = values.numpy().copy() if chosen is None else values.numpy().compress(chosen.numpy())
    array.sort()
    return torch.from_numpy(array)


def _count_within(keys: Tensor, limits: Tensor) -> Tensor:
    # Unlike torch's, this search takes NaN as the largest value.
    found = torch.from_numpy(keys.numpy().searchsorted(limits.numpy(), "right"))
    return found.masked_fill_(limits.isnan(), 0)


def _map(work: Tensor, function: Callable[..., Tensor], *arguments: Iterable[Any]) -> list[Tensor]:
    """In threads if `work` is large, since NumPy uses one core a call and releases the GIL."""
    if not work.is_cpu or work.numel() <= BLOCK_VALUES:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, *arguments))


def _blocks(like: Tensor, least_rows: int = 1) -> list[slice]:
    """A CPU takes a block of rows at a time, so that the temporaries stay in its cache."""
    rows, rounds = like.shape
    size = max(1 << 12, BLOCK_VALUES // rounds, least_rows) if like.is_cpu else max(rows, 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _least_so_far(dial: Dial, signals: Signals, dtype: torch.dtype) -> Tensor:
    """[rounds - 1, rows]: the least key up to each round, or NaN while there is none."""
    import numpy

    like = recorded_like(signals)
    least = like.new_empty(like.shape[1] - 1, len(like), dtype=dtype)
    for part in _blocks(like):
        least[:, part] = dial.keys(signals[part]).T
    least[: dial.first_index] = torch.nan
    # Only NumPy's has SIMD on the CPU.
    fmin: Any = numpy.fmin if least.is_cpu else torch.fmin
    for before, now in pairwise(least.numpy() if least.is_cpu else least):
        fmin(before, now, out=now)
    return least


class Swaps(NamedTuple):
    """Sorted keys: of every (row, round), and of those where stopping changes the outcome."""

    every: Tensor
    # In rows that are right at full depth, stopping makes the answer wrong, or right again.
    harming: Tensor
    sparing: Tensor
    # In the others, it makes the answer right, or wrong again.
    rescuing: Tensor
    losing: Tensor

    @staticmethod
    def of(keys: Tensor, right: Tensor) -> "Swaps":
        """`keys` is what `_least_so_far` gives, and `right` is [rounds, rows]."""
        # In each of `_map`'s threads, torch would start threads of its own.
        flags: Any = right.numpy() if right.is_cpu else right
        breaks, mends, final = flags[1:] > flags[:-1], flags[:-1] > flags[1:], flags[-1]
        classes = breaks & final, mends & final, mends & ~final, breaks & ~final
        chosen = [torch.as_tensor(x, device=keys.device).flatten() for x in classes]
        return Swaps(*_map(keys, partial(_sorted, keys.flatten()), [None, *chosen]))

    def counts(self, limits: Tensor) -> Tensor:
        """Against full depth: the rounds saved, the rows harmed and the rows rescued."""
        search = partial(_count_within, limits=limits)
        saved, harmed, spared, rescued, lost = _map(limits, search, self)
        return torch.stack([saved, harmed.sub_(spared), rescued.sub_(lost)])


def _counts_by_block(dial: Dial, signals: Signals, right: Tensor, limits: Tensor) -> Tensor:
    """Counts add up, so with the limits known beforehand each block is sorted by itself."""
    # With fewer rows than limits in a block, the searches would outweigh the sorts.
    parts = _blocks(right.T, len(limits))
    keys = [_least_so_far(dial, signals[part], limits.dtype) for part in parts]
    counts = _map(right, lambda x, part: Swaps.of(x, right[:, part]).counts(limits), keys, parts)
    return sum(counts, limits.new_zeros(3, len(limits), dtype=torch.int64))


def _candidates(dial: Dial, shards: Sequence[Tensor]) -> Tensor:
    """One setting for each outcome that a setting can have, most cautious first.

    Each lies halfway between two keys, so that a rerun's last bits do not change its decisions.
    """
    keys = shards[0] if len(shards) == 1 else _sorted(torch.cat(list(shards))).unique_consecutive()
    cautious, eager = dial.ends()
    low, high = keys[:-1], keys[1:]
    middle = low / 2 + high / 2
    halfway = dial.settings(torch.where(middle < high, middle, low))
    # Where a setting is coarser than the keys, halfway may round out of its gap, and its start not.
    reached = dial.limits(halfway, keys.dtype)
    inner = torch.where((reached >= low) & (reached < high), halfway, dial.settings(low))
    # A setting just past 0 would be subnormal, and a process that flushes those would read it as 0.
    tiny = torch.finfo(keys.dtype).tiny
    last = dial.settings(keys[-1:].masked_fill(keys[-1:].abs() < tiny, tiny))
    settings = torch.cat([inner.new_tensor([cautious]), inner, last, inner.new_tensor([eager])])
    settings = settings.clamp_(min(cautious, eager), max(cautious, eager))
    outcome = _count_within(keys, dial.limits(settings, keys.dtype))
    is_new = outcome.diff(prepend=outcome.new_tensor([-1])) != 0
    return torch.from_numpy(settings.numpy()[is_new.numpy()])


def _as_settings(thresholds: Any, dial: Dial, make: Callable[[float], Policy]) -> Tensor:
    if isinstance(thresholds, Sequence):  # A range takes no memory until it is read.
        as_size("the number of thresholds", len(thresholds), least=0)
    settings = torch.as_tensor(thresholds, dtype=torch.float64, device="cpu").detach().clone()
    if settings.dim() != 1 or not len(settings):
        raise ValueError(
            f"thresholds must list at least one value, shape [n], got {list(settings.shape)}"
        )
    if dial.is_count and (settings.frac() != 0).any():
        raise ValueError(f"thresholds must be whole numbers here, got {thresholds!r:.60}")
    for extreme in settings.aminmax():  # The policy knows its own range.
        make(int(extreme) if dial.is_count else float(extreme))
    return settings


def sweep(
    kind: type[Policy],
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    thresholds: Sequence[float] | Tensor | None = None,
    min_rounds: int = 1,
    group: Group = None,
) -> Sweep:
    """The accuracy and mean rounds of the policy class `kind`, at every setting.

    By default the settings come from the data: one for each distinct outcome, most cautious first.
    `thresholds` gives your own, in any order. The other arguments are `evaluate`'s.

    >>> from fastexit.policies import CdfThreshold
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> curve = sweep(CdfThreshold, signals, torch.tensor([False, True, True, False]))
    >>> curve.mean_rounds.tolist(), curve.accuracy.tolist()
    ([4.0, 3.0, 2.0, 1.0], [0.0, 1.0, 1.0, 0.0])
    """
    dial: Dial
    dtype: torch.dtype
    count: Callable[[Tensor], Tensor]

    def on_this_shard() -> tuple[Extent, tuple[int, int, Tensor]]:
        nonlocal dial, dtype, count
        rows = as_rows(signals, correct, mask)
        dial = dial_for(kind, min_rounds, rows.signals)
        right = rows.correct.T.contiguous()
        # Reading no rows gives the dtype, and names a missing signal on an empty shard too.
        dtype = dial.keys(rows.signals[:0]).dtype
        fields = ", ".join(
            x for x in present(rows.signals) if x.startswith(tuple(dial.probe.needs))
        )
        request = f"{kind.__name__} from round {min_rounds} on [{fields}] in {dtype}"
        if thresholds is None:
            swaps = Swaps.of(_least_so_far(dial, rows.signals, dtype), right)
            count = swaps.counts
            known = _count_within(swaps.every, swaps.every.new_tensor([inf]))
            points = swaps.every[: int(known)].unique_consecutive()
        else:
            count = partial(_counts_by_block, dial, rows.signals, right)
            points = _as_settings(thresholds, dial, lambda x: make_policy(kind, x, min_rounds))
            request += f" at thresholds with hash {hash(tuple(points.tolist()))}"
        final, ever = (int(x.count_nonzero()) for x in (right[-1], right.view(torch.uint8).amax(0)))
        return Extent.of(rows, request), (final, ever, points)

    extent, parts = from_every_shard(group, on_this_shard)
    final, ever, points = zip(*parts, strict=True)
    settings = _candidates(dial, points) if thresholds is None else points[0]
    counts = from_every_rank(group, partial(count, dial.limits(settings, dtype)))
    saved, harmed, rescued = sum(counts[1:], counts[0]).double()
    return Sweep(
        kind=kind,
        thresholds=settings.long() if dial.is_count else settings,
        accuracy=rescued.sub(harmed).add_(sum(final)).div_(extent.rows),
        mean_rounds=(extent.rows * extent.rounds - saved).div_(extent.rows),
        harm=harmed / extent.rows,
        rows=extent.rows,
        final_accuracy=sum(final) / extent.rows,
        oracle_accuracy=sum(ever) / extent.rows,
        cache_rule=extent.cache_rule,
        min_rounds=min_rounds,
    )
