"""Cluster numbers that the library makes, which hold only within their own recording.

A user's numbers name the same document in every batch and on every rank. The library's start from
0 in each recording, so they must be moved apart where recordings are joined. The mark that tells
the two apart is on the tensor: it survives `dataclasses.replace` of any other field, and goes when
the user gives other numbers. Losing it can only merge clusters, which widens intervals.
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
