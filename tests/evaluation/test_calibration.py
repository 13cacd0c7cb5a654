from math import comb

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from fastexit.evaluation.guarantees import most_failures

from tests.evaluation.rows import EXAMPLE, EXAMPLE_CORRECT, hard_rows


def test_ties_go_to_fewer_rounds():
    for constraint, rounds in [
        ({}, 2),
        ({"max_mean_rounds": 3}, 2),
        ({"max_mean_rounds": 1.9}, 1),
        ({"max_accuracy_drop": 0}, 1),  # Full depth is wrong here too.
        ({"max_accuracy_drop": -0.5}, 2),
    ]:
        for kind in (p.CdfThreshold, p.FixedDepth):
            policy = fx.calibrate(kind, EXAMPLE, EXAMPLE_CORRECT, **constraint, confidence=None)
            assert type(policy) is kind and policy.decide(EXAMPLE) == rounds - 1


@pytest.mark.parametrize("kind", [p.CdfThreshold, p.EntropyBelow, p.Patience, p.FixedDepth])
def test_no_setting_does_better(kind, device, tmp_path):
    rows = hard_rows(100, device=device)
    rows.correct.copy_(torch.rand(100, 5) < torch.linspace(0.3, 0.9, 5))
    settings = range(1, 6) if kind in (p.Patience, p.FixedDepth) else torch.linspace(0.01, 1, 60)
    rivals = [fx.evaluate(kind(x if type(x) is int else x.item()), rows) for x in settings]

    fx.calibrate(kind, rows, max_mean_rounds=3.5).save(tmp_path / "policy.json")
    best = fx.evaluate(p.load(tmp_path / "policy.json"), rows)
    assert best.mean_rounds <= 3.5
    assert best.accuracy >= max(r.accuracy for r in rivals if r.mean_rounds <= 3.5)

    best = fx.evaluate(fx.calibrate(kind, rows, max_accuracy_drop=0.205, confidence=None), rows)
    floor = best.final_accuracy - 0.205
    assert best.accuracy >= floor
    assert best.mean_rounds <= min(r.mean_rounds for r in rivals if r.accuracy >= floor)


def test_a_drop_of_exactly_the_allowed_share_passes():
    correct = torch.ones(10, 2)
    correct[:3, 0] = 0
    rows = fx.Recording(fx.Signals(kl=correct), correct)
    policy = fx.calibrate(p.FixedDepth, rows, max_accuracy_drop=0.3, confidence=None)
    assert policy == p.FixedDepth(1)


@pytest.mark.parametrize(("rows", "rate"), [(29, 0.1), (300, 0.02), (150, 0.5)])
def test_the_binomial_test_is_exact(rows, rate):
    def tail(most):
        return sum(comb(rows, k) * rate**k * (1 - rate) ** (rows - k) for k in range(most + 1))

    most, size = most_failures(rows, rate, 0.95)
    assert tail(most) <= 0.05 < tail(most + 1) and size == pytest.approx(tail(most))


def test_the_guarantee_holds_and_is_not_idle():
    """A uniform entropy e is the chance of being wrong, so threshold t truly drops t² / 2."""

    def true_drops(**options):
        entropy = torch.rand(225, 300, 2)
        correct = torch.rand_like(entropy) >= entropy * torch.tensor([1, 0])
        chosen = [
            fx.calibrate(p.EntropyBelow, fx.Signals(entropy=e), c, max_accuracy_drop=0.1, **options)
            for e, c in zip(entropy, correct, strict=True)
        ]
        return torch.tensor([policy.threshold**2 / 2 for policy in chosen])

    guaranteed = true_drops(confidence=0.9)
    assert 0.02 < (guaranteed > 0.1).float().mean() <= 0.1 + 0.04  # Two standard errors.
    assert (true_drops(confidence=None) > 0.1).float().mean() > 0.4


def test_the_guarantee_stops_at_the_first_failure():
    correct = torch.tensor([1, 0, 1, 1]).expand(100, 4)
    rows = fx.Recording(fx.Signals(answer=correct), correct)
    assert fx.calibrate(p.FixedDepth, rows, max_accuracy_drop=0.1, confidence=None).rounds == 1
    assert fx.calibrate(p.FixedDepth, rows, max_accuracy_drop=0.1, confidence=0.9).rounds == 3


