"""The most memory that a call holds at once, beyond what was allocated before it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch


def peak_bytes(call: Callable[[], object], device: str) -> int:
    if device != "cpu":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def checked_peaks(
    calls: Mapping[str, Callable[[], Sequence[torch.Tensor]]], device: str, tolerance: float
) -> dict[str, int]:
    """For slow calls: one run gives a peak, and shows that the results are the first call's."""
    peaks, results = {}, []
    for name, call in calls.items():
        peaks[name] = peak_bytes(lambda call=call: results.append(call()), device)
        for found, wanted in zip(results[-1], results[0], strict=True):
            assert (found - wanted).abs().max() <= tolerance * wanted.abs().max(), name
        del results[1:]
    return peaks
