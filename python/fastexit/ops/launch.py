"""Calls the native module, which knows only pointers, sizes and strides."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastexit._core import torch_internals
from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.build import HAS_NATIVE

if HAS_NATIVE:
    from fastexit import _native

# A struct of csrc/api, by the names of its members. csrc/arguments.h says what they may be.
Struct = dict[str, Any]


@cache
def cuda_kernels_run_on(index: int) -> bool:
    if torch.version.hip or not HAS_NATIVE:
        return False
    with torch.cuda.device(index):
        problem = _native.cuda_problem(index)
    if problem:
        major, minor = torch.cuda.get_device_capability(index)
        built, needed = _native.cuda_architectures.split(), f"{major}{minor}"
        builds = f"; the build is for {', '.join(built)}" if built else ""
        wanted = ";".join(dict.fromkeys([*(x for x in built if x[0].isdigit()), needed]))
        warnings.warn(
            f"fastexit is using its slower PyTorch reference on cuda:{index}: {problem} (this "
            f"card's architecture is {needed}{builds}). To rebuild it, run `FASTEXIT_CUDA=ON "
            f"CUDAARCHS='{wanted}' pip install --force-reinstall --no-deps --no-cache-dir .` in "
            "its source folder, with an nvcc on PATH that is no newer than the CUDA version that "
            "nvidia-smi shows.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not problem


def has_kernels(tensor: Tensor) -> bool:
    if tensor.is_cuda:
        # Fake CUDA tensors may be traced on a machine that has no card to ask.
        return cuda_kernels_run_on(tensor.get_device()) if torch.cuda.is_available() else HAS_NATIVE
    return HAS_NATIVE and (tensor.is_cpu or tensor.is_meta)


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether each tensor's values are the bytes at its address.

    Not so for a subclass, a lazily negated view, or a gradient of zeros that has no memory.
    """
    try:
        for x in tensors:
            if type(x) not in REAL_TYPES or x.is_neg() or x.is_conj() or not x.data_ptr():
                return False
    except RuntimeError:  # A sparse or batched tensor has no address.
        return False
    return True


def _cpu_scratch(size: int) -> Tensor:
    return torch_internals.empty_on_cpu((size,), (1,), torch.uint8)


def _cuda_scratch(size: int) -> Tensor:
    return torch_internals.empty_on_cuda((size,), (1,), torch.uint8)


def launch(name: str, args: Struct, like: Tensor) -> bool:
    """Runs on the device of `like`. Returns whether a CPU kernel met a value out of range."""
    kernel: _native.Kernel = getattr(_native.kernels, name)
    if like.is_cpu:
        return kernel(args, -1, torch.get_num_threads(), _cpu_scratch)
    index = like.get_device()
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return launch(name, args, like)
    return kernel(args, index, torch_internals.current_stream(index), _cuda_scratch)
