"""Under copy_exit and skip, an exit changes later tokens."""

from dataclasses import replace
from functools import cache, partial

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from torch.nn.functional import cross_entropy

from tests.evaluation.simulation import SOURCES, guarantee
from tests.evaluation.test_unrun import model

TEXT = (
    b"When a class is defined, its body is executed in a new namespace. The value of an expression "
    b"is the object that it returns. If the name is not found, an exception is raised. A function "
    b"definition is an executable statement, and the arguments are evaluated from left to right. "
)
IDS = torch.tensor([*TEXT]).unfold(0, 25, 6)
EARLY = p.EntropyBelow(1.0)
REMEDY = r"an exit changes later tokens.*model\.record\(ids, policy=policy\).*pass a function"


@cache
@torch.no_grad()
def record(policy, cache_rule="copy_exit"):
    run = model().trajectory(IDS[:, :-1], policy=policy, cache_rule=cache_rule)
    targets = IDS[:, 1:, None].expand_as(run.gate_logits)
    loss = cross_entropy(run.logits.movedim(-1, 1), targets, reduction="none")
    correct = run.signals.answer == targets
    return fx.Recording(run.signals, correct, loss=loss, cache_rule=cache_rule, policy=policy)


def true_increase(policy, cache_rule, baseline=None):
    own, other = (fx.evaluate(x, record(x, cache_rule)).loss for x in (policy, baseline))
    return own - other


@pytest.mark.parametrize("cache_rule", ["copy_exit", "skip"])
@pytest.mark.parametrize(
    "call",
    [
        lambda rows: fx.evaluate(EARLY, rows),
        lambda rows: fx.evaluate(p.Sampled(), rows),
        lambda rows: fx.compare(p.FixedDepth(2), EARLY, rows),
        lambda rows: fx.sweep(p.EntropyBelow, rows),
        lambda rows: fx.calibrate(p.EntropyBelow, rows, max_loss_increase=0.01),
        lambda rows: fx.calibrate(p.EntropyBelow, rows, max_mean_rounds=2),
        lambda rows: fx.calibrate(p.FixedDepth, rows, max_loss_increase=0.1, baseline=EARLY),
        lambda rows: fx.calibrate(p.EntropyBelow, lambda _: rows, max_loss_increase=0.5),
    ],
)
def test_full_depth_does_not_speak_for_early_exits(call, cache_rule):
    with pytest.raises(ValueError, match=REMEDY):
        call(record(None, cache_rule))
    call(record(None, "full"))


@pytest.mark.parametrize("cache_rule", ["copy_exit", "skip"])
def test_full_depth_speaks_for_fixed_depths_and_hindsight(cache_rule):
    whole = record(None, cache_rule)
    ran = [fx.evaluate(None, record(p.FixedDepth(k), cache_rule)).loss for k in (4, 3, 2, 1)]
    assert fx.sweep(p.FixedDepth, whole).loss.tolist() == pytest.approx(ran, rel=1e-5)
    assert fx.evaluate(p.FixedDepth(2), whole).loss == pytest.approx(ran[2], rel=1e-5)
    report = fx.evaluate(p.MostConfident(), whole)
    assert report.oracle_loss < report.loss


def test_a_recording_scores_the_policy_that_made_it(tmp_path):
    record(EARLY).save(tmp_path / "run")
    rows = fx.record(fx.Recording.load, [tmp_path / "run"] * 2)
    assert rows.policy == EARLY and "policy=EntropyBelow(1.0)" in repr(rows)
    assert fx.evaluate(EARLY, rows).loss == fx.evaluate(None, rows).loss
    assert fx.evaluate(p.FixedDepth(1), rows).mean_rounds == 1
    for unsaid in (rows, replace(rows, policy=None)):
        with pytest.raises(ValueError, match=REMEDY):
            fx.evaluate(p.EntropyBelow(2.0), unsaid)  # It reads only rounds that ran.
        assert fx.evaluate(EARLY, unsaid).mean_rounds < 3


