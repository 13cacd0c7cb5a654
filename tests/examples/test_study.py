"""The study's tasks, objectives and scripts, on a few steps."""

import json
from dataclasses import replace

import fastexit as fx
import pytest
import torch
import torch.distributed as dist

from examples.study import __main__ as single
from examples.study.distributed import study
from examples.study.model import LoopedModel
from examples.study.objectives import OBJECTIVES
from examples.study.observing import is_right, record
from examples.study.slots import train_in_slots
from examples.study.summary import length_table, summarize
from examples.study.tasks import PADDING, RESET, TASKS, Batch, sample_parity
from examples.study.training import train
from tests.ranks import run_on_ranks


def test_parity_targets():
    batch = TASKS["parity"].sample(50, None)
    for tokens, targets in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True):
        parity = 0
        for token, target in zip(tokens, targets, strict=True):
            parity = 0 if token == RESET else parity ^ token
            assert target == parity


@pytest.mark.parametrize(("name", "lengths"), [("sample", (2, 12)), ("sample_longer", (13, 48))])
def test_unique_set_targets(name, lengths):
    batch = getattr(TASKS["unique-set"], name)(300, torch.Generator().manual_seed(0))
    assert batch.difficulty.equal((batch.tokens != PADDING).sum(1))
    assert batch.difficulty.aminmax() == lengths
    for tokens, targets in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True):
        distinct = [token for token in dict.fromkeys(tokens) if token != PADDING]
        assert targets == distinct + [PADDING] * (len(tokens) - len(distinct))


@pytest.mark.parametrize("name", [name for name, x in OBJECTIVES.items() if x.loss])
def test_each_objective_learns(name):
    task = replace(TASKS["unique-set"], rounds=3, batch_rows=16)
    model, batch, objective = LoopedModel(task), task.sample(200, None), OBJECTIVES[name]
    loss = objective.gate_loss or objective.loss
    before = {key: value.clone() for key, value in model.state_dict().items()}
    first = loss(model, batch, task.rounds)
    train(model, task, loss, 25, 0)
    assert loss(model, batch, task.rounds) < 0.85 * first
    changed = {k.split(".")[0] for k, x in model.state_dict().items() if not x.equal(before[k])}
    body = {"embedding", "block", "readout"}
    assert changed == {"ouro-gate": {"gate"}, "progressive": body}.get(name, body | {"gate"})


def test_a_halt_head_saves_rounds_in_training_and_then_at_evaluation():
    def sample(rows, generator):
        tokens, targets, period = sample_parity(rows, generator)
        return Batch(tokens[:, :5], targets[:, :5], period)

    task = replace(TASKS["parity"], sample=sample, rounds=4)
    model, data, rows_run = LoopedModel(task), sample(200, None), []
    model.block.register_forward_hook(lambda _, __, hidden: rows_run.append(len(hidden)))
    train_in_slots(model, task, 150, 0, halts=True)
    assert sum(rows_run) < 0.75 * 150 * task.batch_rows * task.rounds
    recording = record(model, task.rounds, data)
    policy = fx.calibrate(fx.policies.GateAbove, recording, max_mean_rounds=3)
    with torch.no_grad():
        run = fx.run_adaptive(model.step, model.start(data.tokens), policy, task.rounds)
    assert run.index.equal(policy.decide(recording.signals)) and run.index.float().mean() <= 2
    assert is_right(model, run.state.hidden, data).float().mean() > 0.9


def test_the_policy_that_runs_live_is_the_one_that_was_scored(tmp_path):
    pytest.importorskip("matplotlib")
    single.main(["--task=unique-set", "--steps=40", "--rows=60", f"--output={tmp_path}"])
    folder = tmp_path / "unique-set-ouro-0"
    report = fx.evaluate(
        fx.policies.load(folder / "policy.json"), fx.Recording.load(folder / "test.safetensors")
    )
    live = json.loads((folder / "findings.json").read_text())["live"]
    assert live == pytest.approx({"accuracy": report.accuracy, "mean_rounds": report.mean_rounds})
    assert f"| {report.mean_rounds:.2f} " in summarize(tmp_path)


def test_a_band_of_lengths_weighs_each_by_its_rows():
    def report(rows, accuracy):
        figures = {"accuracy": accuracy, "oracle_accuracy": 1, "round_accuracy": [0, accuracy / 2]}
        return {"rows": rows, "mean_rounds": rows, **figures}

    trained = {"round_accuracy": [0, 0], "by": {"2": report(1, 1.0), "4": report(3, 0.6)}}
    run = {"policies": [None, trained], "longer": {"by": {"13": report(2, 0.5)}}}
    cells = [line.replace(" ", "") for line in length_table([run]).splitlines()[2:]]
    assert cells == ["|2to4|70.0|100.0|35.0|2.5|", "|13to13|50.0|100.0|25.0|2.0|"]


def small_study(rank):
    options = single.parse_options(["--task=unique-set", "--steps=40", "--rows=101"])
    policy, comparison = study(options, None if rank is None else dist.group.WORLD)
    return policy.threshold, comparison.policy


def test_two_ranks_match_one_process():
    first, second = run_on_ranks(small_study)
    threshold, report = small_study(None)
    assert first == second and first[1].rows == 101
    # The two halves of a gradient are summed in another order, so the weights differ by rounding.
    assert first[0] == pytest.approx(threshold, rel=0.02)
    assert first[1].round_accuracy == pytest.approx(report.round_accuracy, abs=0.02)
    assert report.oracle_accuracy > 0 and not torch.distributed.is_initialized()
