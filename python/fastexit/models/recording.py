"""`LoopedModel.record`: the signals and outcomes of each predicted token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastexit._core.autocast import without_autocast, without_gradients
from fastexit._core.signals import Signals, present
from fastexit.engine.scales import rows_share_a_scale
from fastexit.evaluation.clusters import as_local
from fastexit.evaluation.recording import Recording
from fastexit.looped.documents import IGNORED
from fastexit.looped.loop import Loop
from fastexit.looped.stages import in_eval_mode
from fastexit.models.head import read_out
from fastexit.ops.sharding import is_dtensor

# Rows go through the model in groups of about this many tokens, which bounds the activations.
_TOKENS = 2048


@without_gradients()
def record_tokens(
    model: Any,
    loop: Loop,
    ids: Tensor,
    inputs: Mapping[str, Tensor | None],
    targets: Tensor,
    documents: Tensor,
) -> Recording:
    """`ids`, `targets`, `documents` and each of `inputs` are [batch, tokens]."""
    policy = loop.policy if loop.rule.exits_change_others else None
    options = {"policy": policy, "cache_rule": loop.rule.name, "max_rounds": loop.rounds}
    # With sharded weights every rank must make the same number of calls.
    is_sharded = any(map(is_dtensor, model.parameters()))
    step = max(len(ids) if is_sharded else _TOKENS // max(ids.shape[1], 1), 1)
    given = {name: x.expand_as(ids) for name, x in inputs.items() if x is not None}
    parts = []
    with in_eval_mode(model.modules()):
        if not is_sharded and rows_share_a_scale(model, model.device):
            step = 1  # Other rows would change this one's results.
        for start in range(0, max(len(ids), 1), step):
            rows = slice(start, start + step)
            own = {name: x[rows] for name, x in given.items()}
            run = model(ids[rows], logits=False, **own, **options)
            parts.append(_read(model.lm_head, run, targets[rows]))
    with without_autocast(ids):
        found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    loss, rounds_run = found.pop("loss"), found.pop("index").clamp(min=0) + 1
    return Recording(
        Signals(**found),
        correct=found["answer"] == targets[..., None],
        mask=targets != IGNORED,
        loss=loss,
        cluster=as_local(documents.expand_as(ids)),
        cache_rule=loop.rule.name,
        rounds_run=None if policy is None else rounds_run,
        policy=policy,
    )


def _read(head: nn.Module, run: Any, targets: Tensor) -> dict[str, Tensor]:
    counts = targets != IGNORED
    read = read_out(head, run.states[counts], targets[counts])
    found = {"loss": read.loss, **present(Signals.of(read.signals))}
    with without_autocast(targets):
        spread = {
            name: x.new_zeros(*counts.shape, x.shape[-1]).index_put((counts,), x)
            for name, x in found.items()
            if x is not None
        }
    # The signals that the policy saw take precedence, so that it decides alike on the recording.
    return spread | present(run.signals) | {"index": run.index}
