"""One confidence interval for every mean: a share, rounds, a loss, or a difference of those.

Each end is a quantile of the mean under random (flat Dirichlet) weights, as in the Bayesian
bootstrap, after one pseudo-sample is added at that end's extreme. For a share, that is Clopper and
Pearson's interval. The pseudo-sample stands for values too rare to have been seen, so the interval
does not shrink to a point when all samples are equal. The quantile is computed from three moments,
which can be summed over shards.
"""

from math import expm1, pi, sqrt, tan
from statistics import NormalDist
from typing import NamedTuple

from fastexit._core.checks import as_float

Interval = tuple[float, float]


def as_confidence(value: object) -> float:
    confidence = as_float("confidence", value)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), such as 0.95, got {confidence}")
    return confidence


class Spread(NamedTuple):
    """How independent samples lie around their mean."""

    samples: float
    squares: float
    cubes: float
    below: float
    above: float
    """How far from the mean the two pseudo-samples lie."""
    freedom: float | None
    """The degrees of freedom, if those two are estimates rather than true bounds."""


def _student(deviations: float, confidence: float, freedom: float) -> float:
    """Student's quantile for a normal one, by Peizer and Pratt's approximation."""
    if freedom < 2:
        at_one, at_two = tan(pi * confidence / 2), _student(deviations, confidence, 2)
        return float(at_one * (at_two / at_one) ** (freedom - 1))
    scale = (freedom - 5 / 6) / (freedom - 2 / 3 + 0.1 / freedom) ** 2
    return sqrt(freedom * expm1(scale * deviations**2))


def _upper_margin(
    samples: float, squares: float, cubes: float, extreme: float, deviations: float
) -> float:
    """From the mean to the upper end."""
    count = samples + 1
    shift = extreme / count
    second = squares + extreme**2 - count * shift**2
    third = cubes + extreme**3 - 3 * shift * (squares + extreme**2) + 2 * count * shift**3
    if second <= 0:
        return 0.0
    error = sqrt(second / count / (count + 1))
    skew = max(-2, min(2, 2 * third / second / (count + 2) / error))
    # Wilson and Hilferty's quantile of a gamma distribution, expanded so that skew may be 0.
    step = deviations / 6 - skew / 36
    return max(shift + 2 * error * step * (3 + 3 * skew * step + (skew * step) ** 2), 0.0)


def mean_interval(mean: float, spread: Spread, bounds: Interval, confidence: float) -> Interval:
    """`bounds` are those of one row's value, and may be infinite."""
    samples, squares, cubes, below, above, freedom = spread
    if samples < 2:
        return bounds
    deviations = -NormalDist().inv_cdf((1 - confidence) / 2)
    widening = 1.0
    if freedom is not None and deviations:
        widening = _student(deviations, confidence, max(freedom, 1)) / deviations
    down = widening * _upper_margin(samples, squares, -cubes, below, deviations)
    up = widening * _upper_margin(samples, squares, cubes, above, deviations)
    return min(max(mean - down, bounds[0]), mean), max(min(mean + up, bounds[1]), mean)
