"""`run_adaptive` and `stream_adaptive` against fixed depth, and against plain PyTorch."""

from functools import partial
from timeit import timeit
from unittest.mock import patch

import fastexit as fx
import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

from benchmarks.baselines.looping import compacting_loop, fixed_depth
from benchmarks.turns import time_in_turns
from examples.study.model import LoopedModel, State
from examples.study.objectives import OBJECTIVES
from examples.study.tasks import TASKS
from examples.study.training import train

PARITY = TASKS["parity"]
HALF = fx.policies.CdfThreshold(0.5)


@pytest.fixture(autouse=True)
def one_thread():
    """A second thread makes rounds as short as these slower, and their times erratic."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def study(request, device):
    """The trained parity model, and the threshold that is frozen on validation rows."""
    model, weights = LoopedModel(PARITY), request.config.cache.mkdir("study") / "model.safetensors"
    if weights.exists():
        load_model(model, weights)
    else:
        train(model, PARITY, OBJECTIVES["ouro"].loss, PARITY.steps, seed=0)
        save_model(model, str(weights))
    data = PARITY.sample(1024, torch.Generator().manual_seed(1))
    with torch.no_grad():
        hidden = model(data.tokens, PARITY.rounds)
        correct = (model.readout(hidden).argmax(-1) == data.targets[:, None]).all(-1)
        signals = fx.Signals(gate_logits=model.gate(hidden))
    policy = fx.calibrate(
        fx.policies.CdfThreshold, signals, correct, max_accuracy_drop=0.003, confidence=None
    )
    return model.to(device), policy


def steps_alone(step, batches, policy, rounds):
    """The steps of `run_adaptive`, on as many rows but with no bookkeeping: its bound."""
    calls, first = [], batches[0]

    def recording_step(state, round_index):
        calls.append((State(*(x[: len(state.hidden)] for x in first)), round_index))
        return step(state, round_index)

    def replay():
        for call in calls:
            step(*call)

    for batch in batches:
        fx.run_adaptive(recording_step, batch, policy, rounds)
    return replay


def loops(model, batches, policy, rounds):
    """Calls that return each batch's exit indices, or its state at fixed depth."""
    step, size = model.step, len(batches[0].hidden)
    return {
        "fastexit": lambda: [fx.run_adaptive(step, x, policy, rounds).index for x in batches],
        "fixed depth": lambda: [fixed_depth(model.advance, x, rounds) for x in batches],
        "plain PyTorch": lambda: [
            compacting_loop(step, x, policy.threshold, rounds)[1] for x in batches
        ],
        "steps alone": steps_alone(step, batches, policy, rounds),
        "streamed": lambda: [
            run.index for run in fx.stream_adaptive(step, batches, policy, rounds, batch_size=size)
        ],
    }


def compare(benchmark, device, job, calls, rounds):
    index = torch.cat(calls["fastexit"]())
    for baseline in ("plain PyTorch", "streamed"):
        # A gate within rounding of the threshold may move an exit.
        assert (torch.cat(calls[baseline]()) == index).float().mean() > 0.99
    found = time_in_turns(benchmark, device, calls, 8)
    found["fastexit"]["ideal"] = round(rounds / (index.double().mean().item() + 1), 3)
    benchmark.extra_info["jobs"] = {job: found}
    return found


def study_batches(model, rows, size):
    tokens = PARITY.sample(rows, torch.Generator().manual_seed(2)).tokens
    return [model.start(part.to(model.embedding.weight.device)) for part in tokens.split(size)]


@pytest.mark.parametrize("size, rows", [(1, 48), (32, 384), (1024, 1024)])
@torch.no_grad()
def test_small_study(benchmark, device, study, size, rows):
    model, policy = study
    job, batches = f"small study | {rows} rows, batch {size}", study_batches(model, rows, size)
    compare(benchmark, device, job, loops(model, batches, policy, PARITY.rounds), PARITY.rounds)


@torch.no_grad()
def test_direct_launch(benchmark, device, study):
    """What the small study gains when a gate policy's step launches its kernel without the op."""
    model, policy = study
    ours = loops(model, study_batches(model, 48, 1), policy, PARITY.rounds)["fastexit"]
    through_op = patch("fastexit.ops.gate_round.is_compiling", lambda: True)(ours)
    assert torch.cat(ours()).equal(torch.cat(through_op()))
    found = time_in_turns(benchmark, device, {"fastexit": ours, "through the op": through_op}, 16)
    benchmark.extra_info["jobs"] = {"direct launch | the gate, batch 1": found}


@torch.no_grad()
def test_best_batch_size(benchmark, device, study):
    model, policy = study
    by_size = {
        size: loops(model, study_batches(model, 1024, size), policy, PARITY.rounds)
        for size in (128, 256, 512, 1024)
    }

    def best_size(name):
        trials = [(timeit(by_size[size][name], number=1), size) for size in [*by_size] * 3]
        return min(trials)[1]

    sizes = {name: best_size(name) for name in by_size[1024]}
    calls = {name: by_size[size][name] for name, size in sizes.items()}
    job = "small study | 1024 rows, each at its best batch"
    for name, figures in compare(benchmark, device, job, calls, PARITY.rounds).items():
        figures["batch"] = sizes[name]


class Countdown(nn.Module):
    """An MLP on each token. `embedded` holds the index at which a row's gate opens."""

    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def advance(self, state):
        return State(state.hidden + self.mlp(state.hidden), state.embedded)

    def step(self, state, round_index):
        gates = (state.embedded == round_index).float()
        return self.advance(state), fx.Signals(gate_logits=gates * 40 - 20)


LONG_ROUNDS = {
    "batch 1, 128 tokens of 256": (1, 8, 128, 256),
    "batch 8, 64 tokens of 128": (8, 4, 64, 128),
    "batch 32, 16 tokens of 128": (32, 4, 16, 128),
    "batch 32, 64 tokens of 256": (32, 1, 64, 256),
    "batch 8, 1 token of 1024": (8, 4, 1, 1024),
}


@pytest.mark.parametrize("name", LONG_ROUNDS)
@torch.no_grad()
def test_long_rounds(benchmark, device, name):
    size, count, tokens, width = LONG_ROUNDS[name]
    exits = (torch.randperm(size * count, device=device) % 8).split(size)
    batches = [State(torch.randn(size, tokens, width, device=device), part) for part in exits]
    calls = loops(Countdown(width).to(device), batches, HALF, 8)
    compare(benchmark, device, f"long rounds | {count} x {name}", calls, 8)


@pytest.mark.parametrize("rows", [1, 32, 1024])
@torch.no_grad()
def test_bookkeeping(benchmark, device, rows):
    """A step that costs nothing, and exits spread evenly over 12 rounds."""
    exits = (torch.randperm(rows, device=device) + 5) % 12
    signals = [
        fx.Signals(gate_logits=(exits[exits >= k] == k).float() * 40 - 20) for k in range(12)
    ]
    state = State(*torch.randn(2, rows, 64, device=device))

    def step(state, round_index):
        return state, signals[round_index]

    ours = partial(fx.run_adaptive, step, state, HALF, 12)
    plain = partial(compacting_loop, step, state, HALF.threshold, 12)
    for final, index in ((ours().state, ours().index), plain()):
        assert index.equal(exits) and final.hidden.equal(state.hidden)
    found = time_in_turns(benchmark, device, {"fastexit": ours, "plain PyTorch": plain}, 300)
    benchmark.extra_info["jobs"] = {f"bookkeeping | batch {rows}": found}
