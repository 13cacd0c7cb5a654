"""Times contenders in turns, so that a machine whose speed drifts favours none of them."""

from collections.abc import Callable, Mapping
from math import inf
from time import perf_counter

import torch


def time_in_turns(
    benchmark, device: str, calls: Mapping[str, Callable[[], object]], turns: int
) -> dict[str, dict[str, float]]:
    """Each call's fastest turn. Put the figures in `benchmark.extra_info["jobs"]`, by job."""
    best = dict.fromkeys(calls, inf)

    def turn() -> None:
        for name, call in calls.items():
            start = perf_counter()
            call()
            if device != "cpu":
                torch.cuda.synchronize()
            best[name] = min(best[name], perf_counter() - start)

    benchmark.pedantic(turn, rounds=turns)
    return {name: {"seconds": float(f"{seconds:.4g}")} for name, seconds in best.items()}
