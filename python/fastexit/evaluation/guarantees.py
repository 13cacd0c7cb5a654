"""Tests that a setting's risk on new data is within a demand, for Learn then Test.

Each is valid at any sample size, and passes a setting that is too risky with a chance of at most
1 - confidence. With clusters, that takes the source to have none larger than those seen.
"""

from math import ceil, log, log1p, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.evaluation.curves import Survey
from fastexit.evaluation.shards import Group, from_every_rank
from fastexit.evaluation.swaps import least_so_far
from fastexit.evaluation.tallies import Groups

# The shares of the wealth that are staked on a draw: from nearly all, falling by this factor.
BOLDEST, STAKE_RATIO = 1 - 1e-9, 0.7


class TooFewDraws(Exception):
    """Not even a setting that changes nothing would pass."""


def most_failures(rows: int, rate: float, confidence: float) -> int:
    """The most failures in `rows` that still refute a true rate above `rate`, or -1 if none do."""
    count = torch.arange(rows + 1, dtype=torch.float64, device="cpu")
    log_factorial = (count + 1).lgamma()
    log_ways = log_factorial[-1] - log_factorial - log_factorial.flip(0)
    log_chance = log_ways + count * log(rate) + (rows - count) * log1p(-rate)
    return int((log_chance.logcumsumexp(0) <= log1p(-confidence)).sum()) - 1


def binomial_test(harm: Tensor, rows: int, allowed: float, confidence: float) -> Tensor:
    """Which settings pass an exact test of the harm, which is never below the drop."""
    most = most_failures(rows, allowed, confidence)
    if most < 0:
        needed = ceil(log1p(-confidence) / log1p(-allowed))
        raise TooFewDraws(f"that takes at least {needed} rows, got {rows}")
    return (harm * rows).round() <= most


class Changes(NamedTuple):
    """From `point` of the sweep on, the loss of `draw` is higher by `added`."""

    draw: Tensor
    point: Tensor
    added: Tensor


def _changes(survey: Survey, loss: Tensor) -> Changes:
    """Of this rank's rows, with a row's own number as its draw."""
    limits, loss = survey.limits, loss.cpu().double().T
    keys = least_so_far(survey.dial, survey.rows.signals, limits.dtype).cpu()
    added = loss[:-1] - loss[1:]
    matters = (keys <= limits[-1]) & (added != 0)
    idle = int(limits[0].isnan())  # The one limit that no key meets.
    point = torch.searchsorted(limits[idle:], keys[matters]) + idle
    return Changes(matters.nonzero()[:, 1], point, added[matters])


def _of_every_rank(survey: Survey, loss: Tensor, group: Group) -> tuple[Tensor, Changes]:
    """The rows of each draw, and the changes by draw. A cluster may span ranks."""
    own = None if survey.rows.cluster is None else survey.rows.cluster.cpu()
    shards = from_every_rank(group, lambda: (len(loss), own, _changes(survey, loss)))
    rows, parts = 0, []
    for count, _, changes in shards:
        parts.append(changes._replace(draw=changes.draw + rows))
        rows += count
    changes, ones = (
        Changes(*map(torch.cat, zip(*parts, strict=True))),
        loss.new_ones(rows, device="cpu"),
    )
    if own is None:
        return ones.double(), changes
    clusters = Groups(torch.cat([cluster for _, cluster, _ in shards if cluster is not None]))
    assert clusters.place is not None
    return clusters.sum(ones), changes._replace(draw=clusters.place[changes.draw])


def _stakes(slack: Tensor, confidence: float, noun: str) -> list[float]:
    """Those that could win, by the sizes alone. `slack` is a draw's gain if nothing changes."""
    needed, stakes = -log1p(-confidence), [BOLDEST]
    if (best := float((BOLDEST * slack).log1p().sum())) < needed:
        gain = max(best / len(slack), 1e-15)  # A vast bound would overflow the count.
        raise TooFewDraws(f"that takes at least {ceil(needed / gain)} {noun}, got {len(slack)}")
    # Below this, no spread that the bound allows would make a stake the best one.
    timid = sqrt(needed / len(slack)) / 2
    while (stake := stakes[-1] * STAKE_RATIO) >= timid:
        if (stake * slack).log1p().sum() < needed + log(len(stakes) + 1):
            break
        stakes.append(stake)
    return stakes


def betting_test(
    survey: Survey, loss: Tensor, widest: float, allowed: float, confidence: float, group: Group
) -> Tensor:
    """Which settings pass a test that the mean of `loss` rises by no more than `allowed`.

    A gambler bets, on each draw, that its rows' loss rises by less than is allowed. No row's can
    rise by more than `widest`, so the wealth stays positive. If the setting is too risky, the
    expected wealth is at most 1, and by Markov's inequality it seldom reaches 1 / (1 - confidence).
    That holds for the mean over several stakes too. Draws that vary little win quickly, so this is
    far tighter than a test that knows only the bound.
    """
    points = len(survey.limits)
    if allowed >= widest:
        return torch.ones(points, dtype=torch.bool, device="cpu")
    sizes, changes = _of_every_rank(survey, loss, group)
    worst = float(sizes.max()) * (widest - allowed)
    slack = allowed * sizes / worst
    noun = "clusters" if sizes.max() == sizes.min() else "clusters of such uneven sizes"
    stakes = _stakes(slack, confidence, "rows" if survey.rows.cluster is None else noun)

    # Each draw's gain after each of its changes, in the order of the sweep.
    steps = Groups(changes.draw * points + changes.point)
    draw, point = steps.values // points, steps.values % points
    added = steps.sum(changes.added) / worst
    running, is_first = added.cumsum(0), draw.diff(prepend=draw.new_tensor([-1])) != 0
    earlier_draws = (running - added)[is_first][is_first.cumsum(0) - 1]
    after = (slack[draw] - (running - earlier_draws)).clamp_(min=-1)
    before = torch.where(is_first, slack[draw], after.roll(1))

    wealth = slack.new_full((points,), -torch.inf)
    for stake in stakes:
        won = (stake * after).log1p_().sub_((stake * before).log1p_())
        own = slack.new_zeros(points).index_add_(0, point, won).cumsum_(0)
        wealth = wealth.logaddexp(own.add_((stake * slack).log1p().sum()))
    return wealth - log(len(stakes)) >= -log1p(-confidence)
