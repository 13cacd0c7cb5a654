"""The state ops in `torch.ops.fastexit`.

`states` holds one [..., rounds, hidden] tensor when `stacked`, and otherwise a [..., hidden] tensor
a round. Weights are [..., rounds] and an index is [...], with no broadcasting.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from fastexit._core.states import States
from fastexit.ops import state_kernels as kernels
from fastexit.ops.registry import Implementation, define_op
from fastexit.reference import states as reference

STATES_SCHEMA = "Tensor[] states, bool stacked"

mix_states_backward = define_op(
    f"mix_states_backward({STATES_SCHEMA}, Tensor weights, Tensor grad, bool interpolate, "
    "bool for_states, bool for_weights) -> Tensor[]",
    native=kernels.run_mix_backward,
    fake=kernels.allocate_mix_gradients,
)
select_states_backward = define_op(
    "select_states_backward(Tensor grad, Tensor index, SymInt rounds, bool stacked, "
    "bool rounds_first) -> Tensor[]",
    native=kernels.run_select_backward,
    fake=kernels.allocate_select_gradients,
)


def _inner_axes(states: list[Tensor], stacked: bool, *_: object) -> int:
    return 2 if stacked else 1


def _define_mix(name: str, interpolate: bool) -> Implementation:
    def run_reference(states: list[Tensor], stacked: bool, weights: Tensor) -> Tensor:
        return reference.mix(States(states, stacked), weights, interpolate)

    def backward(
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
        states: list[Tensor],
        stacked: bool,
        weights: Tensor,
    ) -> list[Tensor | None]:
        for_states = any(wanted[:-1])
        results: list[Tensor | None] = mix_states_backward(
            states, stacked, weights, grads[0], interpolate, for_states, wanted[-1]
        )
        return results if for_states else [*[None] * len(states), *results]

    return define_op(
        f"{name}({STATES_SCHEMA}, Tensor weights) -> Tensor",
        native=partial(kernels.run_mix, interpolate=interpolate),
        fake=kernels.allocate_mix,
        reference=run_reference,
        backward=backward,
        inner_axes=_inner_axes,
    )


def _select_reference(states: list[Tensor], stacked: bool, index: Tensor, validate: bool) -> Tensor:
    return reference.select(States(states, stacked), index, validate)


def _select_backward(
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
    tensors: list[Tensor],
    stacked: bool,
    index: Tensor,
    validate: bool,
) -> list[Tensor]:
    # The states stay out of the call, so that a compiled graph need not keep them.
    states = States(tensors, stacked)
    results: list[Tensor] = select_states_backward(
        grads[0], index, states.rounds, stacked, kernels.has_rounds_first(states)
    )
    return results


mix_states = _define_mix("mix_states", interpolate=False)
interpolate_states = _define_mix("interpolate_states", interpolate=True)
select_states = define_op(
    f"select_states({STATES_SCHEMA}, Tensor index, bool validate) -> Tensor",
    native=kernels.run_select,
    fake=kernels.allocate_selected,
    reference=_select_reference,
    backward=_select_backward,
    inner_axes=_inner_axes,
)
