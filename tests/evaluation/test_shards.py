"""Two ranks with their own rows get the answer of one process with all of them."""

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
    by = torch.arange(ROWS) // 100
    rows = fx.Recording(whole.signals[part], whole.correct[part], mask[part], by=by[part])
    curves = [fx.sweep(kind, rows, group=group) for kind in (p.CdfThreshold, p.Act, p.Patience)]
    curves.append(fx.sweep(p.KlBelow, rows, thresholds=[0.5, 0.1], group=group))
    demands = [{"max_mean_rounds": 2}, {"max_accuracy_drop": 0.15, "confidence": 0.9}]
    sampled = fx.evaluate(p.Sampled(), rows, group=group)
    exact = [
        fx.evaluate(p.CdfThreshold(0.6), rows, group=group),
        fx.compare(p.MostConfident(), p.AnyOf(p.Patience(1), p.Act()), rows, group=group),
        [[x.tolist() for x in (c.thresholds, c.accuracy, c.mean_rounds, c.harm)] for c in curves],
        [fx.calibrate(p.EntropyBelow, rows, **demand, group=group) for demand in demands],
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
        lambda: fx.calibrate(p.Act, rows, max_accuracy_drop=rank, group=group),
        lambda: fx.sweep(p.GateAbove, gates, rows.correct, thresholds=[0.5], group=group),
        lambda: fx.evaluate(p.Act(), rows.signals, spread, group=group),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_a_mistake_on_one_rank_raises_on_both():
    causes = ["signals' shape", "'full' and 'skip'", "FixedDepth(2)", "on 4", "the same", "no rows"]
    causes += ["max_mean_rounds=3", "below 1, got 1", "[gate_logits]", "to_local()"]
    for messages in run_on_ranks(errors_on_shards):
        for cause, message in zip(causes, messages, strict=True):
            assert cause in message
