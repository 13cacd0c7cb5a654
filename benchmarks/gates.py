"""Gate tensors for the benchmarks."""

from functools import lru_cache
from math import log

import torch
from torch import Tensor

LAYOUTS = {"rounds last": -1, "rounds first": 0}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def large_rows(gates: int, rounds: int, device: str) -> tuple[int, int]:
    """[batch, tokens] for about this many gates, or for eight times as many on a GPU."""
    return gates * (1 if device == "cpu" else 8) // rounds // 4096, 4096


@lru_cache(maxsize=1)
def make_logits(rows: tuple[int, ...], rounds: int, dtype: str, layout: str, device: str) -> Tensor:
    """Exits at a threshold of 0.8 centre on the middle round, so no kernel can stop at once."""
    shape = (*rows, rounds) if layout == "rounds last" else (rounds, *rows)
    return (torch.randn(shape, device=device) - log(rounds / 2)).to(DTYPES[dtype])


def job_name(op: str, rows: tuple[int, ...], rounds: int, *details: str) -> str:
    return f"{op} | " + ", ".join([str([*rows, rounds]), *details])
