"""A real-valued loss, beside or in place of `correct`."""

from dataclasses import replace
from math import inf, nan

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from pytest import approx

from tests.evaluation.rows import EXAMPLE, EXAMPLE_CORRECT, hard_rows

LOSS = torch.tensor([[4.0, 1.0, 2.0, 3.0]])


def with_loss(rows, dtype=torch.float32):
    """Later rounds are better on the whole. The score is any real number."""
    shape, device = rows.correct.shape, rows.correct.device
    loss = 4 * torch.randn(shape, device=device) - torch.arange(shape[1], device=device)
    signals = fx.Signals.of(rows.signals, score=1e3 * (rows.signals.kl - rows.signals.margin))
    return replace(rows, signals=signals, loss=loss.to(dtype))


def test_the_worked_example(device):
    rows = fx.Recording(EXAMPLE.to(device), loss=LOSS.to(device))
    report = fx.evaluate(p.CdfThreshold(0.8), rows)
    assert (report.loss, report.final_loss, report.oracle_loss) == (2, 3, 1)
    assert report.round_loss == (4, 1, 2, 3) and report.intervals["loss"] == (-inf, inf)
    assert report.accuracy is None and report.diagnosis is None
    assert "accuracy" not in str(report) and "oracle loss" in str(report)
    assert fx.evaluate(p.Sampled(), rows).loss == approx(0.8 + 0.4 + 0.6 + 0.3)
    result = fx.compare(p.FixedDepth(2), p.FixedDepth(4), rows)
    assert (result.loss_difference, result.accuracy_difference) == (-2, None)
    assert "-2.0000" in str(result)
    curve = fx.sweep(p.CdfThreshold, rows)
    assert curve.loss.tolist() == [3, 2, 1, 4] and curve.accuracy is None


def test_a_loss_changes_no_other_figure():
    rows = with_loss(hard_rows(60))
    both, alone = (fx.evaluate(p.Act(), x).to_dict() for x in (rows, replace(rows, loss=None)))
    assert alone.pop("intervals").items() < both.pop("intervals").items()
    assert {name for name in both if both[name] != alone[name]} == {
        f"{prefix}loss" for prefix in ("", "final_", "oracle_", "round_")
    }


