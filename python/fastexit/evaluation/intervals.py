"""Confidence intervals and a binomial test, from sums over independent rows."""

from math import log, log1p, sqrt
from statistics import NormalDist

import torch

from fastexit._core.checks import as_float

Interval = tuple[float, float]


def as_confidence(value: object) -> float:
    confidence = as_float("confidence", value)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), such as 0.95, got {confidence}")
    return confidence


def _deviations(confidence: float) -> float:
    return -NormalDist().inv_cdf((1 - confidence) / 2)


def share_interval(share: float, rows: float, confidence: float) -> Interval:
    """Wilson's, which keeps its width at shares of 0 and 1."""
    pull = _deviations(confidence) ** 2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4) / (1 + pull)
    return max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0)


def mean_interval(
    total: float, squares: float, rows: float, bounds: Interval, confidence: float
) -> Interval:
    """The normal approximation, for values known to lie within `bounds`."""
    if rows < 2:
        return bounds
    mean = total / rows
    reach = _deviations(confidence) * sqrt(max(squares / rows - mean**2, 0) / (rows - 1))
    return max(mean - reach, bounds[0]), min(mean + reach, bounds[1])


def paired_interval(total: float, squares: float, rows: float, confidence: float) -> Interval:
    """For a difference of two shares on the same rows.

    One imagined win and one imagined loss keep it from shrinking to a point when the two never
    disagree.
    """
    low, high = mean_interval(total, squares + 2, rows + 2, (-1.0, 1.0), confidence)
    return min(low, total / rows), max(high, total / rows)


def most_failures(rows: int, rate: float, confidence: float) -> int:
    """The most failures in `rows` that still refute a true rate above `rate`, or -1 if none do."""
    count = torch.arange(rows + 1, dtype=torch.float64, device="cpu")
    log_factorial = (count + 1).lgamma()
    log_ways = log_factorial[-1] - log_factorial - log_factorial.flip(0)
    log_chance = log_ways + count * log(rate) + (rows - count) * log1p(-rate)
    return int((log_chance.logcumsumexp(0) <= log1p(-confidence)).sum()) - 1
