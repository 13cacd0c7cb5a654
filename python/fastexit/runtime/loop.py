"""The adaptive loop: a step runs on unfinished rows only."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.checks import as_float
from fastexit._core.torch_internals import explain_graph_break
from fastexit.runtime.arguments import Shapes, as_rounds, as_sizes, fitting_size
from fastexit.runtime.batch import Batch
from fastexit.runtime.layout import Layout, count_rows
from fastexit.runtime.masked import refuse_export, run_masked
from fastexit.runtime.rounds import AdaptiveResult, Mix, Rounds, Step


def run_adaptive(
    step: Step,
    state: Any,
    policy: object,
    max_rounds: int,
    mix: Mix | None = None,
    group: "dist.ProcessGroup | None" = None,
    *,
    shapes: Shapes = "compact",
    max_idle: float = 0.0,
) -> AdaptiveResult:
    """Loops `step` until `policy` stops each row, as if selecting from a full unroll.

    Args:
        step: `step(state, round_index)` returns the next state and the `Signals` of this round,
            each field [rows]. It must treat rows independently. `round_index` is an int that
            torch.compile takes as a variable.
        state: A pytree of tensors with rows first. Anything that differs by row belongs in it.
        policy: Any live policy.
        max_rounds: Rows that have not stopped by then exit there.
        mix: With `policies.Act`, a function of the state to sum under ACT's weights.
        group: Every rank calls `step` until all are done, so `step` must accept zero rows.
        shapes: "compact" drops finished rows. A list of batch sizes pads to the smallest that
            fits, for a compiled or captured `step`. "masked" runs every round on every row with
            no host sync, so that the whole call can be compiled or captured. It alone can be
            exported, and then skips the rounds after the last row's exit.
        max_idle: The share of the batch that may be finished rows before they are dropped, for a
            state that costs more to move than to step.

    >>> from fastexit import Signals, policies
    >>> def halve(x, round_index):
    ...     return x / 2, Signals(entropy=x / 2)
    >>> run = run_adaptive(halve, torch.tensor([1.0, 64.0, 3.0]), policies.EntropyBelow(1), 4)
    >>> run.state, run.index
    (tensor([0.5000, 4.0000, 0.7500]), tensor([0, 3, 1]))
    """
    max_rounds, sizes = as_rounds("max_rounds", max_rounds), as_sizes(shapes)
    if shapes != "masked" and max_rounds != 1:
        refuse_export("run_adaptive with these shapes")
    if torch.compiler.is_dynamo_compiling() and shapes != "masked":
        explain_graph_break('only shapes="masked" lets run_adaptive be one graph')
        eagerly: Callable[..., AdaptiveResult] = torch.compiler.disable(run_adaptive)
        return eagerly(
            step, state, policy, max_rounds, mix, group, shapes=shapes, max_idle=max_idle
        )
    rounds = Rounds(step, policy, mix)
    if not 0 <= as_float("max_idle", max_idle) <= 1:
        raise ValueError(f"max_idle must be in [0, 1], got {max_idle}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, got {type(group).__name__}")
    rows, device = count_rows("state", Layout("state", state).tensors(state))
    rounds.state, rounds.memory = state, rounds.policy.start(rows, device)
    if shapes == "masked":
        return run_masked(rounds, rows, device, max_rounds)

    rounds.own_memory()
    batch = Batch(rounds, rows, device)
    if sizes and rows and (size := fitting_size(sizes, rows)) > rows:
        batch.pad(size)
    for round_index in count():
        stop = rounds.run(batch.size, round_index, round_index + 1 >= max_rounds)
        if group is not None:
            exits, goes_on = _count_with_ranks(batch, stop, device, group)
        else:
            exits = batch.live if stop is None else batch.count_exits(stop)
            goes_on = exits < batch.live
        if not goes_on:
            break
        if exits:
            size = batch.live - exits
            if sizes or max_idle:
                size = _next_size(batch.size, size, sizes, max_idle)
            batch.retire(stop, exits, size, round_index)
    return batch.finish(round_index)


def _next_size(size: int, live: int, sizes: Sequence[int], max_idle: float) -> int:
    if size - live <= max_idle * size:
        return size
    return fitting_size(sizes, live) if sizes else live


def _count_with_ranks(
    batch: Batch, stop: Tensor | None, device: torch.device, group: "dist.ProcessGroup"
) -> tuple[int, bool]:
    """This rank's exits, and whether any rank has a row left, in one host sync."""
    exits = (
        torch.full((), batch.live, device=device) if stop is None else batch.among_live(stop).sum()
    )
    left = batch.live - exits
    dist.all_reduce(left, group=group)
    own, everywhere = torch.stack([exits, left]).tolist()
    return own, everywhere > 0
