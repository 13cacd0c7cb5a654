"""Names such as "scans, compiled" and the functions that they stand for."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

Function = Callable[..., Any]


def contenders(
    ours: Function, baselines: Mapping[str, Function], left_out: Collection[str] = ()
) -> dict[str, Function]:
    """fastexit, then each baseline eager and compiled."""
    names = [
        "fastexit",
        *(f"{name}, {mode}" for name in baselines for mode in ("eager", "compiled")),
    ]
    return {name: pick(name, ours, baselines) for name in names if name not in left_out}


def pick(contender: str, ours: Function, baselines: Mapping[str, Function]) -> Function:
    if contender == "fastexit":
        return ours
    name, mode = contender.split(", ")
    # Static shapes are the compiler's best case.
    return (
        baselines[name]
        if mode == "eager"
        else torch.compile(baselines[name], fullgraph=True, dynamic=False)
    )