def test_an_offset_moves_an_interval_and_no_more():
    rows = with_loss(hard_rows(60), torch.float64)
    near, far = (fx.evaluate(p.Act(), replace(rows, loss=rows.loss + x)) for x in (0, 1e9))
    assert [end - 1e9 for end in far.intervals["loss"]] == approx(near.intervals["loss"], abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
@pytest.mark.parametrize("kind", [p.CdfThreshold, p.KlBelow, p.ScoreAtLeast, p.Patience])
def test_every_point_of_a_sweep_is_the_policys_own(kind, dtype, device):
    rows = with_loss(hard_rows(30, device=device), dtype)
    curve = fx.sweep(kind, rows)
    exits = [curve.policy(k).decide(rows.signals)[:, None] for k in range(len(curve))]
    for found, values in ((curve.loss, rows.loss), (curve.accuracy, rows.correct)):
        assert found.tolist() == approx([values.gather(1, x).double().mean().item() for x in exits])
    given = fx.sweep(kind, replace(rows, correct=None), thresholds=curve.thresholds.flip(0))
    assert given.loss.flip(0).tolist() == approx(curve.loss.tolist())
    report = fx.evaluate(curve.policy(0), rows)
    assert (curve.final_loss, curve.oracle_loss) == approx((report.final_loss, report.oracle_loss))


def test_enough_rows_for_blocks_and_threads():
    rows = fx.Recording(fx.Signals(score=torch.randn(140_000, 5)), loss=torch.rand(140_000, 5))
    curve = fx.sweep(p.ScoreAtLeast, rows, thresholds=[-1, 0.5])
    assert curve.loss.tolist() == approx([fx.evaluate(curve.policy(k), rows).loss for k in (0, 1)])


def test_calibrating():
    def rounds(*labels, **constraint):
        return fx.calibrate(
            p.FixedDepth, EXAMPLE, *labels, loss=loss, confidence=None, **constraint
        ).rounds

    loss = torch.tensor([[4.0, 3.0, 1.0, 2.0]])
    assert (rounds(), rounds(max_mean_rounds=2)) == (3, 2)
    assert [rounds(max_loss_increase=x) for x in (-1, 0, 1, 2)] == [3, 3, 2, 1]
    assert (rounds(EXAMPLE_CORRECT), rounds(EXAMPLE_CORRECT, metric="loss")) == (2, 3)
    assert rounds(EXAMPLE_CORRECT, max_loss_increase=2, max_accuracy_drop=-0.5) == 2


def test_rounding_breaks_no_tie():
    loss = torch.tensor([[0.3, 0.1, 0.7, 0.3]], dtype=torch.float64)
    for other in torch.rand(20, 2, dtype=torch.float64):
        loss[0, 1:3] = other + 0.3
        for constraint in ({}, {"max_loss_increase": 0}):
            assert (
                fx.calibrate(p.FixedDepth, EXAMPLE, loss=loss, confidence=None, **constraint).rounds
                == 1
            )


@pytest.mark.parametrize(
    "dtype, scale", [(torch.float32, 1), (torch.float64, 1e200), (torch.int64, 1)]
)
def test_a_score_is_calibrated_saved_and_run_live(dtype, scale, tmp_path):
    score = (scale * 100 * torch.randn(50, 4).double() - 50).to(dtype)
    fx.Recording(fx.Signals(score=score), loss=torch.rand(50, 4)).save(tmp_path / "run")
    rows = fx.Recording.load(tmp_path / "run")
    assert fx.sweep(p.ScoreAtLeast, rows).mean_rounds[[0, -1]].tolist() == [4, 1]
    fx.calibrate(p.ScoreAtLeast, rows, max_mean_rounds=2).save(tmp_path / "policy.json")
    policy = p.load(tmp_path / "policy.json")
    run = fx.run_adaptive(lambda s, k: (s, fx.Signals(score=s[:, k])), score, policy, 4)
    assert (run.index + 1).double().mean() == fx.evaluate(policy, rows).mean_rounds <= 2


GUARANTEE = {"max_loss_increase": 0.1, "confidence": 0.9}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"loss": LOSS[0]}, r"loss must have the signals' shape \[1, 4\]"),
        ({"loss": LOSS > 2}, "loss must have one of the dtypes"),
        ({"loss": torch.tensor([[1, 1, inf, 1]])}, r"finite.*got inf at \[0, 2\]"),
        ({"loss": torch.tensor([[1, 1, 1, nan]])}, "got nan.*rounds_run="),
        ({"signals": fx.Recording(EXAMPLE, loss=LOSS)}, "holds its own loss"),
        ({"max_accuracy_drop": 0.1}, "needs rows with correct="),
        ({"loss": None, "correct": EXAMPLE_CORRECT, "max_loss_increase": 1}, "rows with loss="),
        ({"metric": "accuracy"}, "needs rows with correct="),
        ({"metric": "perplexity"}, "one of 'accuracy', 'loss'"),
        ({"metric": "loss", "max_loss_increase": 1}, "no part"),
        ({"max_loss_increase": -3, "confidence": None}, "the least that it adds here is -2"),
        ({"max_loss_increase": nan}, "must be finite"),
        ({"max_loss_increase": 1, "max_mean_rounds": 2}, "got both"),
        (GUARANTEE, "at least 2 rows"),
        (GUARANTEE | {"loss_bounds": 5}, "a pair"),
        (GUARANTEE | {"loss_bounds": (0, inf)}, "must be finite"),
        (GUARANTEE | {"loss_bounds": (0, 3)}, "must lie within.*got 4"),
        (GUARANTEE | {"loss_bounds": (0, 5)}, "at least 114 rows, got 1"),
        (GUARANTEE | {"loss_bounds": (0, 1e308)}, r"at least \d{16} rows, got 1"),
        ({"loss_bounds": (0, 5)}, "is for a guarantee"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.calibrate(p.FixedDepth, **{"signals": EXAMPLE, "loss": LOSS} | changes)