def test_a_signal_that_cannot_be_held_back():
    signals = fx.Signals(confidence=torch.ones(99, 2))
    rows = fx.Recording(signals, torch.tensor([0, 1]).expand(99, 2))
    with pytest.raises(ValueError, match="the least that it drops here is 1"):
        fx.calibrate(p.ConfidenceAtLeast, rows, max_accuracy_drop=0.1, confidence=None)
    with pytest.raises(ValueError, match=r"can guarantee.*drops here is 1"):
        fx.calibrate(p.ConfidenceAtLeast, rows, max_accuracy_drop=0.1, confidence=0.9)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"max_mean_rounds": 1.5, "min_rounds": 2}, "the fewest that it can run here is 2"),
        ({"max_accuracy_drop": 0.01}, "at least 299 rows, got 1"),
        ({"max_mean_rounds": 2, "max_accuracy_drop": 0.1}, "got both"),
        ({"max_mean_rounds": float("nan")}, "got nan"),
        ({"max_accuracy_drop": 5}, "a share of the rows"),
        ({"max_accuracy_drop": 0}, "above 0.*pass confidence=None"),
        ({"baseline": p.FixedDepth(2)}, "measured from"),
        ({"baseline": p.FixedDepth, "max_accuracy_drop": 0.1}, "baseline must be an instance"),
        ({"baseline": p.FixedDepth(5), "max_accuracy_drop": 0.1}, "max_rounds=5"),
        ({"min_rounds": 5}, "at least 5 rounds, but the recording has 4"),
    ],
)
def test_an_impossible_constraint_raises(constraint, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.calibrate(p.CdfThreshold, EXAMPLE, EXAMPLE_CORRECT, **constraint)


def test_rows_that_turn_right_make_up_for_those_that_turn_wrong():
    correct = torch.rand(2000, 2) < torch.tensor([0.6, 0.5])  # A fifth of the rows are harmed.
    policy = fx.calibrate(p.FixedDepth, fx.Signals(answer=correct), correct, max_accuracy_drop=0.01)
    assert policy == p.FixedDepth(1)


@pytest.mark.parametrize("confidence", [None, 0.95])
@pytest.mark.parametrize("limit", ["max_accuracy_drop", "max_loss_increase"])
def test_a_baseline_where_more_rounds_hurt(limit, confidence):
    accuracy = torch.tensor([0.477, 0.546, 0.574, 0.577, 0.565, 0.55, 0.535, 0.523])
    correct = torch.linspace(0, 1, 4000)[:, None] < accuracy
    score = torch.arange(8) + 2 * torch.rand(4000, 8)
    rows = fx.Recording(fx.Signals(score=score), correct, loss=(~correct).float())
    constraint, best = {limit: 0.015, "confidence": confidence}, p.FixedDepth(4)
    assert fx.calibrate(p.FixedDepth, rows, **constraint) == p.FixedDepth(2)
    assert fx.calibrate(p.FixedDepth, rows, **constraint, baseline=best) == p.FixedDepth(3)
    report = fx.evaluate(fx.calibrate(p.ScoreAtLeast, rows, **constraint, baseline=best), rows)
    assert report.accuracy >= 0.577 - 0.015 - 1e-9 and report.mean_rounds < 3.5
    last = fx.calibrate(p.ScoreAtLeast, rows, **constraint, baseline=p.FixedDepth(8))
    assert last == fx.calibrate(p.ScoreAtLeast, rows, **constraint)


@pytest.mark.parametrize("shape", [(3000,), (150, 20)])
def test_a_loss_without_bounds_uses_the_one_sided_interval(shape):
    score = torch.rand(*shape, 2)
    loss = -torch.rand(*shape, 2).log() * (1 - score) * torch.tensor([1, 0])
    rows = fx.Recording(fx.Signals(score=score), loss=loss)
    chosen = fx.calibrate(p.ScoreAtLeast, rows, max_loss_increase=0.1).threshold

    def upper_end(threshold):
        result = fx.compare(p.ScoreAtLeast(threshold), p.FixedDepth(2), rows, confidence=0.9)
        return result.intervals["loss_difference"][1]

    assert upper_end(chosen) <= 0.1 < upper_end(chosen - 0.01)
    assert fx.calibrate(p.FixedDepth, rows[:5], max_loss_increase=1e-3) == p.FixedDepth(2)
