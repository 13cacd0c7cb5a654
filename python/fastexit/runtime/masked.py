"""The adaptive loop with fixed shapes and no host sync, for compiling, capturing and exporting."""

import warnings

import torch
from torch import Tensor

from fastexit.runtime.rounds import AdaptiveResult, Rounds


def _is_exporting() -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    from fastexit._core.traced import is_exporting

    return bool(is_exporting())


def refuse_export(form: str) -> None:
    """Raises while exporting, since a trace would apply its example's exits to every input."""
    if _is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise ValueError(
            f"{form} cannot be exported, since its batch changes with the data: "
            'only shapes="masked" lets run_adaptive be one graph'
        )


def _round(
    rounds: Rounds,
    round_index: int,
    max_rounds: int,
    live: Tensor,
    index: Tensor,
    results: list[Tensor],
) -> tuple[Tensor, Tensor, list[Tensor]]:
    rows = live.shape[0]
    stop = rounds.run(rows, round_index, round_index + 1 == max_rounds)
    outputs = rounds.checked_outputs(rows, live.device, results)
    results = [
        torch.where(live.view(rows, *[1] * (new.dim() - 1)), new, old)
        for new, old in zip(outputs, results or outputs, strict=True)
    ]
    return live if stop is None else live & ~stop, index + live, results


def _copies(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Branches of `torch.cond` may not change or return their inputs, and must agree in strides."""
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


def _round_if_any_live(
    rounds: Rounds, round_index: int, max_rounds: int, carried: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """`carried` is live, index, the results and the memory. Finished rows rerun from their exit.

    One `cond` a round leaves `round_index` an int, where a `while_loop` would make it unknown.
    """

    def branch(live: Tensor, index: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        own = rounds.fork(list(_copies(*tensors)))
        results = list(tensors[: len(own.outputs())])
        live, index, results = _round(own, round_index, max_rounds, live, index, results)
        return _copies(live, index, *results, *own.memory_tensors())

    def skip(*tensors: Tensor) -> tuple[Tensor, ...]:
        return _copies(*tensors)

    return tuple(torch.cond(carried[0].any(), branch, skip, carried))


def run_masked(rounds: Rounds, rows: int, device: torch.device, max_rounds: int) -> AdaptiveResult:
    live = torch.ones(rows, dtype=torch.bool, device=device)
    index = torch.full((rows,), -1, device=device)
    # The first round settles the state's structure.
    live, index, results = _round(rounds, 0, max_rounds, live, index, [])
    obstacle = None
    if max_rounds > 1 and _is_exporting():
        try:
            carried = _copies(live, index, *results, *rounds.memory_tensors())
            for round_index in range(1, max_rounds):
                carried = _round_if_any_live(rounds, round_index, max_rounds, carried)
            return rounds.result(carried[2 : 2 + len(results)], carried[1])
        except Exception as error:  # A plain trace accepts steps that `torch.cond` refuses.
            obstacle = error
    for round_index in range(1, max_rounds):
        live, index, results = _round(rounds, round_index, max_rounds, live, index, results)
    if obstacle is not None:
        warnings.warn(
            "the exported loop will run every round, even when all rows have exited, because "
            "torch.cond cannot take this step. Rid it of side effects, and clone any views of one "
            f"tensor that it reads from outside the state. The cause: {obstacle}",
            stacklevel=3,
        )
    return rounds.result(results, index)
