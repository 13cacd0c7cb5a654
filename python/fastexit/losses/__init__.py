"""Training objectives for looped models and their gates."""

from fastexit.losses.expected import expected_loss, geometric_prior
from fastexit.losses.gate_training import gate_loss, reinforce_loss
from fastexit.losses.halting import halt_loss
from fastexit.losses.linear import linear_expected_loss
from fastexit.losses.progressive import progressive_loss

__all__ = [
    "expected_loss",
    "gate_loss",
    "geometric_prior",
    "halt_loss",
    "linear_expected_loss",
    "progressive_loss",
    "reinforce_loss",
]
