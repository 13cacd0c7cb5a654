"""The keys and values that finished requests keep, for a second turn."""

from collections import deque
from itertools import count
from threading import Lock
from typing import NamedTuple
from weakref import finalize, ref

import torch
from torch import nn

from fastexit._core.torch_internals import count_writes
from fastexit.engine.request import Request, Sequence
from fastexit.engine.runner import Runner
from fastexit.looped.cache import Slots
from fastexit.looped.context import Stage


class _Prefix(NamedTuple):
    ids: list[int]
    slots: dict[Stage, Slots]
    nbytes: int
    weights: object


def describe_weights(model: nn.Module, device: torch.device) -> list[object]:
    """What changes whenever the model would compute other keys: weights, adapters and autocast."""
    found: list[object] = [(id(x), x.dtype, count_writes(x)) for x in model.parameters()]
    for module in model.modules():
        if hasattr(module, "get_base_layer"):  # One of peft's.
            found.append((str(module.active_adapters), module.disable_adapters))
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return [*found, is_cast and torch.get_autocast_dtype(device.type)]


class Prefixes:
    """Each is kept until its request is dropped, or newer ones need the room."""

    def __init__(self, runner: Runner, most_bytes: int, least_count: int) -> None:
        self._runner, self._most_bytes, self._least_count = runner, most_bytes, least_count
        self._kept: dict[int, _Prefix] = {}  # The oldest first.
        self._numbers, self._bytes = count(), 0
        self._dropped: deque[int] = deque()
        self.lock = Lock()
        """Held while the cache is in use."""

    def keep(self, sequence: Sequence, length: int) -> None:
        if not self._most_bytes:
            return
        caches = self._runner.caches
        slots = {
            stage: cache.copy_out(sequence.batch_index, length) for stage, cache in caches.items()
        }
        size = sum(sum(map(len, own)) * caches[stage].slot_bytes for stage, own in slots.items())
        sequence.request._prefix = number = next(self._numbers)
        self._kept[number] = _Prefix(sequence.ids[:length], slots, size, sequence.weights)
        self._bytes += size
        finalize(sequence.request, _drop, ref(self), number)
        while self._bytes > self._most_bytes and len(self._kept) > self._least_count:
            self._release(next(iter(self._kept)))

    def start(self, sequence: Sequence, earlier: Request) -> None:
        """Gives `sequence` what `earlier` has computed of its prompt."""
        prefix = self._kept.get(earlier._prefix)
        if prefix is None or prefix.weights is not sequence.weights:
            return
        if self._runner.is_random and earlier._model_seed != sequence.model_seed:
            return
        # The prompt's last token runs in any case, for its logits.
        pairs = list(zip(prefix.ids, sequence.ids[:-1], strict=False))
        sequence.started = next((k for k, (a, b) in enumerate(pairs) if a != b), len(pairs))
        for stage, cache in self._runner.caches.items():
            cache.copy_in(sequence.batch_index, prefix.slots[stage][: sequence.started])

    def _release(self, number: int) -> None:
        if (prefix := self._kept.pop(number, None)) is not None:
            self._bytes -= prefix.nbytes
            for stage, cache in self._runner.caches.items():
                cache.release(prefix.slots[stage])

    def clear(self) -> None:
        for number in list(self._kept):
            self._release(number)

    def collect(self) -> None:
        while self._dropped:
            self._release(self._dropped.popleft())
        self._runner.shrink()


def _drop(owner: "ref[Prefixes]", number: int) -> None:
    """The garbage collector may call this at any moment, so it waits for a pass to end."""
    if (prefixes := owner()) is not None:
        prefixes._dropped.append(number)
        if prefixes.lock.acquire(blocking=False):
            try:
                prefixes.collect()
            finally:
                prefixes.lock.release()
