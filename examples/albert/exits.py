"""When to stop: the signals of a round, the gate that makes one of them, and the live loop."""

import fastexit as fx
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from examples.albert.model import Classifier, State
from examples.albert.sentences import Batch, Sentence, batches

GATE_WIDTH, GATE_STEPS, GATE_ROWS, GATE_RATE = 32, 600, 128, 3e-3
ROUND_COST, ENTROPY_WEIGHT = 0.02, 0.01


def new_gate(model: Classifier) -> nn.Module:
    """One layer is too few: a sentence may be sure of either label."""
    features = nn.Linear(model.head.in_features, GATE_WIDTH)
    return nn.Sequential(features, nn.ReLU(), nn.Linear(GATE_WIDTH, 1), nn.Flatten(-2))


@torch.no_grad()
def encode(model: Classifier, sentences: list[Sentence]) -> dict[str, Tensor]:
    """All that the gate and the policies need of the frozen model, in order of length."""
    parts = batches(sentences, 32)
    return {
        "pooled": torch.cat([model(batch) for batch in tqdm(parts, "encoding", leave=False)]),
        "labels": torch.cat([batch.labels for batch in parts]),
    }


def train_gate(model: Classifier, pooled: Tensor, labels: Tensor) -> nn.Module:
    with torch.no_grad():
        losses = model.losses(pooled, labels)
    gate = new_gate(model)
    optimizer = torch.optim.AdamW(gate.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, GATE_RATE, GATE_STEPS)
    for rows in torch.randint(len(labels), (GATE_STEPS, GATE_ROWS)):
        optimizer.zero_grad()
        fx.losses.expected_loss(
            losses[rows],
            logits=gate(pooled[rows]),
            round_cost=ROUND_COST,
            exit_entropy_weight=ENTROPY_WEIGHT,
        ).backward()
        optimizer.step()
        schedule.step()
    return gate


def readout(model: Classifier, pooled: Tensor) -> dict[str, Tensor]:
    signals = fx.readout_signals(model.head(pooled))
    return {"answer": signals.answer, "entropy": signals.entropy}


@torch.no_grad()
def record(model: Classifier, gate: nn.Module, pooled: Tensor, labels: Tensor) -> fx.Recording:
    signals = fx.Signals(gate_logits=gate(pooled), **readout(model, pooled))
    return fx.Recording(signals, signals.answer == labels[:, None])


@torch.inference_mode()
def classify(
    model: Classifier, gate: nn.Module, policy: fx.policies.Policy, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Each sentence's answer and its rounds. Fixed depth is a bare loop, with no signals."""

    def step(state: State, round_index: int) -> tuple[State, fx.Signals]:
        state = model.advance(state)
        if "gate" in policy.needs:
            return state, fx.Signals(gate_logits=gate(state.pooled()))
        return state, fx.Signals(**readout(model, state.pooled()))

    state = model.start(batch)
    if isinstance(policy, fx.policies.FixedDepth):
        for _ in range(policy.rounds):
            state = model.advance(state)
        rounds = torch.full_like(batch.labels, policy.rounds)
    else:
        run = fx.run_adaptive(step, state, policy, model.rounds)
        state, rounds = run.state, run.index + 1
    return model.head(state.pooled()).argmax(-1), rounds
