"""Default cluster numbers, which are local to their own recording.

A user's numbers name the same document in every batch and on every rank. The default ones start
from 0 in each recording, so they need an offset when recordings are joined. An attribute on the
tensor marks them: it survives `dataclasses.replace` of any other field, and is gone once the user
gives other numbers. Losing it can only merge clusters, which widens intervals.
"""

import torch
from torch import Tensor

MARK = "_fastexit_local_clusters"


def is_local(cluster: Tensor | None) -> bool:
    return hasattr(cluster, MARK)


def as_local(cluster: Tensor) -> Tensor:
    setattr(cluster, MARK, True)
    return cluster


def along_first_axis(rows: torch.Size, device: torch.device) -> Tensor:
    number = torch.arange(rows[0], device=device)
    return as_local(number.view(-1, *[1] * (len(rows) - 1)).expand(rows))
