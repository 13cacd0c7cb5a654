"""Sums over rows, by subset and by cluster. Those of shards add up to those of the whole."""

from collections.abc import Mapping, Sequence
from math import inf, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit.evaluation.intervals import Interval, Spread, mean_interval

Columns = dict[str, Tensor]  # Rows first, on the CPU.
# With no variation in the data, a pseudo-sample lies at the extreme of the range. Each sample that
# varies multiplies that distance by this, since the data then shows how far a sample can lie.
EXTREME_DECAY = 0.6


class Scale(NamedTuple):
    """What is known of one row's value in a column."""

    bounds: Interval
    """It cannot lie outside these."""
    extremes: Interval
    """How far it may well lie: the bounds, or where those are infinite, what any round shows."""
    origin: float = 0.0
    """Subtracted before powers are summed, so that a large offset does not swamp the spread."""


class Groups:
    """The distinct values of a key, and sums over the rows of each."""

    def __init__(self, key: Tensor | None) -> None:
        self.inverse = None
        self.values = torch.zeros(1, dtype=torch.int64, device="cpu")
        if key is not None:
            self.values, self.inverse = key.cpu().unique(return_inverse=True)

    def sum(self, column: Tensor) -> Tensor:
        if self.inverse is None:
            # torch first copies flags to the sum's dtype, and the default is twice as wide.
            is_narrow = column.dtype is torch.bool and len(column) < 2**31
            return column.sum(0, keepdim=True, dtype=torch.int32 if is_narrow else None).double()
        zeros = column.new_zeros(len(self.values), *column.shape[1:], dtype=torch.float64)
        return zeros.index_add_(0, self.inverse, column.double())

    def largest(self, column: Tensor) -> Tensor:
        if self.inverse is None:
            return column.amax(0, keepdim=True)
        return column.new_full(self.values.shape, -inf).scatter_reduce_(
            0, self.inverse, column, "amax"
        )

    def to_rows(self, values: Tensor) -> Tensor:
        return values if self.inverse is None else values[self.inverse]


