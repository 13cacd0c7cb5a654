"""What every form of the adaptive loop does in a round: step, decide and mix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_dtype, result_dtype
from fastexit._core.results import pytree
from fastexit._core.signals import Signals, read_gate
from fastexit._core.torch_internals import tree_map_only
from fastexit.ops.states import mix_states
from fastexit.policies.base import as_policy, check_stop, describe
from fastexit.runtime.layout import Layout, check_like, check_rows

# (state, round_index) -> (state, the signals of this round)
Step = Callable[[Any, Any], tuple[Any, Signals]]
Mix = Callable[[Any], Any]


@pytree
@dataclass(frozen=True, eq=False)
class AdaptiveResult:
    """The result of `run_adaptive`, with rows in the order that they came in."""

    state: Any
    """Each row's state after the round at which it exited."""
    index: Tensor
    mixed: Any = None
    """With `mix`: the sum of `mix(state)` over the rounds, under ACT's weights."""
    ponder_cost: Tensor | None = None
    """With `mix`: as `act` gives it."""


class Rounds:
    """Runs rounds on a batch whose rows the caller may rearrange between them."""

    _mix_layout: Layout

    def __init__(self, step: Step, policy: object, mix: Mix | None) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, got {type(step).__name__}")
        self.step, self.policy, self.mix = step, as_policy("policy", policy), mix
        if mix is not None:
            if not callable(mix):
                raise TypeError(f"mix must be a function of the state, got {type(mix).__name__}")
            self._weigh: Any = getattr(policy, "weight", None)
            if not callable(self._weigh):
                raise TypeError(
                    "mix needs a policy with a weight method, as policies.Act has, "
                    f"got {describe(policy)}"
                )
        self.state: Any = None
        self.memory: Any = None
        self.mixture: list[Tensor] = []
        """The running sums, then the latest weight, which at a row's exit is its remainder."""
        self._state_layout: Layout | None = None
        self._memory_layout: Layout | None = None

    def run(self, rows: int, round_index: int | Tensor, is_last: bool | Tensor) -> Tensor | None:
        """Returns which rows exit. None stands for all of them."""
        # A step written for an int may well say `round_index += 1`.
        own_index = round_index if isinstance(round_index, int) else round_index.clone()
        returned = self.step(self.state, own_index)
        if type(returned) is not tuple or len(returned) != 2 or type(returned[1]) is not Signals:
            _check_returned(returned)
        self.state, signals = returned
        if is_last is True and self.mix is None:
            return None
        self.memory, stop = self.policy.step(self.memory, signals, round_index)
        check_stop(stop, rows)
        if is_last is not False:
            stop = stop | is_last
        if self.mix is not None:
            self._accumulate(self.mix(self.state), signals, stop)
        return None if is_last is True else stop

    def _accumulate(self, tree: Any, signals: Signals, exits: Tensor) -> None:
        name = "what mix returns"
        weight = self._weigh(self.memory, exits)
        weight = weight.to(result_dtype(read_gate(signals, self.policy)[0].dtype))
        if not self.mixture:
            self._mix_layout = Layout(name, tree)
        values = self._mix_layout.tensors(tree)
        check_rows(name, values, weight.shape[0], weight.device)
        for value in values:
            check_dtype(name, value)
        self._mix_dtypes = [value.dtype for value in values]
        values = [value.to(result_dtype(value.dtype)) for value in values]
        check_like(name, values, self.mixture[:-1])
        self.mixture = [*_add(self.mixture[:-1], values, weight), weight]

    def set_layouts(self, state_layout: Layout, memory_layout: Layout) -> None:
        """Requires these layouts of the state and the memory from the first round on."""
        self._state_layout, self._memory_layout = state_layout, memory_layout

    def outputs(self) -> list[Tensor]:
        """The tensors that a row's result is made of."""
        # The first round may fill in parts of the state, so this is not the input's layout.
        if self._state_layout is None:
            self._state_layout = Layout("the state", self.state)
        return self.mixture + self._state_layout.tensors(self.state)

    def memory_tensors(self) -> list[Tensor]:
        if self._memory_layout is None:
            self._memory_layout = Layout("the policy's memory", self.memory)
        return self._memory_layout.tensors(self.memory)

    def checked_outputs(
        self, rows: int, device: torch.device, earlier: Sequence[Tensor]
    ) -> list[Tensor]:
        """`outputs()`, checked against what it gave earlier."""
        outputs, first = self.outputs(), len(self.mixture)
        check_rows("the state", outputs[first:], rows, device)
        check_like("the state", outputs[first:], earlier[first:])
        return outputs

    def replace(self, tensors: list[Tensor]) -> None:
        """Sets the tensors of `outputs() + memory_tensors()`, after the caller has moved rows."""
        assert self._state_layout is not None and self._memory_layout is not None
        first = len(self.mixture)
        second = first + self._state_layout.count
        self.mixture, self.state = tensors[:first], self._state_layout.build(tensors[first:second])
        self.memory = self._memory_layout.build(tensors[second:])

    def fork(self, tensors: list[Tensor]) -> "Rounds":
        """The same loop on `tensors`, as `replace` takes them. This one is left unchanged."""
        assert self._state_layout is not None and self._memory_layout is not None
        other = Rounds(self.step, self.policy, self.mix)
        other.set_layouts(self._state_layout, self._memory_layout)
        if self.mixture:
            other.mixture, other._mix_layout = self.mixture, self._mix_layout
        other.replace(tensors)
        return other

    def reorder(self, sources: Tensor) -> None:
        """Gathers rows before the first round, when the layouts are not yet known."""
        self.state, self.memory = tree_map_only(
            Tensor, lambda tensor: tensor[sources], (self.state, self.memory)
        )

    def result(self, outputs: Sequence[Tensor], index: Tensor) -> AdaptiveResult:
        assert self._state_layout is not None
        state = self._state_layout.build(outputs[len(self.mixture) :])
        if self.mix is None:
            # The strict export of torch 2.10 fails on an output that is a field's default.
            return AdaptiveResult(state, index, None, None)
        *sums, remainder = outputs[: len(self.mixture)]
        sums = [x.to(dtype) for x, dtype in zip(sums, self._mix_dtypes, strict=True)]
        return AdaptiveResult(state, index, self._mix_layout.build(sums), index + 1 + remainder)


def _check_returned(returned: Any) -> None:
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    if not (is_pair and isinstance(returned[1], Signals)):
        found = type(returned).__name__
        if isinstance(returned, (tuple, list)):
            found = f"({', '.join(type(item).__name__ for item in returned)})"
        raise TypeError(f"step must return (state, fastexit.Signals), got {found}")


def _add(totals: list[Tensor], values: list[Tensor], weight: Tensor) -> list[Tensor]:
    """With no totals yet, the weighted values themselves."""
    weights = torch.stack([torch.ones_like(weight), weight], 1) if totals else weight[:, None]
    sums = []
    for k, value in enumerate(values):
        shape = value.shape[0], prod(value.shape[1:])
        terms = [term.reshape(shape) for term in (*totals[k : k + 1], value)]
        sums.append(mix_states(terms, weights).view(value.shape))
    return sums
