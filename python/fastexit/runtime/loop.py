"""The adaptive loop: a step runs on unfinished rows only."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from fastexit._core.checks import as_float, check_group
from fastexit._core.compiling import one_graph_per_round
from fastexit._core.torch_internals import explain_graph_break
from fastexit.runtime.arguments import Shapes, as_rounds, as_sizes, fitting_size
from fastexit.runtime.batch import Batch
from fastexit.runtime.layout import Layout, count_rows
from fastexit.runtime.masked import refuse_export, run_masked
from fastexit.runtime.ranks import Ranks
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

    While the loop runs, torch.compile treats every int as a constant, and its recompile limits are
    multiplied by `max_rounds`. So `torch.compile(step, dynamic=False)` with `shapes=[8, 16, 32]`
    makes up to 96 graphs for 32 rounds if `step` reads `round_index`, and 3 if it does not. Pass
    the index, or any other int that changes, as a tensor to avoid that.

    An exported loop skips rounds only if `step` has no side effects, and does not read two views of
    one tensor from outside its state. Export any other step with gradients on and `strict=False`.
    The export then warns, and the program runs every round.

    Args:
        step: `step(state, round_index)` returns the next state and the `Signals` of this round,
            each field [rows]. It must treat rows independently. `round_index` is an int.
        state: A pytree of tensors with rows first. Anything that differs by row belongs in it.
        policy: Any live policy.
        max_rounds: Rows that have not stopped by then exit there.
        mix: With `policies.Act`, a function of the state to sum under ACT's weights.
        group: The ranks that call `step` until all of them are done, so `step` must accept zero
            rows. By default, those that share an FSDP2 module which `step` calls, from the first
            round on.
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
    rows, device = count_rows("state", Layout("state", state).tensors(state))
    rounds.state, rounds.memory = state, rounds.policy.start(rows, device)
    check_group(group)
    if shapes == "masked":
        with one_graph_per_round(max_rounds):
            return run_masked(rounds, rows, device, max_rounds)

    batch = Batch(rounds, rows, device)
    if sizes and rows and (size := fitting_size(sizes, rows)) > rows:
        batch.pad(size)
    with one_graph_per_round(max_rounds), Ranks(step, group) as ranks:
        for round_index in count():
            stop = rounds.run(batch.size, round_index, round_index + 1 >= max_rounds)
            left = batch.live - batch.count_exits(stop)
            if not ranks.any(left > 0, device):
                break
            if left < batch.live:
                size = _next_size(batch.size, left, sizes, max_idle)
                batch.retire(stop, size, round_index)
    return batch.finish(round_index)


def _next_size(size: int, live: int, sizes: Sequence[int], max_idle: float) -> int:
    if size - live <= max_idle * size:
        return size
    return fitting_size(sizes, live) if sizes else live
