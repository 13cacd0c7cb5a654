"""Every op in plain PyTorch, with the same signature: what the kernels are checked against."""

from fastexit.reference.halt import act, exit_mass, halt, sample_exit, threshold_exit
from fastexit.reference.head import linear_expected_loss, linear_readout
from fastexit.reference.loss import expected_loss
from fastexit.reference.signals import readout_signals, state_change
from fastexit.reference.states import interpolate_states, mix_states, select_states

__all__ = [
    "act",
    "exit_mass",
    "expected_loss",
    "halt",
    "interpolate_states",
    "linear_expected_loss",
    "linear_readout",
    "mix_states",
    "readout_signals",
    "sample_exit",
    "select_states",
    "state_change",
    "threshold_exit",
]
