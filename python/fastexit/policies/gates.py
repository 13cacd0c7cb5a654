"""Policies that execute a trained gate: the three exit rules of the halting kernel."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import as_tensor, check_generator
from fastexit._core.signals import GATE, Signals, read_gate, recorded_like
from fastexit.ops import gate_round
from fastexit.ops.halt import act, sample_exit, threshold_exit
from fastexit.ops.registry import Function
from fastexit.ops.sharding import is_dtensor
from fastexit.policies.base import Adaptive, Device, agrees_with_step, check_round_index, pure
from fastexit.policies.json_format import savable
from fastexit.policies.sharded import refuse_dtensors


def gate_keywords(signals: Signals, min_rounds: int, reader: object) -> dict[str, Any]:
    """Recorded gates as the gate ops take them. The last round overrules `min_rounds`."""
    gates, logits = read_gate(signals, reader)
    rounds = recorded_like(signals).shape[-1]
    return {"logits" if logits else "probs": gates.detach(), "min_rounds": min(min_rounds, rounds)}


def _new_memory(rule: str, rows: int, device: Device) -> Tensor:
    """The first column is the mass that is left, which starts at 1. The others start at 0."""
    device = torch.get_default_device() if device is None else torch.device(device)
    shape, dtype = (rows, gate_round.MEMORY_WIDTHS[rule]), gate_round.memory_dtype(device)
    if shape[1] == 1:
        return torch.ones(shape, dtype=dtype, device=device)
    memory = torch.zeros(shape, dtype=dtype, device=device)
    memory[:, 0] = 1
    return memory


@dataclass(frozen=True, repr=False)
class GateRule(Adaptive):
    needs = frozenset({GATE})

    def _run(
        self,
        op: Function,
        setting: float,
        memory: Tensor,
        signals: Signals,
        round_index: int | Tensor,
    ) -> tuple[Tensor, Tensor]:
        gates, logits = read_gate(signals, self)
        if is_dtensor(gates):
            refuse_dtensors(self)
        if type(round_index) is int and round_index >= 0:
            index, indices = round_index, None
        elif isinstance(round_index, Tensor):
            index, indices = 0, round_index
        else:
            index, indices = check_round_index(round_index), None
        result: tuple[Tensor, Tensor] = op(
            gates, logits, as_tensor("memory", memory), index, indices, self.min_rounds, setting
        )
        return result


@savable
@dataclass(frozen=True, repr=False)
class CdfThreshold(GateRule):
    """Stops once the cumulative exit mass is at least `threshold`, as `threshold_exit` does.

    >>> CdfThreshold(0.8).decide(Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0])))
    tensor(2)
    """

    threshold: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("threshold", "(0, 1]")

    def start(self, rows: int, device: Device = None) -> Tensor:
        return _new_memory(gate_round.THRESHOLD, rows, device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        return self._run(gate_round.threshold_round, self.threshold, memory, signals, round_index)

    @agrees_with_step
    def decide(self, signals: Signals) -> Tensor:
        gates = gate_keywords(signals, self.min_rounds, self)
        return threshold_exit(**gates, threshold=self.threshold)


@savable
@dataclass(frozen=True, repr=False)
class Sampled(GateRule):
    """Samples each row's exit from the exit distribution, as `sample_exit` does.

    `start` and `decide` take one random number a row from `generator`, or from torch's default
    one, so they agree from the same seed. A saved policy does not keep the generator.
    """

    generator: torch.Generator | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generator(self.generator)

    def seeded(self, generator: torch.Generator) -> "Sampled":
        own = copy(self)
        object.__setattr__(own, "generator", self.generator or generator)
        return own

    def _sample_uniform(self, rows: int, device: torch.device) -> Tensor:
        if self.generator is None:
            return torch.rand(rows, dtype=torch.float32, device=device)
        return torch.rand(rows, dtype=torch.float32, device=device, generator=self.generator)

    def start(self, rows: int, device: Device = None) -> Tensor:
        memory = _new_memory(gate_round.SAMPLE, rows, device)
        memory[:, 2] = self._sample_uniform(rows, memory.device)
        return memory

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        return self._run(gate_round.sample_round, 0.0, memory, signals, round_index)

    @agrees_with_step
    def decide(self, signals: Signals) -> Tensor:
        gates, like = gate_keywords(signals, self.min_rounds, self), recorded_like(signals)
        uniform = self._sample_uniform(like.numel() // like.shape[-1], like.device)
        return sample_exit(**gates, uniform=uniform.view(like.shape[:-1]))


@savable
@dataclass(frozen=True, repr=False)
class Act(GateRule):
    """Stops once the stop chances sum to 1 - `eps`, as `act` does."""

    eps: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("eps", "[0, 1)")

    def start(self, rows: int, device: Device = None) -> Tensor:
        return _new_memory(gate_round.ACT, rows, device)

    @pure
    def step(self, memory: Any, signals: Signals, round_index: int | Tensor) -> tuple[Any, Tensor]:
        return self._run(gate_round.act_round, self.eps, memory, signals, round_index)

    def weight(self, memory: Tensor, exits: Tensor | bool) -> Tensor:
        """The weight [rows] of the round whose `step` returned `memory`, with its gradient.

        `exits` says which rows end here, by `stop` or by force: they get the remainder. The result
        is float64, and casts without rounding to the dtype of `act`'s weights.

        >>> policy = Act()
        >>> memory = policy.start(1)
        >>> for k, gate in enumerate([0.25, 0.125]):
        ...     memory, stop = policy.step(memory, Signals(gate_probs=torch.tensor([gate])), k)
        ...     print(policy.weight(memory, stop | (k == 1)).item())
        0.25
        0.75
        """
        remainder, stop_chance = memory.unbind(1)
        if isinstance(exits, Tensor):
            return torch.where(exits, remainder, stop_chance)
        return remainder if exits else stop_chance

    @agrees_with_step
    def decide(self, signals: Signals) -> Tensor:
        return act(**gate_keywords(signals, self.min_rounds, self), eps=self.eps).index
