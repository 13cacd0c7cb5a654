"""Turns the model's rounds into signals, with one row a sequence."""

from functools import partial

import fastexit as fx
import torch
from torch import Tensor

from examples.study.model import LoopedModel, State
from examples.study.tasks import Batch, Sampler

VALIDATION_SEED, TEST_SEED = 1_000_001, 1_000_002
CHUNK_ROWS = 250


def held_out(sample: Sampler, rows: int, seed: int) -> Batch:
    return sample(rows, torch.Generator().manual_seed(seed))


def observed_step(model: LoopedModel, state: State, round_index: int) -> tuple[State, fx.Signals]:
    """A round with every signal. A sequence is as unsure as its least sure token."""
    previous, state = state.hidden, model.advance(state)
    logits = model.readout(state.hidden)
    tokens = fx.readout_signals(logits, model.readout(previous))
    # A hash of the whole output, which may wrap around.
    place_values = logits.shape[-1] ** torch.arange(logits.shape[1])
    return state, fx.Signals.of(
        fx.state_change(state.hidden.flatten(1), previous.flatten(1)),
        gate_logits=model.gate(state.hidden),
        answer=(tokens.answer * place_values).sum(-1),
        confidence=tokens.confidence.amin(-1),
        margin=tokens.margin.amin(-1),
        entropy=tokens.entropy.amax(-1),
        kl=tokens.kl.amax(-1),
    )


def is_right(model: LoopedModel, hidden: Tensor, batch: Batch) -> Tensor:
    return (model.readout(hidden).argmax(-1) == batch.targets).all(-1)


def trace(model: LoopedModel, rounds: int, batch: Batch) -> fx.Recording:
    state, signals, correct = model.start(batch.tokens), [], []
    for round_index in range(rounds):
        state, seen = observed_step(model, state, round_index)
        signals.append(seen)
        correct.append(is_right(model, state.hidden, batch))
    return fx.Recording(fx.Signals.stack(signals), torch.stack(correct, -1), by=batch.difficulty)


def record(model: LoopedModel, rounds: int, data: Batch) -> fx.Recording:
    return fx.record(partial(trace, model, rounds), data.split(CHUNK_ROWS))
