from contextlib import contextmanager, nullcontext

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from fastexit.evaluation import sorted_keys

from tests.cuda_sort import SortingLikeCuda
from tests.evaluation.rows import EXAMPLE, EXAMPLE_CORRECT, hard_rows

GATE_KINDS = [p.CdfThreshold, p.Act, p.GateAbove]
SIGNAL_KINDS = [
    p.EntropyBelow,
    p.EntropyChangeBelow,
    p.ConfidenceAtLeast,
    p.MarginAtLeast,
    p.KlBelow,
    p.DistanceBelow,
    p.RelativeChangeBelow,
    p.CosineAtLeast,
]
CASES = [(kind, "probs") for kind in GATE_KINDS] + [
    (kind, "logits") for kind in (*GATE_KINDS, *SIGNAL_KINDS)
]
DTYPES = [torch.float32, torch.bfloat16, torch.float64]


def rerun(policy, rows):
    index = policy.decide(rows.signals)
    right = rows.correct.gather(1, index[:, None])[:, 0]
    counts = right.sum(), (index + 1).sum(), (rows.correct[:, -1] & ~right).sum()
    return tuple(int(count) / len(index) for count in counts)


def checked_points(curve, rows):
    points = list(zip(*(x.tolist() for x in (curve.accuracy, curve.mean_rounds, curve.harm))))  # noqa: B905
    assert points == [rerun(curve.policy(k), rows) for k in range(len(curve))]
    return points


@pytest.mark.parametrize("min_rounds", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "gate"), CASES)
def test_every_point_is_exact_and_none_is_missing(kind, gate, dtype, min_rounds, device):
    rows = hard_rows(50, gate=gate, dtype=dtype, device=device)
    curve = fx.sweep(kind, rows, min_rounds=min_rounds)
    whole = checked_points(curve, rows)
    assert len(curve) > 10 and (curve.mean_rounds.diff() < 0).all()

    typed = [k / 100 for k in range(1, 100)] + [1e-12, 1 - 1e-7, 1 - 1e-12, int(kind is not p.Act)]
    given = fx.sweep(kind, rows, thresholds=typed, min_rounds=min_rounds)
    assert given.thresholds.tolist() == typed
    assert set(checked_points(given, rows)) <= set(whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [p.CdfThreshold, p.Act])
def test_thresholds_within_rounding_of_a_tie(kind, dtype, backend):
    rows = hard_rows(40, gate="probs", dtype=dtype, device=backend.device)
    step = torch.finfo(dtype).eps / 8
    near = [tie + k * step for tie in (0.1, 0.6, 0.9) for k in range(-40, 40)]
    assert len(set(checked_points(fx.sweep(kind, rows, thresholds=near), rows))) > 3


@pytest.mark.parametrize("kind", [p.ConfidenceAtLeast, p.CosineAtLeast, p.KlBelow, p.GateAbove])
def test_nan_of_either_sign_under_cudas_sort(kind, monkeypatch):
    def either_sign(x):
        return torch.where(x.isnan() & (torch.rand(x.shape) < 0.5), -x, x)

    rows = hard_rows(50)
    found = {name: either_sign(x) for name, x in vars(rows.signals).items() if x is not None}
    rows = fx.Recording(fx.Signals(**found), rows.correct)
    wanted = checked_points(fx.sweep(kind, rows), rows)
    monkeypatch.setattr(sorted_keys, "sort", sorted_keys._sorted_on_device)
    with SortingLikeCuda():
        curve = fx.sweep(kind, rows)
    assert checked_points(curve, rows) == wanted


def test_neighbouring_floats_are_told_apart():
    values = torch.tensor([0.5]).view(torch.int32).add(torch.arange(6).int()).view(torch.float32)
    signals = fx.Signals(**dict.fromkeys(("entropy", "margin"), values[:, None].expand(6, 2)))
    rows = fx.Recording(signals, torch.ones(6, 2))
    for kind in (p.EntropyBelow, p.MarginAtLeast):
        assert len(checked_points(fx.sweep(kind, rows), rows)) == 7


