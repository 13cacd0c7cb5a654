"""Linear layers on a few rows, for which torch's CPU product takes several reads' time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastexit.models.config import DecoderConfig
from fastexit.ops.build import HAS_NATIVE, build_info
from fastexit.ops.decode import decode_linear

# Beyond these torch's own product is quicker. It has matrix instructions for the half types.
_MOST_ROWS = {torch.float32: 32, torch.bfloat16: 16, torch.float16: 16}
# A smaller weight stays in the processor's caches, and the detour costs more than it saves.
LEAST_WEIGHTS = 2**18


class _FewRows(TorchFunctionMode):
    """A mode leaves the modules as they are, so wrapped, quantized and hooked ones work on."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits_kernel(*args):
            return decode_linear(args[0], args[1])
        return func(*args, **(kwargs or {}))


def _suits_kernel(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        bias is None
        and type(weight) in (nn.Parameter, Tensor)
        and rows.dim() == weight.dim() == 2
        and rows.dtype is weight.dtype
        and rows.shape[0] <= _MOST_ROWS.get(weight.dtype, -1)
        and weight.numel() >= LEAST_WEIGHTS
        and weight.is_cpu
        and weight.layout is torch.strided
        and weight.is_contiguous()
    )


def has_few_row_product(config: DecoderConfig, like: Tensor) -> bool:
    if not (HAS_NATIVE and like.is_cpu and like.dtype in _MOST_ROWS):
        return False
    is_large = config.hidden_size * config.mlp_size >= LEAST_WEIGHTS
    has_wide_vectors = build_info().instruction_set != "baseline"
    return is_large and has_wide_vectors and not torch.is_autocast_enabled("cpu")


def few_row_products(config: DecoderConfig, like: Tensor) -> AbstractContextManager[object]:
    return _FewRows() if has_few_row_product(config, like) else nullcontext()
