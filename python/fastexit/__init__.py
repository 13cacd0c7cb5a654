"""Fused kernels that decide when a looped model should stop."""

from fastexit import evaluation, policies, reference
from fastexit._core.results import ActResult, HaltResult
from fastexit._core.signals import Signals
from fastexit.evaluation import Recording, calibrate, compare, evaluate, record, sweep
from fastexit.ops.build import build_info
from fastexit.ops.halting import act, exit_mass, halt, sample_exit, threshold_exit
from fastexit.runtime import (
    AdaptiveResult,
    PolicyTiming,
    run_adaptive,
    stream_adaptive,
    time_policy,
)

__version__ = build_info().version

__all__ = [
    "ActResult",
    "AdaptiveResult",
    "HaltResult",
    "PolicyTiming",
    "Recording",
    "Signals",
    "act",
    "build_info",
    "calibrate",
    "compare",
    "evaluate",
    "evaluation",
    "exit_mass",
    "halt",
    "policies",
    "record",
    "reference",
    "run_adaptive",
    "sample_exit",
    "stream_adaptive",
    "sweep",
    "threshold_exit",
    "time_policy",
]
