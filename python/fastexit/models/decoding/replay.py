"""A pass makes hundreds of launches, which take the host longer than they take a GPU."""

from collections.abc import Callable, Hashable

import torch


class Replayed:
    """Runs `work(*key)` as a CUDA graph, one for each key.

    `work` must leave its results in tensors that outlive it. The first call with a key runs as it
    is, which lets libraries set themselves up and the compiler compile; the second is captured.
    """

    def __init__(self, work: Callable[..., None], device: torch.device) -> None:
        self._work, self._device = work, device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, *key: Hashable) -> None:
        if key not in self._graphs:
            self._graphs[key] = None
            return self._work(*key)
        with torch.cuda.device(self._device):
            if (graph := self._graphs[key]) is None:
                self._graphs[key] = graph = torch.cuda.CUDAGraph()
                # A stream of this device; and a server's other threads may use CUDA meanwhile.
                stream = torch.cuda.Stream()
                with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                    self._work(*key)
            graph.replay()