def test_enough_rows_for_blocks_and_threads(device):
    rows = hard_rows(140_000, device=device)
    curve = fx.sweep(p.CdfThreshold, rows)
    assert len(curve) > 1 << 16
    for point in range(0, len(curve), len(curve) // 7):
        figures = curve.accuracy[point], curve.mean_rounds[point], curve.harm[point]
        assert figures == rerun(curve.policy(point), rows)
    given = fx.sweep(p.CdfThreshold, rows, thresholds=curve.thresholds[::100])
    for name in ("accuracy", "mean_rounds", "harm"):
        assert torch.equal(getattr(given, name), getattr(curve, name)[::100])


def test_counts(device):
    rows = hard_rows(200, device=device)
    for kind in (p.FixedDepth, p.Patience):
        whole = checked_points(fx.sweep(kind, rows), rows)
        given = checked_points(fx.sweep(kind, rows, thresholds=range(1, 6)), rows)
        assert set(given) == set(whole)
    assert fx.sweep(p.FixedDepth, rows).thresholds.tolist() == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("kind", [*GATE_KINDS, p.KlBelow, p.FixedDepth, p.Patience])
def test_one_round_is_one_point(kind):
    rows = hard_rows(9, rounds=1)
    assert len(checked_points(fx.sweep(kind, rows), rows)) == 1


def test_the_signals_are_left_alone():
    entropy = torch.rand(3, 20).T
    before = entropy.clone()
    fx.sweep(p.EntropyBelow, fx.Signals(entropy=entropy), entropy < 0.5, min_rounds=2)
    assert torch.equal(entropy, before)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (p.CdfThreshold(0.5), {}, r"policy class.*got the instance CdfThreshold\(0.5\)"),
        (p.Sampled, {}, "one of Act, CdfThreshold.*got Sampled"),
        (p.CdfThreshold, {"thresholds": [0.5, 0]}, r"in \(0, 1\], got 0"),
        (p.CdfThreshold, {"thresholds": [0.5, float("nan")]}, "got nan"),
        (p.CdfThreshold, {"thresholds": 100}, "must list at least one"),
        (p.FixedDepth, {"thresholds": [1, 1.5, 2]}, "whole numbers"),
        (p.FixedDepth, {"min_rounds": 2}, "takes no min_rounds"),
        (p.FixedDepth, {"thresholds": [1, 5]}, r"FixedDepth\(5\) runs.*max_rounds=5"),
        (p.Act, {"min_rounds": 5}, "at least 5 rounds, but the recording has 4"),
        (p.Act, {"min_rounds": 0}, "min_rounds must be from 1"),
        (p.EntropyBelow, {}, "needs entropy"),
    ],
)
def test_mistakes_are_named(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.sweep(kind, EXAMPLE, EXAMPLE_CORRECT, **options)


@contextmanager
def flushing_subnormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("flushes_while_calibrating", [True, False])
def test_a_signal_of_zeros_with_subnormals_flushed(dtype, flushes_while_calibrating, device):
    zeros = torch.zeros(9, 4, dtype=dtype, device=device)
    rows = fx.Recording(fx.Signals(kl=zeros), zeros + 1)
    with flushing_subnormals() if flushes_while_calibrating else nullcontext():
        policy = fx.calibrate(p.KlBelow, rows, max_mean_rounds=2)
    assert fx.evaluate(policy, rows).mean_rounds == 2
    with flushing_subnormals():
        assert fx.evaluate(policy, rows).mean_rounds == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("flushes", [True, False])
@pytest.mark.parametrize(("kind", "gate"), CASES)
def test_every_point_is_exact_around_zero(kind, gate, dtype, flushes):
    tiny, rows = torch.finfo(dtype).tiny, hard_rows(60, gate=gate, dtype=dtype)
    near = torch.tensor([0, -0.0, tiny / 4, tiny, 2 * tiny], dtype=dtype)
    for name, values in vars(rows.signals).items():
        if values is not None and values.is_floating_point():
            small = near[torch.randint(5, values.shape)]
            if name in ("cosine", "gate_logits"):
                small *= torch.randn(values.shape).sign()
            values.copy_(small.where(torch.rand(values.shape) < 0.5, values))
    typed = [tiny, 2 * tiny, 0.5] + [0, tiny / 2] * (kind is not p.CdfThreshold)
    with flushing_subnormals() if flushes else nullcontext():
        whole = checked_points(fx.sweep(kind, rows), rows)
        assert set(checked_points(fx.sweep(kind, rows, thresholds=typed), rows)) <= set(whole)


def test_a_sweep_prints_as_a_table():
    def lines(curve):
        return [" ".join(line.split()) for line in str(curve).splitlines()]

    assert lines(fx.sweep(p.FixedDepth, EXAMPLE, EXAMPLE_CORRECT, thresholds=[2, 4]))[1:] == [
        "point setting mean rounds accuracy",
        "0 2 2.00 100.00%",
        "1 4 4.00 0.00%",
        "full depth 0.00%",
        "oracle 100.00%",
    ]
    curve = fx.sweep(
        p.EntropyBelow, fx.Signals(entropy=torch.rand(500, 4)), loss=torch.rand(500, 4)
    )
    title, _, *points, _, _ = lines(curve)
    assert title == f"EntropyBelow on 500 rows: 16 of {len(curve)} points"
    assert [line.split()[2] for line in points] == [f"{4 - k / 5:.2f}" for k in range(16)]
