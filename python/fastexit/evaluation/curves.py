"""The exact curve of accuracy against rounds, without a run for each threshold.

A row has stopped by round t when the least of its keys so far is within the limit. Each such
(row, round) saves one round, and swaps the answer of round t + 1 for that of round t. So the
figures at any limit are counts of keys within it: a sort, then a binary search.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.signals import Signals
from fastexit.evaluation.dials import Dial, dial_for, make_policy
from fastexit.evaluation.recording import Recording, as_rows
from fastexit.evaluation.shards import Extent, Group, from_every_rank, from_every_shard
from fastexit.policies import Policy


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


def _sorted(values: Tensor) -> Tensor:
    """May overwrite `values`. NaN goes last."""
    if not values.is_cpu:
        return values.sort().values.cpu()
    values.numpy().sort()  # Vectorized, and with no indices: many times faster than torch's.
    return values


def _count_within(keys: Tensor, limits: Tensor) -> Tensor:
    # Unlike torch's, this search takes NaN as the largest value.
    found = torch.from_numpy(keys.numpy().searchsorted(limits.numpy(), "right"))
    return found.masked_fill_(limits.isnan(), 0)


class Swaps(NamedTuple):
    """Sorted keys: of every (row, round), and of those where stopping changes the outcome."""

    every: Tensor
    mending: Tensor
    breaking: Tensor
    # The same two, in the rows that are right at full depth.
    sparing: Tensor
    harming: Tensor

    @staticmethod
    def of(dial: Dial, correct: Tensor) -> "Swaps":
        keys = dial.keys().T.clone(memory_format=torch.contiguous_format)
        keys[: dial.first_index] = torch.nan
        for k in range(1, len(keys)):
            torch.fmin(keys[k - 1], keys[k], out=keys[k])
        right = correct.T.contiguous()
        place = (right[:-1] != right[1:]).flatten().nonzero()[:, 0]
        changes, mends = keys.take(place), right.take(place)
        at_risk = right[-1].expand(keys.shape).take(place)
        choices = mends, ~mends, mends & at_risk, ~mends & at_risk
        return Swaps(_sorted(keys.flatten()), *(_sorted(changes[one]) for one in choices))

    def counts(self, limits: Tensor) -> Tensor:
        """Against full depth: the rounds saved, the right answers gained, and the rows harmed."""
        saved, mended, broken, spared, harmed = (_count_within(keys, limits) for keys in self)
        return torch.stack([saved, mended - broken, harmed - spared])


def _candidates(dial: Dial, keys: Tensor) -> Tensor:
    """One setting for each outcome that a setting can have, most cautious first.

    Each lies halfway between two keys, so that a rerun's last bits do not change its decisions.
    """
    keys = _sorted(keys).unique_consecutive()
    cautious, eager = dial.ends()
    low, high = keys[:-1], keys[1:]
    middle = low / 2 + high / 2
    halfway = dial.settings(torch.where(middle < high, middle, low))
    # Where a setting is coarser than the keys, halfway may round out of its gap, and its start not.
    reached = dial.limits(halfway, keys.dtype)
    inner = torch.where((reached >= low) & (reached < high), halfway, dial.settings(low))
    last = dial.settings(keys[-1:])
    settings = torch.cat([inner.new_tensor([cautious]), inner, last, inner.new_tensor([eager])])
    settings = settings.clamp_(min(cautious, eager), max(cautious, eager))
    outcome = _count_within(keys, dial.limits(settings, keys.dtype))
    is_new = outcome > torch.cat([outcome.new_tensor([-1]), outcome.cummax(0).values[:-1]])
    return settings[is_new]


def _as_settings(thresholds: Any, dial: Dial, make: Callable[[float], Policy]) -> Tensor:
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
    swaps: Swaps

    def on_this_shard() -> tuple[Extent, tuple[int, int, Tensor]]:
        nonlocal dial, swaps
        rows = as_rows(signals, correct, mask)
        dial = dial_for(kind, min_rounds, rows.signals)
        swaps = Swaps.of(dial, rows.correct)
        request = f"{kind.__name__} from round {min_rounds} in {swaps.every.dtype}"
        if thresholds is None:
            known = _count_within(swaps.every, swaps.every.new_tensor([inf]))
            points = swaps.every[: int(known)].unique_consecutive()
        else:
            points = _as_settings(thresholds, dial, lambda x: make_policy(kind, x, min_rounds))
            request += f" at thresholds with hash {hash(tuple(points.tolist()))}"
        final, ever = (int(x.count_nonzero()) for x in (rows.correct[:, -1], rows.correct.any(-1)))
        return Extent.of(rows, request), (final, ever, points)

    extent, parts = from_every_shard(group, on_this_shard)
    final, ever, points = zip(*parts, strict=True)
    settings = _candidates(dial, torch.cat(points)) if thresholds is None else points[0]
    limits = dial.limits(settings, swaps.every.dtype)
    counts = from_every_rank(group, lambda: swaps.counts(limits))
    saved, gained, harmed = sum(counts[1:], counts[0]).double()
    return Sweep(
        kind=kind,
        thresholds=settings.long() if dial.is_count else settings,
        accuracy=(sum(final) + gained) / extent.rows,
        mean_rounds=(extent.rows * extent.rounds - saved) / extent.rows,
        harm=harmed / extent.rows,
        rows=extent.rows,
        final_accuracy=sum(final) / extent.rows,
        oracle_accuracy=sum(ever) / extent.rows,
        cache_rule=extent.cache_rule,
        min_rounds=min_rounds,
    )
