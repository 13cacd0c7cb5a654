"""`backend` repeats a test on every kernel that can run here. `ops` adds the reference to those."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import fastexit
import pytest
import torch
from fastexit import _native
from fastexit._core import torch_internals

EMULATED = _native.cuda_version == "emulated"
HAS_GPU = torch.cuda.is_available() and not EMULATED
BACKENDS = [*_native.instruction_sets(), *["emulated"] * EMULATED, *["cuda"] * HAS_GPU]


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def is_cuda_kernel(self):
        return self.name in ("cuda", "emulated")

    @property
    def launches(self):
        return _native.launches()["cuda" if self.is_cuda_kernel else self.name]

    def tensor(self, values, dtype=None, grad=False):
        return torch.tensor(values, dtype=dtype, device=self.device, requires_grad=grad)

    def __getattr__(self, op):
        return getattr(fastexit.reference if self.name == "reference" else fastexit, op)


def on_first_card(kernel, args, _device, _threads, allocate):
    return kernel(args, 0, 0, allocate)


def spoiled(empty, *outline):
    tensor = empty(*outline)
    tensor.untyped_storage().fill_(0xFF if tensor.dtype is not torch.int64 else 0x7F)
    return tensor


@contextmanager
def activate(name):
    backend, usual = Backend(name), _native.instruction_set()
    with pytest.MonkeyPatch.context() as patch:
        if name == "emulated":
            for key, kernel in vars(_native.kernels).copy().items():
                if not key.startswith("_"):
                    patch.setattr(_native.kernels, key, partial(on_first_card, kernel))
        elif name != "cuda":
            _native.set_instruction_set(name)
        before = backend.launches
        # An output left unwritten shows: fresh tensors hold NaN, from the quick allocators and, in
        # deterministic mode, from torch's own.
        for key in ("empty_on_cpu", "empty_on_cuda"):
            patch.setattr(torch_internals, key, partial(spoiled, getattr(torch_internals, key)))
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            yield backend
        finally:
            torch._C._set_deterministic_algorithms(False)
            _native.set_instruction_set(usual)
    assert backend.launches > before, f"no {name} kernel ran"


KERNELS = [pytest.param(name, marks=pytest.mark.kernel) for name in BACKENDS]


@pytest.fixture(params=KERNELS)
def backend(request):
    with activate(request.param) as active:
        yield active


@pytest.fixture(params=[*KERNELS, "reference"])
def ops(request):
    if request.param == "reference":
        yield Backend("reference")
    else:
        with activate(request.param) as active:
            yield active


@pytest.fixture(params=["cpu", *["cuda"] * HAS_GPU])
def device(request):
    """For tests of what lies above the kernels, where the instruction set does not matter."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
