"""Handing tensors to the native module, which knows only pointers, sizes and strides."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from itertools import pairwise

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


def as_matrix(tensor: Tensor) -> Tensor:
    """[rows, rounds]: a view whenever the rows are evenly spaced, otherwise a copy."""
    return tensor.reshape(-1, tensor.shape[-1])


def matrix_args(matrix: Tensor | None) -> tuple[int, ...] | None:
    """The native `Matrix`, or the native `Column` for a tensor of one axis."""
    if matrix is None:
        return None
    return matrix.data_ptr(), DTYPE_CODES[matrix.dtype], *matrix.stride()


def describe_matrix(tensor: Tensor) -> tuple[object, Tensor]:
    """`matrix_args(as_matrix(tensor))`, and the tensor that must outlive the launch.

    It makes no view, which would cost more than a small kernel does.
    """
    shape = tensor.shape
    strides = None if tensor.is_contiguous() else _matrix_strides(shape, tensor.stride())
    if strides is None:
        tensor, strides = tensor.contiguous(), (shape[-1], 1)
    return (tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *strides), tensor


@lru_cache(maxsize=1024)
def _matrix_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, int] | None:
    """None when the rows are not evenly spaced."""
    axes = [(size, step) for size, step in zip(shape[:-1], strides, strict=False) if size > 1]
    if any(outer != size * step for (_, outer), (size, step) in pairwise(axes)):
        return None
    return axes[-1][1] if axes else shape[-1] * strides[-1], strides[-1]


def as_column(tensor: Tensor, rows: torch.Size) -> Tensor:
    """One float32 or float64 value a row."""
    if tensor.itemsize < 4:
        tensor = tensor.float()
    return tensor.expand(rows).reshape(-1)
