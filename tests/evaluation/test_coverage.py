"""Intervals cover and guarantees hold, with and without clusters. `simulation.py` does more."""

import re
from dataclasses import replace
from math import comb, log

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from fastexit.evaluation import guarantees
from pytest import approx

from tests.evaluation.rows import hard_rows
from tests.evaluation.simulation import (
    LOSS_BOUND,
    PAIR,
    SOURCES,
    Source,
    coverage,
    guarantee,
    samples,
)


@pytest.mark.parametrize(
    "name, draws",
    [("rows", 20), ("rows, rare events", 100), ("documents", 20), ("documents, rare events", 8)],
)
def test_every_interval_covers(name, draws):
    found = coverage(SOURCES[name], draws, 80)
    assert len(found) == 13 and min(found.values()) >= 0.9  # Two standard errors below 95%.


def test_documents_need_their_clusters():
    found = coverage(SOURCES["documents that fail together"], 20, 30, clustered=False)
    assert max(found["accuracy"], found["rounds_difference"], found["loss_difference"]) < 0.6


@pytest.mark.parametrize("rows", [3, 10, 100])
def test_a_share_is_covered_at_every_rate(rows):
    """Exactly, from the interval of each count."""
    right = torch.arange(rows) < torch.arange(rows + 1)[:, None]
    signals, by = fx.Signals(answer=right[..., None]), torch.arange(rows + 1)[:, None]
    parts = fx.evaluate(p.FixedDepth(1), signals, right[..., None], by=by).by
    ends = [part.intervals["accuracy"] for part in parts.values()]
    for rate in torch.logspace(-3, 0, 300).tolist():
        covering = [k for k, (low, high) in enumerate(ends) if low <= rate <= high]
        assert sum(comb(rows, k) * rate**k * (1 - rate) ** (rows - k) for k in covering) > 0.945


@pytest.mark.parametrize("name", ["rows", "documents"])
def test_intervals_on_plenty_of_draws_are_the_normal_ones(name):
    rows = next(samples(SOURCES[name], draws := 3000, 1))
    index, result = PAIR[0].decide(rows.signals)[:, None], fx.compare(*PAIR, rows)
    for interval, values in (
        (result.policy.intervals["accuracy"], rows.correct.gather(1, index)),
        (result.intervals["rounds_difference"], index),
        (result.intervals["loss_difference"], rows.loss.gather(1, index) - rows.loss[:, -1:]),
    ):
        normal = 2 * 1.96 * values.double().view(draws, -1).mean(1).std() / draws**0.5
        assert 1 < (interval[1] - interval[0]) / normal < 1.2


def test_copies_of_a_row_add_no_certainty():
    rows, copies = hard_rows(200), torch.arange(200).repeat(30)
    report = fx.evaluate(p.Act(), rows.signals[copies], rows.correct[copies], cluster=copies << 40)
    assert report.clusters == 200 and "6,000 rows in 200 clusters" in str(report)
    for name, interval in fx.evaluate(p.Act(), rows).intervals.items():
        assert report.intervals[name] == approx(interval, rel=0.02, abs=0.002)


def test_a_subset_has_its_own_clusters():
    rows = next(samples(SOURCES["documents of uneven length"], 9, 1))
    by = torch.randint(3, rows.cluster.shape) * (rows.cluster > 4)
    for value, part in fx.evaluate(PAIR[0], rows, by=by).by.items():
        alone = fx.evaluate(PAIR[0], rows, mask=by == value)
        assert part.clusters == alone.clusters == (4 if value else 9)
        assert part.intervals["accuracy"] == approx(alone.intervals["accuracy"])
    assert "may miss a kind that makes up 53%" in str(part)


