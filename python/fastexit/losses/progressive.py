"""The progressive loss, which teaches a loop to make progress from any state that it reaches."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.autocast import without_gradients
from fastexit._core.checks import as_float, check_generator, check_group
from fastexit._core.compiling import one_graph_per_round
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import as_size
from fastexit._core.torch_internals import tree_leaves, tree_map_only

State = TypeVar("State")


def _sample_rounds(
    max_rounds: int,
    generator: torch.Generator | None,
    group: "dist.ProcessGroup | None",
    state: object,
) -> range:
    """The rounds that run with gradient after the restart."""
    device = "cpu" if generator is None else generator.device
    start = int(torch.randint(max_rounds, (), generator=generator, device=device))
    end = int(torch.randint(start + 1, max_rounds + 1, (), generator=generator, device=device))
    if dist.is_available() and dist.is_initialized():
        # Sharded weights are gathered in every call of the step, so all ranks must make as many.
        state_device = next((x.device for x in tree_leaves(state) if isinstance(x, Tensor)), None)
        bounds = torch.tensor([start, end], device=state_device)
        dist.broadcast(bounds, group=group, group_src=0)
        start, end = bounds.tolist()
    return range(start, end)


def progressive_loss(
    step: Callable[[State, int], State],
    state: State,
    loss: Callable[[State], Tensor],
    *,
    max_rounds: int,
    alpha: float = 0.5,
    generator: torch.Generator | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """(1 - alpha) * the loss after `max_rounds` rounds + alpha * the loss after a random restart.

    The restart detaches the state after n rounds, for n uniform on 0..max_rounds - 1, and runs k
    more, for k uniform on 1..max_rounds - n. It takes that state from the full unroll. n and k
    are sampled in Python, so compile `step` and not this call.

    Args:
        step: `step(state, round_index)` gives the next state, and must not change its argument.
            The whole state is detached, so let `step` hold an input that every round reads again.
        state: Any pytree, before the first round.
        loss: `loss(state)` gives the task loss.
        generator: The source of n and k.
        group: Once torch.distributed is initialized, every rank of this group (by default, of the
            world) must make the call, and all use the n and k of its first rank.

    >>> progressive_loss(lambda x, _: x / 2, torch.tensor(8.0), torch.abs, max_rounds=3, alpha=0)
    tensor(1.)
    """
    max_rounds, alpha = as_size("max_rounds", max_rounds, MAX_ROUNDS), as_float("alpha", alpha)
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be in [0, 1], got {alpha}")
    check_generator(generator)
    check_group(group)

    def run(state: State, rounds: range) -> State:
        with one_graph_per_round(max_rounds):
            for round_index in rounds:
                state = step(state, round_index)
        return state

    if alpha == 0:
        return loss(run(state, range(max_rounds)))
    restarted = _sample_rounds(max_rounds, generator, group, state)
    with without_gradients() if alpha == 1 else nullcontext():
        reached = run(state, range(restarted.start))
    # With no round before it the state keeps its graph, so that what made it trains as well.
    restart = tree_map_only(Tensor, Tensor.detach, reached) if restarted.start else reached
    progress = loss(run(restart, restarted))
    if alpha == 1:
        return progress
    return (1 - alpha) * loss(run(reached, range(restarted.start, max_rounds))) + alpha * progress
