"""CUDA graphs. A pass makes hundreds of launches, which take the host longer than a GPU."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from fastexit._core.torch_internals import has_forward_hooks, tree_map_only

MOST_ROWS = 256
"""A pass with more is no longer bound by its launches."""
# A process may have one capture under way, and starting one synchronizes the device.
_CAPTURING = Lock()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def can_capture(model: nn.Module) -> bool:
    """A hook would run while a graph is captured, and never again."""
    return not any(map(has_forward_hooks, model.modules()))


def fingerprint(model: nn.Module) -> list[object]:
    """What a graph has fixed of a model: addresses, and settings such as an adapter's switch."""
    found: list[object] = [torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")]
    found.append(can_capture(model))
    for module in model.modules():
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        found += [id(module), *((id(x), x.dtype, x.data_ptr()) for x in tensors)]
        found += [_setting(value) for name, value in vars(module).items() if name != "_runner"]
    return found


def _setting(value: object) -> object:
    if isinstance(value, dict):
        return [(name, _setting(one)) for name, one in value.items()]
    if isinstance(value, list | tuple):
        return [_setting(one) for one in value]
    return value if isinstance(value, bool | int | float | str | None) else id(value)


@cache
def _stream(device: torch.device) -> "torch.cuda.Stream":
    """Graphs reuse each other's memory only on one stream, and torch has only 32 streams."""
    return torch.cuda.Stream(device)


class Graphs:
    """Replays functions of tensors with rows first, padded to a power of two of rows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, name: Hashable, work: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """Padding rows of the first input are -1. `work` must be safe to run twice."""
        rows = inputs[0].shape[0]
        size = max(1 << (rows - 1).bit_length(), 4)
        key = name, size, *(x.dtype for x in inputs)
        with torch.cuda.device(self._device):
            if key in self._graphs:
                self._fill(self._graphs[key][1], inputs)
            else:
                static = [x.new_zeros(size, *x.shape[1:]) for x in inputs]
                self._fill(static, inputs)
                self._graphs[key] = self._capture(work, static)
            graph, _, result = self._graphs[key]
            graph.replay()
        # Copies, since the graphs share their memory.
        return tree_map_only(Tensor, lambda x: x[:rows].clone(), result)

    def _fill(self, static: list[Tensor], inputs: Sequence[Tensor]) -> None:
        rows = inputs[0].shape[0]
        static[0][rows:] = -1
        for fixed, given in zip(static, inputs, strict=True):
            fixed[:rows] = given

    def _capture(
        self, work: Callable[..., Any], static: list[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        graph, stream = torch.cuda.CUDAGraph(), _stream(self._device)
        # A graph must not hold the address of a cast that autocast will free.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with _CAPTURING:
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    work(*static)  # Libraries set themselves up for this stream and shape.
                # A server's other threads may use CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                    result = work(*static)
        finally:
            torch.set_autocast_cache_enabled(was_caching)
        return graph, static, result
