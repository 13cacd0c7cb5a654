"""A round that a row did not run is unknown, and never wrong."""

import json
from dataclasses import replace
from functools import cache
from math import nan
from pathlib import Path

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from fastexit.models import LoopedDecoder
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

TEXT = b"The loop runs again, until the gate says that the answer will not change. "
IDS = torch.tensor([*TEXT * 2]).view(2, -1)
MASK = torch.arange(len(TEXT) - 1) < torch.tensor([[99], [50]])
EARLY = p.CdfThreshold(0.5)
REFUSAL = "never ran.*Record at full depth.*once for each policy"


@cache
def model():
    return LoopedDecoder.from_pretrained(Path(__file__).parents[1] / "data" / "trained-lm")


@torch.no_grad()
def recorded(policy, cache_rule="copy_exit"):
    run = model().trajectory(IDS[:, :-1], MASK, policy=policy, cache_rule=cache_rule)
    targets = IDS[:, 1:, None].expand_as(run.gate_logits)
    loss = cross_entropy(run.logits.movedim(-1, 1), targets, reduction="none")
    return run, fx.Recording(run.signals, run.signals.answer == targets, MASK, loss)


def at_exit(values, run):
    return values[MASK].gather(1, run.index[MASK][:, None]).double().mean().item()


@pytest.mark.parametrize("cache_rule", ["copy_exit", "skip", "share_first"])
@pytest.mark.parametrize("policy", [p.CdfThreshold(0.3), p.Patience(1), p.FixedDepth(2)], ids=str)
def test_the_policy_that_made_the_recording_is_scored(policy, cache_rule):
    run, rows = recorded(policy, cache_rule)
    report = fx.evaluate(policy, rows, by=IDS[:, :1])
    assert report.accuracy == at_exit(rows.correct, run) > 0.1
    assert report.loss == pytest.approx(at_exit(rows.loss, run))
    assert report.incomplete_rows == (run.index[MASK] < 3).sum() > 0
    assert list(report.intervals) == ["accuracy", "loss", "mean_rounds"]
    left_out = "oracle_accuracy oracle_gap final_accuracy never_right right_then_wrong "
    left_out += "stopped_early diagnosis final_loss oracle_loss"
    assert {getattr(report, name) for name in left_out.split()} == {None}
    known = int(run.index[MASK].min()) + 1
    for each in (report.round_accuracy, report.round_loss):
        assert [x is not None for x in each] == [k < known for k in range(4)]
    assert "Record at full depth" in str(report) and "no errors" not in str(report)
    json.dumps(report.to_dict(), allow_nan=False)
    assert fx.evaluate(None, rows).loss == pytest.approx(report.loss)
    assert "rounds" in str(fx.compare(policy, p.FixedDepth(1), rows))


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: fx.evaluate(p.FixedDepth(4), rows),
        lambda rows: fx.evaluate(p.CdfThreshold(0.99), rows),
        lambda rows: fx.evaluate(p.Patience(1), rows),  # It would stop at the marks, which repeat.
        lambda rows: fx.evaluate(p.MostConfident(), rows),
        lambda rows: fx.evaluate(p.Sampled(), rows),
        lambda rows: fx.compare(EARLY, p.FixedDepth(4), rows),
        lambda rows: fx.sweep(p.CdfThreshold, rows, thresholds=[0.5]),
        lambda rows: fx.calibrate(p.EntropyBelow, rows, max_accuracy_drop=0.01, confidence=None),
        lambda rows: fx.calibrate(p.FixedDepth, rows, max_loss_increase=0.01, confidence=None),
    ],
)
def test_whatever_would_read_one_is_refused(call):
    with pytest.raises(ValueError, match=REFUSAL):
        call(recorded(EARLY)[1])
    call(recorded(None, "share_first")[1])
    call(recorded(EARLY, "full")[1])


def test_a_sampled_policy_is_scored_on_the_draws_that_made_the_recording():
    def sampled():
        return p.Sampled(generator=torch.Generator().manual_seed(3))

    run, rows = recorded(sampled())
    assert fx.evaluate(sampled(), rows).accuracy == at_exit(rows.correct, run)
    with pytest.raises(ValueError, match="pass None as the policy"):
        fx.evaluate(p.Sampled(), rows)


@pytest.mark.parametrize(
    "choose",
    [
        lambda run: fx.Signals(gate_logits=run.gate_logits),
        lambda run: fx.Signals(kl=run.signals.kl.half()),
        lambda run: fx.Signals(answer=run.signals.answer),
        lambda run: fx.Signals(score=-run.signals.kl),
        lambda run: fx.Signals.of(run.signals, score=run.signals.kl.nan_to_num()),
        lambda run: fx.Signals(answer=run.signals.answer, score=run.signals.kl.nan_to_num()),
        lambda run: fx.Signals.of(fx.readout_signals(run.logits)),
    ],
)
def test_any_signals_from_a_trajectory_show_it(choose):
    run, rows = recorded(EARLY)
    rows = fx.record(
        lambda part: fx.Recording(choose(run)[part], rows.correct[part], MASK[part]), [0, 1]
    )
    assert fx.evaluate(None, rows).mean_rounds == (run.index[MASK] + 1).double().mean()


