"""What a pass costs, for choosing drafts.

Costs are estimated from what each stage touches on its first call, and never timed, so that a run
repeats exactly. The unit is the time that it takes to read a byte from memory.
"""

from collections.abc import Callable, Mapping, Sequence
from math import hypot
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastexit.engine.sampling import Sampling


class Rates(NamedTuple):
    call: float
    """Of a torch function, on the host."""
    row: float
    """Of the scheduler's work on one token, on the host."""
    multiply_add: float
    value: float
    """For each value of a row that a function other than a matmul works on."""


CPU = Rates(call=1.5e5, row=3e5, multiply_add=0.4, value=8.0)
# From an H100's data sheet and typical launch times. They have not been fitted to a GPU's timings.
GPU = Rates(call=1e7, row=2e7, multiply_add=0.008, value=8.0)
_INT8_SHARE = 0.6
# What a choice costs for each token of the vocabulary, in values.
_GREEDY, _SAMPLED, _SORTED = 6, 50, 300
# What the engine itself adds to each call of a stage, and to each pass.
_STAGE_CALLS, _PASS_CALLS = 15, 25


def _stored_bytes(weight: Any) -> int:
    """A quantized weight keeps its codes and scales in tensors of their own."""
    if not hasattr(weight, "__tensor_flatten__"):
        return int(weight.nbytes)
    return sum(_stored_bytes(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])


class Meter(TorchFunctionMode):
    """Counts the torch calls and the matrices of one call of a stage, whatever its code."""

    def __init__(self) -> None:
        self.calls = _STAGE_CALLS
        self.weights = self.bytes = self.width = 0
        self._seen: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        self.calls += 1
        for x in args if func is not nn.functional.embedding else ():
            is_weight = isinstance(x, nn.Parameter) or getattr(x, "dtype", None) is torch.int8
            if is_weight and x.dim() > 1 and id(x) not in self._seen:
                self._seen.add(id(x))
                self.weights, self.bytes = self.weights + x.numel(), self.bytes + _stored_bytes(x)
                self.width = max(self.width, min(x.shape))
        return result


class Costs:
    def __init__(self, meters: Mapping[str, Meter], device: torch.device, vocabulary: int) -> None:
        self._meters, self._vocabulary = meters, vocabulary
        self._rates = CPU if device.type == "cpu" else GPU
        self._keys = self._choice = 0.0

    def update(self, key_bytes: float, sampling: Sampling) -> None:
        """`key_bytes` are the keys and values that a token reads in one round."""
        is_sorted = sampling.top_p < 1 and sampling.top_k is None
        each = _SORTED if is_sorted else _SAMPLED if sampling.temperature else _GREEDY
        self._keys, self._choice = 1.5 * key_bytes, each * self._vocabulary * self._rates.value

    def _stage(self, name: str, rows: float) -> float:
        """Arithmetic hides behind the read of the weights, until there are enough rows."""
        meter, rates = self._meters[name], self._rates
        is_int8 = meter.bytes < 1.5 * meter.weights
        arithmetic = rows * meter.weights * rates.multiply_add * (_INT8_SHARE if is_int8 else 1)
        matmuls = hypot(meter.bytes, arithmetic)
        return matmuls + meter.calls * (rates.call + rows * meter.width * rates.value)

    def round(self, rows: float) -> float:
        own = _PASS_CALLS * self._rates.call + rows * self._rates.row
        return self._stage("round", rows) + rows * self._keys + own

    def readout(self, rows: float) -> float:
        """Of choosing a token for each row, and running the prelude of what is chosen."""
        stages = sum(self._stage(name, rows) for name in ("coda", "head", "prelude"))
        return stages + rows * (self._choice + self._rates.row)
