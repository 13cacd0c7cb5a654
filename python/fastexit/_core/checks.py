"""Checks of arguments that any op may take. Each error names the argument and its value."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fastexit._core.torch_internals import assert_in_graph

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def as_float(name: str, value: object) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def as_int(name: str, value: object) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return int(value)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_generator(generator: object) -> None:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {type(generator).__name__}"
        )


def check_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> None:
    if tensor.dtype not in dtypes:
        expected = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {expected}, got {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {tensor.device}")


def check_per_row(
    name: str,
    tensor: Tensor,
    rows: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
) -> None:
    """Axes of size 1 broadcast. Missing axes do not: [batch] would silently be read as [tokens]."""
    check_dtype(name, tensor, dtypes)
    check_device(name, tensor, device)
    if tensor.dim() and (
        tensor.dim() != len(rows)
        or any(size != full and size != 1 for size, full in zip(tensor.shape, rows, strict=True))
    ):
        raise ValueError(
            f"{name} must have one value a row, shape {list(rows)} (an axis may be 1), "
            f"got {list(tensor.shape)}"
        )


def check_values(
    requirement: str, tensor: Tensor, is_bad: Callable[[Tensor], Tensor], advice: str = ""
) -> None:
    """Reads the values on the host, so it does nothing while a graph is traced."""
    if torch.compiler.is_compiling() or get_proxy_mode() is not None:
        return
    # Unwrapped, since torch.func's transforms do not allow a branch on the data.
    values = torch.func.debug_unwrap(tensor)
    if hasattr(values, "device_mesh"):  # Each rank checks its own shard of a DTensor.
        values = cast(Any, values).to_local()
    values = values.detach()
    if type(values) is not Tensor or values.is_meta:
        return
    bad = is_bad(values)
    if bad.any():
        position = bad.flatten().byte().argmax()
        where = [int(k) for k in torch.unravel_index(position, bad.shape)] if bad.dim() else []
        raise ValueError(f"{requirement}, got {values[tuple(where)].item()} at {where}{advice}")


def assert_values(requirement: str, tensor: Tensor, is_bad: Callable[[Tensor], Tensor]) -> None:
    """As `check_values`, but a compiled graph keeps the check, and raises a `RuntimeError`."""
    if torch.compiler.is_compiling():
        assert_in_graph(~is_bad(tensor).any(), requirement)
    else:
        check_values(requirement, tensor, is_bad)


def check_float_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in FLOAT_DTYPES):
        expected = ", ".join(map(str, FLOAT_DTYPES))
        raise TypeError(f"dtype must be None or one of {expected}, got {dtype!r}")


def check_group(group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, got {type(group).__name__}")
