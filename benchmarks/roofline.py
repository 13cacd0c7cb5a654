"""The roofline of a job: moving its bytes, with no arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from fastexit import _native

# glibc maps every allocation of this size anew. A smaller one may reuse memory that is mapped.
ALWAYS_FRESH_BYTES = 32 * 2**20


def roofline(read: int, written: Sequence[int], device: str) -> Callable[[], object]:
    """A copy that reads `read` bytes and writes outputs of the given sizes.

    An output that is always fresh memory is allocated in the call, on huge pages, and filled. The
    rest of the bytes go through one copy between buffers that are mapped.
    """
    fresh = [size for size in written if device == "cpu" and size >= ALWAYS_FRESH_BYTES]
    source, target = torch.ones(2, (read + sum(written) - sum(fresh)) // 8, device=device)
    if not fresh:
        return partial(target.copy_, source)

    def call() -> object:
        outputs = [torch.empty(size // 4) for size in fresh]
        for output in outputs:
            _native.prefer_huge_pages(output.data_ptr(), output.nbytes)
            output.fill_(1)
        return target.copy_(source), outputs

    return call
