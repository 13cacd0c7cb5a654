"""The loop that skips finished rows, and the routers."""

from fastexit.runtime.loop import run_adaptive
from fastexit.runtime.rounds import AdaptiveResult
from fastexit.runtime.routers import ExpertChoiceRouter, RouterResult, TokenChoiceRouter
from fastexit.runtime.stream import stream_adaptive
from fastexit.runtime.timing import PolicyTiming, time_policy

__all__ = [
    "AdaptiveResult",
    "ExpertChoiceRouter",
    "PolicyTiming",
    "RouterResult",
    "TokenChoiceRouter",
    "run_adaptive",
    "stream_adaptive",
    "time_policy",
]
