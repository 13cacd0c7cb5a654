"""Two ranks with their own rows get the answer of one process with all of them."""

from dataclasses import replace

import fastexit as fx
import pytest
import torch
import torch.distributed as dist
from fastexit import policies as p
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from tests.evaluation.rows import hard_rows
from tests.ranks import run_on_ranks

ROWS = 300
CUTS = [0, 7, ROWS]  # The first rank is empty, short, or has every row.


def answers(part, group):
    torch.manual_seed(0)
    whole, mask = hard_rows(ROWS), torch.rand(ROWS) < 0.9
    by = [["law", "art", "math"][k // 100] for k in range(ROWS)]
    rows = fx.Recording(whole.signals[part], whole.correct[part], mask[part], by=by[part])
    curves = [fx.sweep(kind, rows, group=group) for kind in (p.CdfThreshold, p.Act, p.Patience)]
    curves.append(fx.sweep(p.KlBelow, rows, thresholds=[0.5, 0.1], group=group))
    constraints = [{"max_mean_rounds": 2}, {"max_accuracy_drop": 0.15, "confidence": 0.9}]
    sampled = fx.evaluate(p.Sampled(), rows, group=group)
    exact = [
        fx.evaluate(p.CdfThreshold(0.6), rows, group=group),
        fx.compare(p.MostConfident(), p.AnyOf(p.Patience(1), p.Act()), rows, group=group),
        [[x.tolist() for x in (c.thresholds, c.accuracy, c.mean_rounds, c.harm)] for c in curves],
        [
            fx.calibrate(p.EntropyBelow, rows, **constraint, group=group)
            for constraint in constraints
        ],
    ]
    return exact, (sampled.accuracy, sampled.mean_rounds, *sampled.intervals["mean_rounds"])


def answers_on_shards(rank):
    return [answers(slice(cut, None) if rank else slice(cut), dist.group.WORLD) for cut in CUTS]


def test_uneven_and_empty_shards():
    expected, expectation = answers(slice(None), None)
    for results in run_on_ranks(answers_on_shards):
        for exact, sampled in results:
            assert exact == expected
            assert sampled == pytest.approx(expectation, rel=1e-12)


def loss_answers(part, group):
    """Every cluster has rows on both ranks."""
    torch.manual_seed(0)
    whole, loss, figures = hard_rows(ROWS), torch.rand(ROWS, 5) + torch.linspace(1, 0, 5), []
    for cluster in (None, (torch.arange(ROWS) % 150)[part]):
        labels = whole.correct[part], None, loss[part], cluster
        rows = fx.Recording(whole.signals[part], *labels, by=(torch.arange(ROWS) % 4)[part])
        result = fx.compare(p.Act(), p.FixedDepth(5), rows, group=group)
        for one in (result, result.policy, result.policy.by[1]):
            figures += [end for interval in one.intervals.values() for end in interval]
        figures += [result.loss_difference, result.policy.clusters or 0]
        figures += fx.sweep(p.KlBelow, rows, group=group).loss.tolist()
        figures += fx.sweep(p.KlBelow, rows, thresholds=[0.5], group=group).loss.tolist()
        for constraint in (
            {"max_loss_increase": 0.3, "loss_bounds": (0, 2)},
            {"max_accuracy_drop": 0.1},
        ):
            figures.append(
                fx.calibrate(p.KlBelow, rows, confidence=0.9, **constraint, group=group).threshold
            )
        options = {"max_loss_increase": 0.3, "baseline": p.FixedDepth(4), "group": group}
        for source in (rows, lambda _, rows=rows: rows):
            figures.append(fx.calibrate(p.KlBelow, source, **options).threshold)
    documents = fx.Recording(whole.signals[part, None], loss=loss[part, None])
    figures.append(fx.evaluate(p.Act(), documents, group=group).clusters)
    return figures


def loss_answers_on_shards(rank):
    parts = [slice(cut, None) if rank else slice(cut) for cut in (0, 170)]
    return [loss_answers(part, dist.group.WORLD) for part in parts]


def test_losses_and_clusters_on_shards():
    expected = loss_answers(slice(None), None)
    for results in run_on_ranks(loss_answers_on_shards):
        assert results == [pytest.approx(expected, rel=1e-9)] * 2


def errors_on_shards(rank):
    rows, group, messages = hard_rows(5), dist.group.WORLD, []
    ruled = fx.Recording(rows.signals, rows.correct, cache_rule=["full", "skip"][rank])
    gates = fx.Signals(**{["gate_probs", "gate_logits"][rank]: torch.rand(5, 5)})
    spread = distribute_tensor(rows.correct, init_device_mesh("cpu", (2,)), [Shard(0)])
    for attempt in (
        lambda: fx.evaluate(p.Act(), rows.signals, rows.correct[rank:], group=group),
        lambda: fx.evaluate(p.Act(), ruled, group=group),
        lambda: fx.evaluate(p.FixedDepth(1 + rank), rows, group=group),
        lambda: fx.calibrate(p.Act, hard_rows(5, rounds=3 + rank), group=group),
        lambda: fx.sweep(p.Act, rows, thresholds=[rank / 2], group=group),
        lambda: fx.sweep(p.Act, hard_rows(0), group=group),
        lambda: fx.calibrate(p.Act, rows, max_mean_rounds=2 + rank, group=group),
        lambda: fx.calibrate(p.Act, rows, max_accuracy_drop=0.5 + rank / 2, group=group),
        lambda: fx.sweep(p.GateAbove, gates, rows.correct, thresholds=[0.5], group=group),
        lambda: fx.evaluate(p.Act(), rows.signals, spread, group=group),
        lambda: fx.evaluate(p.Act(), rows, loss=[None, torch.ones(5, 5)][rank], group=group),
        lambda: fx.evaluate(p.FixedDepth(5), replace(rows, rounds_run=4 + rank), group=group),
        lambda: fx.calibrate(p.Act, replace(rows, rounds_run=4 + rank), group=group),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_a_mistake_on_one_rank_raises_on_both():
    causes = ["signals' shape", "'full' and 'skip'", "FixedDepth(2)", "on 4", "the same", "no rows"]
    causes += ["max_mean_rounds=3", "below 1, got 1", "[gate_logits]", "to_local()"]
    causes += ["with correct, loss", "never ran", "never ran"]
    for messages in run_on_ranks(errors_on_shards):
        for cause, message in zip(causes, messages, strict=True):
            assert cause in message
