"""Tests that a setting's risk on new data is within a limit, for Learn then Test.

The binomial and betting tests are valid at any sample size: they pass a setting that is too risky
with a chance of at most 1 - confidence. With clusters, that assumes that no future cluster is
larger than the largest seen. A loss without bounds gets an approximate interval instead.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import ceil, inf, log, log1p, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.evaluation.curves import SweptRows
from fastexit.evaluation.intervals import mean_interval
from fastexit.evaluation.rows import Group
from fastexit.evaluation.shards import from_every_rank
from fastexit.evaluation.sorted_keys import least_so_far
from fastexit.evaluation.totals import Groups, Scale, Totals, cluster_spreads

# The shares of the wealth that are staked on a sample: from nearly all, falling by this factor.
MAX_STAKE, STAKE_RATIO = 1 - 1e-9, 0.7


class TooFewSamples(Exception):
    """Not even a setting that changes nothing would pass."""


class Changes(NamedTuple):
    """From the setting `point` on, the loss of `sample` is higher by `added`."""

    sample: Tensor
    point: Tensor
    added: Tensor

    @staticmethod
    def at_start(added: Tensor) -> "Changes":
        """`added` is each row's, at the first setting."""
        rows = added.nonzero()[:, 0]
        return Changes(rows, torch.zeros_like(rows), added[rows])

    @staticmethod
    def along(swept: SweptRows, loss: Tensor, baseline: Tensor) -> "Changes":
        """The changes from each row's `baseline` over a whole sweep. `loss` is [rows, rounds]."""
        limits, loss = swept.limits, loss.T
        keys = least_so_far(swept.rule, swept.rows.signals, limits.dtype).cpu()
        added = loss[:-1] - loss[1:]
        matters = (keys <= limits[-1]) & (added != 0)
        idle = int(limits[0].isnan())  # The one limit that no key meets.
        point = torch.searchsorted(limits[idle:], keys[matters]) + idle
        later = Changes(matters.nonzero()[:, 1], point, added[matters])
        return Changes.join([Changes.at_start(loss[-1] - baseline), later])

    @staticmethod
    def join(parts: Iterable["Changes"]) -> "Changes":
        return Changes(*map(torch.cat, zip(*parts, strict=True)))


class Excess(NamedTuple):
    """How far each sample's loss lies above the baseline's, at each of `points` settings.

    A sample is a cluster, or without clusters a row.
    """

    sizes: Tensor
    changes: Changes
    points: int
    has_clusters: bool

    @staticmethod
    def gather(
        own: Changes, rows: int, cluster: Tensor | None, points: int, group: Group
    ) -> "Excess":
        """From the changes in each rank's rows. A cluster may span ranks."""
        shards = from_every_rank(
            group, lambda: (rows, None if cluster is None else cluster.cpu(), own)
        )
        total, parts = 0, []
        for count, _, changes in shards:
            parts.append(changes._replace(sample=changes.sample + total))
            total += count
        changes, ones = Changes.join(parts), own.added.new_ones(total)
        if cluster is None:
            return Excess(ones, changes, points, False)
        clusters = Groups(torch.cat([x for _, x, _ in shards if x is not None]))
        assert clusters.inverse is not None
        by_cluster = changes._replace(sample=clusters.inverse[changes.sample])
        return Excess(clusters.sum(ones), by_cluster, points, True)

    def totals(self) -> Tensor:
        """The total excess of all rows, at each setting."""
        zeros = self.sizes.new_zeros(self.points)
        return zeros.index_add_(0, self.changes.point, self.changes.added).cumsum_(0)

    def means(self) -> Tensor:
        return self.totals() / self.sizes.sum()

    def by_sample(self, points: list[int]) -> Iterator[Tensor]:
        """Each sample's total at each of some rising `points`."""
        sample, point, added = self.changes
        step = torch.searchsorted(point.new_tensor(points), point)
        totals = torch.zeros_like(self.sizes)
        for k in range(len(points)):
            chosen = (step == k).nonzero()[:, 0]
            yield totals.index_add_(0, sample[chosen], added[chosen])


def most_failures(rows: int, rate: float, confidence: float) -> tuple[int, float]:
    """The most failures in `rows` that refute a true rate above `rate`, and the test's size."""
    count = torch.arange(rows + 1, dtype=torch.float64, device="cpu")
    log_factorial = (count + 1).lgamma()
    log_ways = log_factorial[-1] - log_factorial - log_factorial.flip(0)
    log_tail = (log_ways + count * log(rate) + (rows - count) * log1p(-rate)).logcumsumexp(0)
    most = int((log_tail <= log1p(-confidence)).sum()) - 1
    if most < 0:
        needed = ceil(log1p(-confidence) / log1p(-rate))
        raise TooFewSamples(f"that takes at least {needed} rows, got {rows}")
    return most, float(log_tail[most].exp())


