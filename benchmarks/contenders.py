"""Names such as "scans, compiled" and the functions that they stand for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Function = Callable[..., Any]


def contenders(peers: Mapping[str, Function]) -> list[str]:
    """Each peer eager and compiled, after fastexit and the copy that gives the floor."""
    modes = ("eager", "compiled")
    return ["fastexit", "copy", *(f"{name}, {mode}" for name in peers for mode in modes)]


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
