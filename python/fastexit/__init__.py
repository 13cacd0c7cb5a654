"""Fused kernels that decide when a looped model should stop."""

from fastexit import evaluation, losses, models, policies, reference
from fastexit._core.head import LinearReadout
from fastexit._core.results import ActResult, HaltResult, ReadoutSignals, StateChange
from fastexit._core.signals import Signals
from fastexit.engine import Engine, Request
from fastexit.evaluation import Recording, calibrate, compare, evaluate, record, sweep
from fastexit.looped import Context, KVCache
from fastexit.models.base import LoopedModel
from fastexit.ops.build import build_info
from fastexit.ops.halt import act, exit_mass, halt, sample_exit, threshold_exit
from fastexit.ops.head import linear_readout
from fastexit.ops.signals import readout_signals, state_change
from fastexit.ops.states import interpolate_states, mix_states, select_states
from fastexit.runtime import (
    AdaptiveResult,
    ExpertChoiceRouter,
    PolicyTiming,
    RouterResult,
    TokenChoiceRouter,
    run_adaptive,
    stream_adaptive,
    time_policy,
)
from fastexit.runtime.slots import TrainingSlots

__version__ = build_info().version

__all__ = [
    "ActResult",
    "AdaptiveResult",
    "Context",
    "Engine",
    "ExpertChoiceRouter",
    "HaltResult",
    "KVCache",
    "LinearReadout",
    "LoopedModel",
    "PolicyTiming",
    "ReadoutSignals",
    "Recording",
    "Request",
    "RouterResult",
    "Signals",
    "StateChange",
    "TokenChoiceRouter",
    "TrainingSlots",
    "act",
    "build_info",
    "calibrate",
    "compare",
    "evaluate",
    "evaluation",
    "exit_mass",
    "halt",
    "interpolate_states",
    "linear_readout",
    "losses",
    "mix_states",
    "models",
    "policies",
    "readout_signals",
    "record",
    "reference",
    "run_adaptive",
    "sample_exit",
    "select_states",
    "state_change",
    "stream_adaptive",
    "sweep",
    "threshold_exit",
    "time_policy",
]