def test_rows_that_ran_every_round_still_read_those_that_left():
    rows = record(EARLY)
    is_deep = ~rows.signals.entropy[..., -1].isnan()
    reports = [fx.evaluate(EARLY, rows, by=is_deep).by[1], fx.evaluate(EARLY, rows, mask=is_deep)]
    for report in reports:
        assert report.oracle_loss is None and report.round_loss[1:] == (None, None, None)
    for call in (partial(fx.evaluate, p.FixedDepth(4)), partial(fx.sweep, p.FixedDepth)):
        with pytest.raises(ValueError, match=REMEDY):
            call(rows[is_deep])


def test_a_sampled_policy_is_scored_on_its_own_draws():
    rows = record(p.Sampled())
    assert fx.evaluate(p.Sampled(), rows).loss == fx.evaluate(None, rows).loss


def test_a_file_keeps_the_name_of_a_policy_of_ones_own(tmp_path):
    class Mine(p.EntropyBelow):
        pass

    record(Mine(1.0)).save(tmp_path / "run")
    rows = fx.Recording.load(tmp_path / "run")
    assert rows.policy.endswith("Mine(1.0)")
    assert fx.evaluate(Mine(1.0), rows).loss == fx.evaluate(None, rows).loss
    with pytest.raises(ValueError, match=REMEDY):
        fx.evaluate(Mine(2.0), rows)


@pytest.mark.parametrize("cache_rule", ["copy_exit", "skip"])
@pytest.mark.parametrize("confidence", [None, 0.95])
def test_a_function_is_calibrated_on_what_really_runs(cache_rule, confidence):
    def run(policy):
        assert not torch.is_grad_enabled()
        calls.append(policy)
        return record(policy, cache_rule)

    calls, limit = [], {"max_loss_increase": 0.2, "confidence": confidence}
    policy = fx.calibrate(p.EntropyBelow, run, **limit)
    thresholds = [one.threshold for one in calls[1:]]
    assert calls[0] is None and policy in calls and thresholds == sorted(set(thresholds))
    assert len(calls) < 13 and fx.evaluate(policy, record(policy, cache_rule)).mean_rounds < 3.95
    misled = fx.calibrate(p.EntropyBelow, record(None, "full"), **limit)
    assert true_increase(policy, cache_rule) <= 0.2 < true_increase(misled, cache_rule)


def test_a_function_with_a_budget_or_a_baseline():
    policy = fx.calibrate(p.EntropyBelow, record, max_mean_rounds=3, metric="loss")
    assert 2 < fx.evaluate(policy, record(policy)).mean_rounds <= 3
    policy = fx.calibrate(p.EntropyBelow, record, max_loss_increase=0.1, baseline=EARLY)
    assert true_increase(policy, "copy_exit", EARLY) <= 0.1 < true_increase(policy, "copy_exit")


@pytest.mark.parametrize("kind, cache_rule", [(p.EntropyBelow, "full"), (p.FixedDepth, "skip")])
def test_one_run_is_enough_where_it_speaks_for_every_setting(kind, cache_rule):
    once = {None: record(None, cache_rule)}
    policy = fx.calibrate(kind, once.pop, max_loss_increase=0.1)
    assert policy == fx.calibrate(kind, record(None, cache_rule), max_loss_increase=0.1)


@pytest.mark.parametrize(
    "run, message",
    [
        (lambda policy: record(policy)[: 9 if policy else 10], "the same rows"),
        (
            lambda policy: record(policy, "skip" if policy else "copy_exit"),
            "'copy_exit' and 'skip'",
        ),
        (lambda policy: record(policy).signals, "must return a Recording"),
        (lambda policy: record(EARLY), "never ran"),
    ],
)
def test_a_function_that_records_something_else_is_refused(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.calibrate(p.EntropyBelow, run, max_loss_increase=0.1)


def test_the_guarantee_holds_where_full_depth_hides_some_harm():
    limit = {"max_accuracy_drop": 0.05, "reruns": True}
    broken, refused, rounds = guarantee(SOURCES["rows"], 300, 25, confidence=0.8, **limit)
    assert broken <= 0.2 and refused == 0 and rounds < 3.9
