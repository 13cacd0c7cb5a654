"""`sweep` against a run for each threshold, and a policy's live round against plain PyTorch."""

import tracemalloc
from functools import partial
from itertools import product

import fastexit as fx
import pytest
import torch
from fastexit import policies

from benchmarks.contenders import pick
from benchmarks.memory import peak_bytes

ROWS, ROUNDS = 1_000_000, 8
THRESHOLDS = torch.linspace(0.001, 0.999, 1000, dtype=torch.float64).tolist()
KINDS = {"CdfThreshold": policies.CdfThreshold, "EntropyBelow": policies.EntropyBelow}


def record_memory(benchmark, call, device):
    """torch's peak plus NumPy's, which torch's profiler does not see."""
    tracemalloc.start()
    call()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    benchmark.extra_info["peak_bytes"] = peak_bytes(call, device) + in_numpy


def make_rows(rows, device):
    """Later rounds are right more often, but any round may turn a right answer wrong."""
    gates, entropy, luck = torch.rand(3, rows, ROUNDS, device=device)
    correct = luck < torch.linspace(0.3, 0.9, ROUNDS, device=device)
    return fx.Recording(fx.Signals(gate_logits=gates * 4 - 3, entropy=entropy), correct)


def sweep(kind, rows, thresholds):
    curve = fx.sweep(kind, rows, thresholds=thresholds)
    return torch.stack([curve.accuracy, curve.mean_rounds], -1)


def decide_each(kind, rows, thresholds):
    totals = []
    for threshold in thresholds:
        index = kind(threshold).decide(rows.signals)
        totals.append([rows.correct.gather(1, index[:, None]).count_nonzero(), index.sum()])
    return torch.tensor(totals).double() / len(index) + torch.tensor([0, 1])


@torch.compile(fullgraph=True, dynamic=False)
def count_at(least_so_far, gain, limit):
    stopped = torch.where(least_so_far < limit, 1.0, 0.0)
    return (stopped * gain).sum(), stopped.sum()


def compiled_each(kind, rows, thresholds):
    """All that does not depend on the threshold is done once, and the rest is one fused pass."""
    limits = torch.tensor(thresholds, device=rows.correct.device)
    if kind is policies.CdfThreshold:
        least, limits = (-rows.signals.gate_logits).sigmoid().cumprod(-1), 1 - limits
    else:
        least = rows.signals.entropy.cummin(-1).values
    least, correct = least[:, :-1].contiguous(), rows.correct.float()
    gain = -correct.diff()
    gained, saved = torch.tensor([count_at(least, gain, x) for x in limits]).double().T / len(gain)
    return torch.stack([correct[:, -1].mean().item() + gained, ROUNDS - saved], -1)


LOOPS = {"loop over decide": decide_each, "loop, compiled": compiled_each}


@pytest.mark.parametrize("name, contender", list(product(KINDS, ["fastexit", *LOOPS])))
def test_sweep(benchmark, measure, device, name, contender):
    kind, rows = KINDS[name], make_rows(ROWS, device)
    job, call = f"sweep | {name}, 1,000 thresholds, 1M x 8", LOOPS.get(contender, sweep)
    few = THRESHOLDS[::100]
    trusted = decide_each if call is sweep else sweep
    torch.testing.assert_close(call(kind, rows, few), trusted(kind, rows, few), rtol=0, atol=1e-4)
    record_memory(benchmark, partial(call, kind, rows, few), device)
    if call is sweep:
        return measure(job, contender, partial(call, kind, rows, THRESHOLDS))
    # A loop takes seconds and repeats one job a thousand times, so it is run once.
    benchmark.group, benchmark.extra_info["contender"] = job, contender
    benchmark.pedantic(call, (kind, rows, THRESHOLDS if benchmark.enabled else few))


@pytest.mark.parametrize("rows", [ROWS // 10, ROWS])
def test_whole_curve(benchmark, measure, device, rows):
    call = partial(fx.sweep, policies.CdfThreshold, make_rows(rows, device))
    job = f"whole curve | {rows:,} x 8, {len(call()):,} points"
    record_memory(benchmark, call, device)
    measure(job, "fastexit", call)


def round_in_torch(survival, signals, round_index):
    survival = survival * (-signals.gate_logits).sigmoid()
    return survival, survival <= 1 - 0.8


@pytest.mark.parametrize(
    "rows, contender", list(product((64, 32768), ("fastexit", "plain, eager", "plain, compiled")))
)
def test_live_round(measure, device, rows, contender):
    policy = policies.CdfThreshold(0.8)
    signals = fx.Signals(gate_logits=torch.randn(rows, device=device))
    step = pick(contender, policy.step, {"plain": round_in_torch})
    is_ours = contender == "fastexit"
    memory = policy.start(rows, device) if is_ours else torch.ones(rows, device=device)
    assert torch.equal(step(memory, signals, 0)[1], signals.gate_logits.sigmoid() >= 0.8)
    job = f"live round | CdfThreshold.step, {rows:,} rows"
    measure(job, contender, partial(step, memory, signals, 0))
