"""Linear layers on a few rows, for which torch's CPU product takes several reads' time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastexit.models.config import DecoderConfig
from fastexit.ops.build import HAS_BFLOAT16_PRODUCTS, IS_AMD, build_info
from fastexit.ops.decode import decode_linear

# Beyond so many rows torch's own product is quicker. In the half types that takes very many, unless
# the processor has instructions for them. Its float32 product is MKL's, which is tuned for Intel.
_MOST_FLOAT32_ROWS = {"avx2": 64, "avx512": 128 if IS_AMD else 32}
_MOST_HALF_ROWS = 16 if HAS_BFLOAT16_PRODUCTS else 256
# A smaller weight stays in the processor's caches, and the detour costs more than it saves.
LEAST_WEIGHTS = 2**18


class _FewRows(TorchFunctionMode):
    """A mode leaves the modules as they are, so wrapped, quantized and hooked ones work on."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits_kernel(self._most_rows, *args):
            return decode_linear(args[0], args[1])
        return func(*args, **(kwargs or {}))


def _suits_kernel(most_rows: int, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        bias is None
        and type(weight) in (nn.Parameter, Tensor)
        and rows.dim() == weight.dim() == 2
        and rows.dtype is weight.dtype
        and rows.shape[0] <= most_rows
        and weight.numel() >= LEAST_WEIGHTS
        and weight.is_cpu
        and weight.layout is torch.strided
        and weight.is_contiguous()
    )


def kernel_rows(config: DecoderConfig, like: Tensor) -> int:
    """Up to how many rows this model's products go through our kernel. 0 if none do."""
    is_large = config.hidden_size * config.mlp_size >= LEAST_WEIGHTS
    if not (is_large and like.is_cpu) or torch.is_autocast_enabled("cpu"):
        return 0
    most = _MOST_FLOAT32_ROWS.get(build_info().instruction_set, 0)
    return {4: most, 2: most and _MOST_HALF_ROWS}.get(like.element_size(), 0)


def few_row_products(config: DecoderConfig, like: Tensor) -> AbstractContextManager[object]:
    most_rows = kernel_rows(config, like)
    return _FewRows(most_rows) if most_rows else nullcontext()
