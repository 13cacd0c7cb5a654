"""Names such as "scans, compiled" and the functions that they stand for."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

Function = Callable[..., Any]


def contenders(
    ours: Function, peers: Mapping[str, Function], left_out: Collection[str] = ()
) -> dict[str, Function]:
    """fastexit, then each peer eager and compiled."""
    names = ["fastexit", *(f"{name}, {mode}" for name in peers for mode in ("eager", "compiled"))]
    return {name: pick(name, ours, peers) for name in names if name not in left_out}


def pick(contender: str, ours: Function, peers: Mapping[str, Function]) -> Function:
    if contender == "fastexit":
        return ours
    name, mode = contender.split(", ")
    # Static shapes are the compiler's best case.
    return (
        peers[name]
        if mode == "eager"
        else torch.compile(peers[name], fullgraph=True, dynamic=False)
    )
