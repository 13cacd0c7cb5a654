"""Every op in plain PyTorch, with the same signature: what the kernels are checked against."""

from fastexit.reference.halting import act, exit_mass, halt, sample_exit, threshold_exit

__all__ = ["act", "exit_mass", "halt", "sample_exit", "threshold_exit"]
