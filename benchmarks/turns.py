"""Times contenders in turns, so that a machine whose speed drifts favours none of them."""

from collections.abc import Callable, Mapping
from math import inf
from time import perf_counter

import torch


def fastest(call: Callable[[], object], device: str, seconds: float = 0) -> float:
    """Of the calls that start within so many seconds, and at least one."""
    best, end = inf, perf_counter() + seconds
    while (start := perf_counter()) < end or best == inf:
        call()
        if device != "cpu":
            torch.cuda.synchronize()
        best = min(best, perf_counter() - start)
    return float(f"{best:.4g}")


def time_in_turns(
    benchmark,
    device: str,
    calls: Mapping[str, Callable[[], object]],
    turns: int,
    seconds: float = 0,
) -> dict[str, dict[str, float]]:
    """Each call's fastest time. Put the figures in `benchmark.extra_info["jobs"]`, by job."""
    best = dict.fromkeys(calls, inf)

    def turn() -> None:
        for name, call in calls.items():
            best[name] = min(best[name], fastest(call, device, seconds))

    benchmark.pedantic(turn, rounds=turns)
    return {name: {"seconds": seconds} for name, seconds in best.items()}