def test_documents_are_clusters_by_default():
    fails = (torch.arange(200) < 4)[:, None, None] & torch.tensor([True, False])
    correct = ~fails.expand(200, 100, 2)
    rows = fx.Recording(fx.Signals(answer=correct), correct)
    assert fx.evaluate(p.FixedDepth(1), rows).clusters == 200
    assert fx.calibrate(p.FixedDepth, rows, max_accuracy_drop=0.025) == p.FixedDepth(2)
    tokens = torch.arange(20_000).view(200, 100)
    assert fx.calibrate(p.FixedDepth, rows, cluster=tokens, max_accuracy_drop=0.025).rounds == 1


def test_one_cluster_says_nothing():
    report = fx.evaluate(p.Act(), hard_rows(50), cluster=torch.tensor(7))
    assert (report.intervals["accuracy"], report.intervals["mean_rounds"]) == ((0, 1), (1, 5))


@pytest.mark.parametrize(
    "constraint",
    [
        {"max_accuracy_drop": 0.05},
        {"max_loss_increase": 0.2, "loss_bounds": (0, LOSS_BOUND)},
        {"max_loss_increase": 0.2},
    ],
    ids=str,
)
def test_a_guarantee_on_documents_holds_and_is_not_idle(constraint):
    source = Source(8, failing=0.1)
    broken, refused, rounds = guarantee(source, 500, 40, confidence=0.8, **constraint)
    assert broken <= 0.2 and refused == 0 and rounds < 3.9
    fitted = constraint | {"confidence": None, "loss_bounds": None}
    assert guarantee(source, 500, 40, **fitted)[0] > 0.3


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize(
    "constraint", [{"max_accuracy_drop": 0.01}, {"max_loss_increase": 0.1, "loss_bounds": (-1, 4)}]
)
def test_too_few_documents_are_refused_with_the_number_that_it_takes(constraint, uneven):
    def calibrate(documents, tokens):
        correct = torch.ones(documents, tokens, 2)
        cluster = torch.arange(documents)[:, None]
        mask = torch.arange(tokens) < tokens // (1 + uneven * (cluster % 2))
        rows = fx.Recording(fx.Signals(kl=correct), correct, mask, correct, cluster)
        return fx.calibrate(p.FixedDepth, rows, confidence=0.95, **constraint)

    with pytest.raises(ValueError, match=r"at least \d+ clusters.*, got 20$") as caught:
        calibrate(20, 500)
    needed = int(re.search(r"least (\d+)", str(caught.value))[1])
    assert uneven or needed == (299 if "max_accuracy_drop" in constraint else 149)
    assert calibrate(needed, 2) == p.FixedDepth(1)
    with pytest.raises(ValueError, match="takes at least"):
        calibrate(needed - 2, 2)


@pytest.mark.parametrize("kind", [p.CdfThreshold, p.GateAbove, p.KlBelow, p.Patience])
def test_the_bets_are_those_of_a_run_for_each_setting(kind, device, monkeypatch):
    stakes, cluster = [0.99, 0.3], torch.randint(40, (120,), device=device)
    monkeypatch.setattr(guarantees, "_stakes", lambda *_: stakes)
    loss = torch.rand(120, 5, device=device) / 2 + torch.linspace(0.5, 0, 5, device=device)
    rows = replace(hard_rows(120, device=device), loss=loss, cluster=cluster)
    curve, worst = fx.sweep(kind, rows), cluster.bincount().max() * (1 - 0.25)

    def passes(point):
        index = curve.policy(point).decide(rows.signals)[:, None]
        excess = cluster.bincount((loss.gather(1, index)[:, 0] - loss[:, -1] - 0.25).double())
        wealth = sum((1 - stake * excess / worst).prod() for stake in stakes) / len(stakes)
        return log(wealth) >= log(10)

    first_failure = next(point for point in range(len(curve)) if not passes(point))
    chosen = fx.calibrate(kind, rows, max_loss_increase=0.25, confidence=0.9, loss_bounds=(0, 1))
    assert first_failure > 1 and chosen == curve.policy(first_failure - 1)
