"""Runs a function on two gloo ranks on loopback.

    def total(rank, offset):  # At the top level of a test module, so that a rank can import it.
        value = torch.tensor(rank + offset)
        torch.distributed.all_reduce(value)
        return value

    assert run_on_ranks(total, 10) == [21, 21]

The ranks are forked from one server, so only the first call waits for torch to be imported.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

RANKS = 2

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["fastexit", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def _serve(rank, folder, job, pipe):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.set_num_threads(1)
        torch.manual_seed(0)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
        function, args = pickle.loads(job)
        reply = pickle.dumps((function(rank, *args), None))
    except BaseException:
        reply = pickle.dumps((None, traceback.format_exc()))
    pipe.send_bytes(reply)
    pipe.poll(None)  # Leaving now would break the other rank's last collective.


def _collect(pipes, timeout):
    results, deadline = {}, time.monotonic() + timeout
    while waiting := {pipe: rank for rank, pipe in enumerate(pipes) if rank not in results}:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {list(waiting.values())} did not finish in {timeout} s"
        for pipe in ready:
            try:
                result, failure = pickle.loads(pipe.recv_bytes())
            except EOFError:
                result, failure = None, "its process died"
            assert failure is None, f"rank {waiting[pipe]} failed: {failure}"
            results[waiting[pipe]] = result
    return [results[rank] for rank in range(RANKS)]


def run_on_ranks(function, *args, timeout=60):
    """What `function(rank, *args)` returns on each rank. Both start from seed 0, on one thread.

    A rank that raises, dies or hangs is an `AssertionError`, with the rank's traceback if any.
    """
    # Plain pickle, since multiprocessing's would share the tensors' memory between the ranks.
    job = pickle.dumps((function, args))
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(RANKS):
                ours, theirs = _context.Pipe()
                process = _context.Process(target=_serve, args=(rank, folder, job, theirs))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(pipes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