class Clusters(NamedTuple):
    """The sums of each cluster, or of each part that `by` cuts it into."""

    cluster: Tensor
    by: Tensor
    sums: Columns

    @staticmethod
    def of(cluster: Tensor, by: Tensor | None, columns: Columns) -> "Clusters":
        cells = clusters = Groups(cluster)
        if by is None:
            names = clusters.values, torch.zeros_like(clusters.values)
        else:
            subsets, count = Groups(by), max(len(clusters.values), 1)
            assert subsets.inverse is not None and clusters.inverse is not None
            cells = Groups(subsets.inverse * count + clusters.inverse)
            names = clusters.values[cells.values % count], subsets.values[cells.values // count]
        return Clusters(*names, {name: cells.sum(x) for name, x in columns.items()})


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Totals(NamedTuple):
    """Columns summed over the rows of each value of `by`, with what their intervals need."""

    by: Tensor
    sums: Columns
    clusters: Clusters | None

    @staticmethod
    def of(
        columns: Columns, scales: Mapping[str, Scale], by: Tensor | None, cluster: Tensor | None
    ) -> "Totals":
        """`columns` has "rows", which is all ones. Those that `scales` names get an interval."""
        subsets = Groups(by)
        sums = {name: subsets.sum(column) for name, column in columns.items()}
        if cluster is not None:
            kept = {name: columns[name] for name in ("rows", *scales)}
            return Totals(subsets.values, sums, Clusters.of(cluster, by, kept))
        for name, scale in scales.items():
            if columns[name].dtype is torch.bool:
                sums[f"{name} 2"] = sums[f"{name} 3"] = sums[name]
            else:
                offset = columns[name].double() - scale.origin
                sums[f"{name} 2"], sums[f"{name} 3"] = (subsets.sum(offset**k) for k in (2, 3))
        return Totals(subsets.values, sums, None)

    @staticmethod
    def join(parts: Sequence["Totals"], keeps_by: bool) -> "Totals":
        """A cluster may have rows on several shards."""
        subsets = Groups(torch.cat([part.by for part in parts]) if keeps_by else None)
        sums = {name: subsets.sum(x) for name, x in _joined([part.sums for part in parts]).items()}
        if not (found := [part.clusters for part in parts if part.clusters is not None]):
            return Totals(subsets.values, sums, None)
        cluster, by, cells = zip(*found, strict=True)
        merged = Clusters.of(
            torch.cat(cluster), torch.cat(by) if keeps_by else None, _joined(cells)
        )
        return Totals(subsets.values, sums, merged)

    def figures(self, scales: Mapping[str, Scale], confidence: float) -> dict[int, "Figures"]:
        """For each value of `by`."""
        rows = self.sums["rows"]
        means = {name: (x.movedim(0, -1) / rows).movedim(-1, 0) for name, x in self.sums.items()}
        lists = {name: x.tolist() for name, x in means.items() if " " not in name}
        if self.clusters is None:
            counts = [None] * len(rows)
            spreads = {name: self.spreads(name, scale) for name, scale in scales.items()}
        else:
            subsets, sums = Groups(self.clusters.by), self.clusters.sums
            counts = subsets.sum(torch.ones_like(sums["rows"])).long().tolist()
            spreads = {
                name: cluster_spreads(subsets, sums["rows"], sums[name], scale)
                for name, scale in scales.items()
            }
        found = {}
        for k, (value, size) in enumerate(zip(self.by.tolist(), rows.long().tolist(), strict=True)):
            intervals = {
                name: mean_interval(lists[name][k], spreads[name][k], scale.bounds, confidence)
                for name, scale in scales.items()
            }
            own = {name: each[k] for name, each in lists.items()}
            found[value] = Figures(size, counts[k], own, intervals)
        return found

    def spreads(self, name: str, scale: Scale) -> list[Spread]:
        spreads, is_bounded = [], all(map(isfinite, scale.bounds))
        parts = (self.sums[key].tolist() for key in ("rows", name, f"{name} 2", f"{name} 3"))
        for rows, total, second, third in zip(*parts, strict=True):
            mean = total / rows
            offset = mean - scale.origin
            squares = max(second - rows * offset**2, 0)
            cubes = third - 3 * offset * squares - rows * offset**3
            below, above = mean - scale.extremes[0], scale.extremes[1] - mean
            freedom = None if is_bounded else rows - 1
            spreads.append(Spread(rows, squares, cubes, below, above, freedom))
        return spreads


class Figures(NamedTuple):
    rows: int
    clusters: int | None
    means: dict[str, Any]
    intervals: dict[str, Interval]


def cluster_spreads(subsets: Groups, sizes: Tensor, totals: Tensor, scale: Scale) -> list[Spread]:
    """Each cluster is one sample: its influence on the mean over rows, a ratio of two sums."""
    samples, rows = subsets.sum(torch.ones_like(sizes)), subsets.sum(sizes)
    mean, share = subsets.sum(totals) / rows, sizes / subsets.to_rows(rows)
    rates = totals / sizes
    # A large cluster pulls the mean towards itself, so each is compared with the others' mean.
    weights = share * subsets.to_rows(samples) / (1 - share).clamp(min=1e-12)
    influence = (rates - subsets.to_rows(mean)) * weights
    # A whole cluster at a row's extreme would make every interval on documents useless. So the
    # pseudo-sample lies as far out as the farthest cluster seen. It moves further out when few
    # clusters vary, and if none does, it is a whole cluster at the extreme.
    plain = (0, subsets.to_rows(subsets.largest(rates)), -subsets.to_rows(subsets.largest(-rates)))
    varying = torch.stack([subsets.sum(rates != value) for value in plain]).amin(0)
    concentration = subsets.sum(share**2)
    at_extreme = torch.maximum(EXTREME_DECAY**varying * concentration * samples, samples / rows)
    # Scaled to the largest cluster. The root allows for the noise in a small cluster's rate.
    farthest = subsets.largest(influence.abs() / share.sqrt()) * subsets.largest(share).sqrt()
    rooms = mean - scale.extremes[0], scale.extremes[1] - mean
    largest = subsets.largest(share) * samples
    pseudo_samples = [
        torch.maximum(room * at_extreme, farthest.minimum(room * largest)) for room in rooms
    ]
    moments = subsets.sum(influence**2), subsets.sum(influence**3)
    columns = samples, *moments, *pseudo_samples, 1 / concentration - 1
    return [Spread(*values) for values in zip(*(x.tolist() for x in columns), strict=True)]
