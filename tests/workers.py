"""A pytest plugin for parallel runs: each worker takes one thread, unless a test needs more."""

import os

import pytest

# Set before torch is imported, and passed on to the workers and to the programs that tests start.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# A thread that spins while it waits would hold up the worker whose core it shares.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture(autouse=True)
def threads(request):
    """On one thread, a kernel would never split its rows."""
    import torch

    splits = request.node.get_closest_marker("kernel") or "thread" in request.node.name
    torch.set_num_threads(2 if splits else 1)
