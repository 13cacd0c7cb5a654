"""Whether guesses pay, for `speculate=None`.

Costs are estimated from shapes, never timed, so that a call repeats exactly. They are in bytes
read from memory, with rough rates for a CPU.
"""

from dataclasses import dataclass

from torch import Tensor

from fastexit.models.config import DecoderConfig
from fastexit.models.decoding.products import LEAST_WEIGHTS, kernel_rows
from fastexit.models.sampling import Sampler

# A GPU's products are bound by the read of their weights up to several times as many.
_GPU_ROWS = 64
# What the calls of one layer cost the host, and what each row adds to them for each of its values.
_LAYER_CALLS, _ROW_VALUE = 8e6, 400
# Reading so many bytes takes as long as a multiply-add, in our product and in torch's.
_OUR_PRODUCT, _TORCH_PRODUCT = 0.6, 1.6
# What a row's choice costs for each token of the vocabulary.
_GREEDY, _DRAWN, _SORTED = 50, 400, 2500
# Unless a run of right guesses would gain this much, none is tried.
_LEAST_GAIN = 1.5
# The share of a call's time that may go to finding out, and over how many tokens it is advanced.
# It is small because a failed guess takes two or three times what these rates charge for it.
_ALLOWANCE, _ADVANCE_TOKENS = 0.0075, 32


@dataclass
class Costs:
    config: DecoderConfig
    like: Tensor
    sample: Sampler
    rounds: int

    def __post_init__(self) -> None:
        self._has_kernel = kernel_rows(self.config, self.like) > 0

    def _product(self, weights: int, rows: int) -> float:
        is_cached = self.config.hidden_size * self.config.mlp_size < LEAST_WEIGHTS
        size = self.like.element_size()
        arithmetic = (_OUR_PRODUCT if self._has_kernel or is_cached else _TORCH_PRODUCT) * rows
        return weights * max(size + 0.2 * arithmetic, arithmetic)

    def layers(self, rows: int, length: int) -> float:
        config = self.config
        queries, entries = config.heads * config.head_dim, config.kv_heads * config.head_dim
        weights = config.hidden_size * (2 * (queries + entries) + 3 * config.mlp_size)
        attention = 2 * length * (entries * self.like.element_size() + queries * _OUR_PRODUCT)
        each_row = attention + config.hidden_size * _ROW_VALUE
        return config.layers * (_LAYER_CALLS + self._product(weights, rows) + rows * each_row)

    def readout(self, rows: int) -> float:
        sample, size = self.sample, self.config.vocab_size
        is_sorted = sample.top_p < 1 and sample.top_k is None
        each = _SORTED if is_sorted else _DRAWN if sample.temperature else _GREEDY
        return (
            _LAYER_CALLS + self._product(size * self.config.hidden_size, rows) + rows * size * each
        )

    def plain_pass(self, sequences: int, length: int) -> float:
        return self.layers(sequences, length) + self.readout(sequences) / self.rounds

    def guessing_pass(self, rows: int, length: int) -> float:
        return self.layers(rows, length) + self.readout(rows)

    def overlap_can_pay(self, batch: int, length: int) -> bool:
        if not self.like.is_cpu:
            return self.like.is_cuda and batch * self.rounds <= _GPU_ROWS
        plain = self.rounds * self.plain_pass(batch, length)
        return plain >= _LEAST_GAIN * self.guessing_pass(batch * self.rounds, length)


class Account:
    """Guesses go on while they have saved more than they have cost, give or take an allowance."""

    def __init__(self, costs: Costs, batch: int, length: int, new: int) -> None:
        self._costs = costs
        self._settled: int | None = None
        plain = costs.plain_pass(batch, length)
        # A right guess earns nothing until its token is final, so the advance must last that long.
        readouts = costs.guessing_pass(batch, length) - plain
        self._most = costs.rounds * max(_ADVANCE_TOKENS * _ALLOWANCE * plain, readouts)
        self._balance = self._most * min(new / _ADVANCE_TOKENS, 1)
        self._round_value = 0.0

    def allows_guess(self, settled: int, sequences: int, rows: int, length: int) -> bool:
        """Called before each pass. `settled` counts the rounds run that no drop can undo."""
        costs = self._costs
        if self._settled is not None:
            earned = (settled - self._settled) * self._round_value
            # Old gains must not pay for a long run of losses.
            self._balance = min(self._balance + earned, 8 * self._most)
        plain, guesses = costs.plain_pass(sequences, length), self._balance > 0
        cost = costs.guessing_pass(rows, length) if guesses else costs.plain_pass(rows, length)
        self._balance += _ALLOWANCE * plain - cost
        self._settled, self._round_value = settled, plain / sequences
        return guesses
