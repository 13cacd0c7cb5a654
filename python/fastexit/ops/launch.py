"""Handing tensors to the native module, which knows only pointers, sizes and strides."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from fastexit import _native

Kernel = Callable[[tuple[object, ...], int, int], bool]

DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
# Smaller buffers mostly reuse memory that the allocator has already touched.
HUGE_PAGE_ELEMENTS = 1 << 20


@cache
def cuda_kernels_run_on(index: int) -> bool:
    if torch.version.hip:
        return False
    with torch.cuda.device(index):
        problem = _native.cuda_problem(index)
    if problem:
        major, minor = torch.cuda.get_device_capability(index)
        warnings.warn(
            f"fastexit is using its slower PyTorch reference on cuda:{index}: {problem}. Reinstall "
            f"it with FASTEXIT_CUDA=ON CUDAARCHS={major}{minor}, and with an nvcc on PATH that is "
            "no newer than the CUDA version that nvidia-smi shows.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not problem


def has_kernels(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return True
    if tensor.is_cuda:
        # Fake CUDA tensors may be traced on a machine that has no card to ask.
        return not torch.cuda.is_available() or cuda_kernels_run_on(tensor.get_device())
    return tensor.is_meta


def launch(kernel: Kernel, args: tuple[object, ...], like: Tensor) -> bool:
    """Runs on the device of `like`. Returns whether a CPU kernel met a value out of range."""
    if like.is_cpu:
        return kernel(args, -1, torch.get_num_threads())
    index = like.get_device()
    # The public Stream object costs more than the rest of a small call.
    stream = torch._C._cuda_getCurrentRawStream(index)
    if index == torch._C._cuda_getDevice():
        return kernel(args, index, stream)
    with torch.cuda.device(index):
        return kernel(args, index, stream)


def prefer_huge_pages(outputs: Iterable[Tensor | None]) -> None:
    """For dense outputs that have not been written yet."""
    for output in outputs:
        if output is not None and output.is_cpu and output.numel() >= HUGE_PAGE_ELEMENTS:
            _native.prefer_huge_pages(output.data_ptr(), output.nbytes)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def as_column(tensor: Tensor, rows: torch.Size) -> Tensor:
    """One float32 or float64 value a row."""
    if tensor.itemsize < 4:
        tensor = tensor.float()
    return tensor.expand(rows).reshape(-1)


def column_args(column: Tensor | None) -> tuple[int, ...] | None:
    """The native `Column`."""
    if column is None:
        return None
    return column.data_ptr(), DTYPE_CODES[column.dtype], *column.stride()
