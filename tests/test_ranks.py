"""The two-rank helper must report every way in which a rank can go wrong."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_on_ranks


def total(rank, offset):
    value = torch.tensor(rank + offset)
    dist.all_reduce(value)
    return rank, value


def second_raises(rank):
    if rank:
        raise KeyError("lost")
    dist.barrier()


def second_dies(rank):
    if rank:
        os._exit(1)


def first_waits_alone(rank):
    if not rank:
        dist.barrier()


def test_results_come_back_by_rank():
    assert run_on_ranks(total, 10) == [(0, 21), (1, 21)]


@pytest.mark.parametrize(
    "function, timeout, message",
    [
        (second_raises, 60, "(?s)rank 1 failed.*KeyError: 'lost'"),
        (second_dies, 60, "rank 1 failed: its process died"),
        (first_waits_alone, 1, "did not finish"),
    ],
)
def test_failures_are_reported(function, timeout, message):
    with pytest.raises(AssertionError, match=message):
        run_on_ranks(function, timeout=timeout)