def accuracy_test(errors: Excess, harm: Excess | None, allowed: float, confidence: float) -> Tensor:
    """Which settings pass a test that accuracy drops by no more than `allowed`.

    For independent rows, `harm` counts those that are right under the baseline and wrong here. It
    is never below the drop, and has an exact binomial test. But that test gives no credit for rows
    that turn right. Counts are integers, so it leaves part of 1 - confidence unspent, and a betting
    test of the net drop gets that part.
    """
    if harm is None:
        return betting_test(errors, 1.0, allowed, confidence)
    most, size = most_failures(len(harm.sizes), allowed, confidence)
    passes = harm.totals() <= most
    if confidence + size < 1:
        with suppress(TooFewSamples):
            passes |= betting_test(errors, 1.0, allowed, confidence + size)
    return passes


def upper_end(excess: Excess, by_sample: Tensor, widest: float, confidence: float) -> float:
    """The upper end of the one-sided interval for the mean excess, as `compare` would give it."""
    scales = {"excess": Scale((-inf, inf), (-widest, widest))}
    if len(excess.sizes) < 2:
        noun = "clusters" if excess.has_clusters else "rows"
        raise TooFewSamples(f"that takes at least 2 {noun}, and better 100, got 1")
    mean = float(by_sample.sum() / excess.sizes.sum())
    if excess.has_clusters:
        [spread] = cluster_spreads(Groups(None), excess.sizes, by_sample, scales["excess"])
    else:
        totals = Totals.of({"rows": excess.sizes, "excess": by_sample}, scales, None, None)
        [spread] = totals.spreads("excess", scales["excess"])
    return mean_interval(mean, spread, (-inf, inf), max(2 * confidence - 1, 0))[1]


def _stakes(slack: Tensor, confidence: float, noun: str) -> list[float]:
    """The stakes that could win, given `slack`: each sample's gain if its loss does not change."""
    needed, stakes = -log1p(-confidence), [MAX_STAKE]
    if (best := float((MAX_STAKE * slack).log1p().sum())) < needed:
        gain = max(best / len(slack), 1e-15)  # A vast bound would overflow the count.
        raise TooFewSamples(f"that takes at least {ceil(needed / gain)} {noun}, got {len(slack)}")
    # Below this, no spread that the bound allows would make a stake the best one.
    min_stake = sqrt(needed / len(slack)) / 2
    while (stake := stakes[-1] * STAKE_RATIO) >= min_stake:
        if (stake * slack).log1p().sum() < needed + log(len(stakes) + 1):
            break
        stakes.append(stake)
    return stakes


def betting_test(excess: Excess, widest: float, allowed: float, confidence: float) -> Tensor:
    """Which settings pass a test that the mean loss rises by no more than `allowed`.

    A gambler bets, on each sample, that its rows' loss rises by less than is allowed. No row's can
    rise by more than `widest`, so the wealth stays positive. If the setting is too risky, the
    expected wealth is at most 1, and by Markov's inequality it seldom reaches 1 / (1 - confidence).
    That holds for the mean over several stakes too. Samples that vary little win quickly, so this
    is far tighter than a test that knows only the bound.
    """
    sizes, changes, points, has_clusters = excess
    if allowed >= widest:
        return torch.ones(points, dtype=torch.bool, device="cpu")
    worst = float(sizes.max()) * (widest - allowed)
    slack = allowed * sizes / worst
    noun = "clusters" if sizes.max() == sizes.min() else "clusters of such uneven sizes"
    stakes = _stakes(slack, confidence, noun if has_clusters else "rows")

    # Each sample's gain after each of its changes, in the order of the sweep.
    steps = Groups(changes.sample * points + changes.point)
    sample, point = steps.values // points, steps.values % points
    added = steps.sum(changes.added) / worst
    running, is_first = added.cumsum(0), sample.diff(prepend=sample.new_tensor([-1])) != 0
    earlier_samples = (running - added)[is_first][is_first.cumsum(0) - 1]
    after = (slack[sample] - (running - earlier_samples)).clamp_(min=-1)
    before = torch.where(is_first, slack[sample], after.roll(1))

    wealth = slack.new_full((points,), -torch.inf)
    for stake in stakes:
        won = (stake * after).log1p_().sub_((stake * before).log1p_())
        own = slack.new_zeros(points).index_add_(0, point, won).cumsum_(0)
        wealth = wealth.logaddexp(own.add_((stake * slack).log1p().sum()))
    return wealth - log(len(stakes)) >= -log1p(-confidence)
