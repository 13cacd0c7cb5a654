"""Label-free stopping rules. One object decides on recorded signals and in a live run alike."""

from fastexit.policies.base import Policy, load
from fastexit.policies.combinations import AllOf, AnyOf
from fastexit.policies.comparisons import (
    ConfidenceAtLeast,
    CosineAtLeast,
    DistanceBelow,
    EntropyBelow,
    EntropyChangeBelow,
    GateAbove,
    KlBelow,
    MarginAtLeast,
    RelativeChangeBelow,
    ScoreAtLeast,
)
from fastexit.policies.counting import FixedDepth, Patience
from fastexit.policies.gates import Act, CdfThreshold, Sampled
from fastexit.policies.hindsight import MostConfident, MostLikelyExit

__all__ = [
    "Act",
    "AllOf",
    "AnyOf",
    "CdfThreshold",
    "ConfidenceAtLeast",
    "CosineAtLeast",
    "DistanceBelow",
    "EntropyBelow",
    "EntropyChangeBelow",
    "FixedDepth",
    "GateAbove",
    "KlBelow",
    "MarginAtLeast",
    "MostConfident",
    "MostLikelyExit",
    "Patience",
    "Policy",
    "RelativeChangeBelow",
    "Sampled",
    "ScoreAtLeast",
    "load",
]
