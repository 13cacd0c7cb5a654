"""Decodes on the CPU by a GPU's route: fixed shapes, torch's attention, and replayed graphs."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from fastexit.engine import graphs, runner
from fastexit.looped import cache
from fastexit.reference import decode as reference
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it repeats ops on the tensors that it saw, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.ops, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.index.Tensor:  # Tagged for its boolean form.
            assert all(x is None or x.dtype is torch.int64 for x in args[1])
        else:
            assert not WAITING & set(op.tags), f"{op} waits for the device"
        assert op is not torch.ops.aten.lift_fresh.default, "a copy from the host"
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.ops.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for op, args, kwargs, result in self.ops if self.replays > 1 else ():  # Capturing ran it.
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not new and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def on_the_reference():
    """Attention in plain PyTorch, as without kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "cached_attention", reference.cached_attention)
        yield


class Stream:
    def __init__(self, *_):
        pass

    def wait_stream(self, _):
        pass


@contextmanager
def like_a_gpu():
    """Yields the graphs that are captured."""
    captured = []
    with on_the_reference(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "has_graphs", lambda _: True)
        patch.setattr(runner, "_FIRST_TOKENS", 16)
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", lambda graph, *_: captured.append(graph) or graph)
        for name in ("device", "stream", "graph_pool_handle"):
            patch.setattr(torch.cuda, name, nullcontext)
        for name in ("Stream", "current_stream"):
            patch.setattr(torch.cuda, name, Stream)
        yield captured


ROUTES = {"native": nullcontext, "reference": on_the_reference, "graphs": like_a_gpu}