@pytest.mark.parametrize("policy", [None, EARLY], ids=str)
def test_a_language_model_is_recorded_without_its_logits(policy, tmp_path):
    def trace(documents):
        ids, mask = IDS[documents], MASK[documents]
        options = {"policy": policy, "cache_rule": "copy_exit", "logits": False}
        run = model().trajectory(ids[:, :-1], mask, **options)
        read = fx.linear_readout(run.states, model().lm_head.weight, ids[:, 1:])
        correct = read.signals.answer == ids[:, 1:, None]
        signals = fx.Signals.of(read.signals, gate_logits=run.gate_logits)
        return fx.Recording(signals, correct, mask, read.loss, documents[:, None])

    fx.record(trace, torch.arange(2).split(1)).save(tmp_path / "run")
    report = fx.evaluate(policy, fx.Recording.load(tmp_path / "run"))
    wanted = fx.evaluate(policy, recorded(policy)[1])
    for name in ("accuracy", "loss", "oracle_loss", "mean_rounds", "incomplete_rows"):
        assert getattr(report, name) == pytest.approx(getattr(wanted, name))
    assert report.clusters == wanted.clusters == 2


@pytest.mark.parametrize("cache_rule", [None, "copy_exit"])
def test_a_file_of_version_1(cache_rule, tmp_path):
    run, rows = recorded(EARLY)
    tensors = {name: x.contiguous() for name, x in vars(run.signals).items() if x is not None}
    header = {"format": "fastexit.recording", "version": 1, "cache_rule": cache_rule}
    labels = {"correct": rows.correct.contiguous(), "mask": MASK}
    save_file(tensors | labels, tmp_path / "run", {"fastexit": json.dumps(header)})
    loaded = fx.Recording.load(tmp_path / "run")
    assert fx.evaluate(EARLY, loaded).accuracy == at_exit(rows.correct, run)
    with pytest.raises(ValueError, match=REFUSAL):
        fx.evaluate(p.FixedDepth(4), loaded)


@pytest.mark.parametrize(
    "fields, options",
    [
        ({"kl": [[nan, 1, 1]]}, {}),
        ({"entropy": [[1, nan, 1], [1, 1, nan]]}, {}),  # One row comes back, so NaN is no mark.
        ({"entropy": [[nan, nan, nan]]}, {}),
        ({"entropy": [[1, 1, nan]], "margin": [[1.0, 1, 1]]}, {}),
        ({"entropy": [[1, 1, nan]], "answer": [[4, 4, 4]]}, {}),
        ({"answer": [[1, 1, -1], [-1, -1, -1]]}, {}),
        ({"entropy": [[1, 1, nan]]}, {"cache_rule": "full"}),
        ({"entropy": [[1, 1, nan]]}, {"rounds_run": 3}),
    ],
)
def test_values_that_are_no_marks(fields, options):
    signals = fx.Signals(**{name: torch.tensor(values) for name, values in fields.items()})
    correct = torch.ones(len(next(iter(fields.values()))), 3)
    assert fx.evaluate(p.FixedDepth(3), fx.Recording(signals, correct, **options)).accuracy == 1


def test_a_loop_of_ones_own_says_how_many_ran(device, tmp_path):
    signals = fx.Signals(entropy=torch.tensor([[0.0, 0, 0], [1, 1, 0]], device=device))
    correct = torch.tensor([[1, nan, nan], [0, 0, 1]], device=device)
    rows = fx.Recording(
        signals, correct, loss=correct, rounds_run=torch.tensor([1, 3], device=device)
    )
    rows.save(tmp_path / "run")
    rows = fx.Recording.load(tmp_path / "run")
    assert fx.evaluate(p.EntropyBelow(1), rows).round_loss == (0.5, None, None)
    with pytest.raises(ValueError, match=r"in 1 of 2 rows"):
        fx.evaluate(p.FixedDepth(2), rows)
    assert fx.evaluate(p.FixedDepth(3), rows, mask=torch.tensor([0, 1])).oracle_accuracy == 1
    with pytest.raises(ValueError, match="from 1 to 3, an exit's index plus 1, got 0 at"):
        replace(rows, rounds_run=torch.tensor([0, 2]))
    with pytest.raises(TypeError, match=r"rounds_run must have.*got torch\.bool"):
        replace(rows, rounds_run=torch.tensor([True, True]))
