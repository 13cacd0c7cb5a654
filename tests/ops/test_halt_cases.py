"""Hard inputs with values worked out by hand, on every kernel and on the reference."""

from math import inf, isnan, log, nan
from pathlib import Path

import fastexit as fx
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

EXAMPLE = [0.2, 0.5, 0.75, 1.0]
BF16 = torch.bfloat16
WIDE = [torch.float32, torch.float64]


def near(values, rel=1e-6):
    return approx(values, rel=rel, abs=0, nan_ok=True)


def gradient(output, gates):
    return torch.autograd.grad(output, gates)[0].tolist()


@pytest.mark.parametrize("dtype", WIDE)
def test_worked_example(ops, dtype):
    draw = ops.tensor(0.65)
    h = ops.halt(probs=ops.tensor(EXAMPLE, dtype), threshold=0.8, act_eps=0.01, uniform=draw)
    assert h.reach.tolist() == near([1, 0.8, 0.4, 0.1])
    assert h.mass.tolist() == near([0.2, 0.4, 0.3, 0.1])
    assert h.cdf.tolist() == near([0.2, 0.6, 0.9, 1])
    assert h.expected_rounds.item() == near(2.3)
    assert h.act_weights.tolist() == near([0.2, 0.5, 0.3, 0])
    assert h.act_remainder.item() == near(0.3)
    assert (h.threshold_index, h.sample_index, h.act_index) == (2, 2, 2)
    assert (h.mass.dtype, h.act_index.dtype) == (dtype, torch.int64)


def test_only_what_is_asked_for(ops):
    h = ops.halt(probs=ops.tensor(EXAMPLE))
    unasked = h.threshold_index, h.sample_index, h.act_weights, h.act_index, h.act_remainder
    assert unasked == (None,) * 5
    h = ops.halt(probs=ops.tensor(EXAMPLE), uniform=ops.tensor(0.3))
    assert (h.threshold_index, h.sample_index, h.act_index) == (None, 1, None)


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_exits_of_ouros_published_code(ops, threshold):
    recorded = load_file(Path(__file__).parents[1] / "data/ouro-tiny/expected.safetensors")
    index = ops.threshold_exit(logits=recorded["gate_logits"].to(ops.device), threshold=threshold)
    assert index.tolist() == recorded[f"index_threshold_{threshold}"].tolist()
    assert index.unique().numel() > 1


def test_saturated_gate(ops):
    z = ops.tensor([7, 0, 0], BF16, grad=True)
    log_mass = ops.exit_mass(logits=z, log=True)
    kl = (log_mass.exp() * (log_mass + log(3))).sum()
    assert kl.item() == near(1.090692, 1e-5)
    assert gradient(kl, z) == approx([0.0070025, 0, 0], rel=2**-8, abs=1e-8)


@pytest.mark.parametrize("first, dtype", [(7, BF16), (17, torch.float32), (3e38, torch.float32)])
def test_threshold_one_is_not_reached_by_rounding(ops, first, dtype):
    z = ops.tensor([first, 0, 0, 0], dtype)
    assert ops.threshold_exit(logits=z, threshold=1) == 3
    assert ops.halt(logits=z, threshold=ops.tensor(1.0)).threshold_index == 3


def test_threshold_one_is_reached_by_certainty_alone(ops):
    assert ops.threshold_exit(logits=ops.tensor([200, 200, inf, 0]), threshold=1) == 2
    almost = [1 - 2**-24] * 20  # Survival underflows.
    assert ops.threshold_exit(probs=ops.tensor([*almost, 1, 0.5]), threshold=1) == 20


def test_thresholds_keep_their_own_precision(ops):
    z = ops.tensor([15.0, 15.0, 0, 0])  # Survival is 3e-7, then 9e-14.
    assert ops.threshold_exit(logits=z, threshold=1 - 1e-9) == 1
    assert ops.threshold_exit(logits=z, threshold=ops.tensor(1 - 1e-9, torch.float64)) == 1
    assert ops.sample_exit(logits=z, uniform=ops.tensor(1 - 1e-9, torch.float64)) == 1


def test_rounded_threshold(ops):
    assert ops.threshold_exit(logits=ops.tensor([2.1875, 0, 0, 0], BF16), threshold=0.9) == 1


@pytest.mark.parametrize("dtype", WIDE)
def test_decimal_ties_count_as_reached(ops, dtype):
    example = ops.tensor(EXAMPLE, dtype)
    assert [ops.threshold_exit(probs=example, threshold=t) for t in (0.2, 0.6, 0.9)] == [0, 1, 2]
    a, b = torch.cartesian_prod(*[torch.arange(1, 100.0, 2).double()] * 2).to(ops.device).T
    probs = (torch.stack([a, b, a, a], -1) / 100).to(dtype)
    tie = ((10000 - (100 - a) * (100 - b)) / 10000).to(dtype)
    assert (ops.threshold_exit(probs=probs, threshold=tie) == 1).all()
    assert (ops.threshold_exit(probs=probs, threshold=tie + 5e-6) > 1).all()
    assert ops.act(probs=ops.tensor([0.33] * 5, dtype)).index == 2
    assert ops.act(probs=ops.tensor([0.1] * 12, dtype), eps=0.1).index == 8


def test_a_round_without_mass_reaches_no_threshold(ops):
    assert ops.threshold_exit(probs=ops.tensor([0, 0, 0.5, 1]), threshold=1e-9) == 2
    assert ops.threshold_exit(logits=ops.tensor([-inf, 0, 0]), threshold=1e-9) == 1


def test_lost_mass(ops):
    mass = ops.exit_mass(probs=ops.tensor([2**-9] * 4, BF16))
    assert mass.tolist() == near([0.001953125, 0.00194931, 0.00194550, 0.99415206], 3e-6)


def test_certain_stop(ops):
    a = ops.tensor([0.5, 1, 0.5, 0.5], grad=True)
    assert gradient(ops.halt(probs=a).expected_rounds, a) == [-1, -0.75, 0, 0]
    z = ops.tensor([0, inf, -inf, 0], grad=True)
    assert gradient(ops.halt(logits=z).expected_rounds, z) == [-0.25, 0, 0, 0]


def test_gradient_of_a_saturated_logit_is_not_rounded_away(ops):
    z = ops.tensor([30.0, 0], grad=True)
    assert gradient(ops.exit_mass(logits=z)[0], z) == near([9.357623e-14, 0])


def test_infinite_derivatives_of_log_mass_are_zero(ops):
    a = ops.tensor([0, 0.5, 1, 0.5], grad=True)
    log_mass = ops.exit_mass(probs=a, log=True)
    assert log_mass.tolist() == near([-inf, log(0.5), log(0.5), -inf])
    assert gradient(log_mass.sum(), a) == [-3, -2, 1, 0]


@pytest.mark.parametrize(
    "tail, mass",
    [
        ("force", [0.5, 0.25, 0.25]),
        ("drop", [0.5, 0.25, 0.125]),
        ("renormalize", [4 / 7, 2 / 7, 1 / 7]),
    ],
)
def test_tails_change_mass_and_cdf_only(ops, tail, mass):
    h = ops.halt(probs=ops.tensor([0.5] * 3), tail=tail, threshold=0.8)
    assert h.mass.tolist() == near(mass)
    assert h.cdf.tolist() == near([mass[0], sum(mass[:2]), sum(mass)])
    assert (h.expected_rounds, h.threshold_index) == (1.75, 2)


def test_renormalizing_without_mass(ops):
    assert ops.exit_mass(probs=ops.tensor([0.0] * 3), tail="renormalize").tolist() == [0, 0, 1]
    assert ops.exit_mass(logits=ops.tensor([-inf] * 3), tail="renormalize").tolist() == [0, 0, 1]
    assert ops.exit_mass(probs=ops.tensor([0.0] * 3), tail="drop").tolist() == [0, 0, 0]
    z = ops.tensor([-1000.0] * 4, grad=True)  # Every mass underflows, but their ratios exist.
    mass = ops.exit_mass(logits=z, tail="renormalize")
    assert mass.tolist() == [0.25] * 4
    assert gradient(mass[0], z) == [3 / 16, -1 / 16, -1 / 16, -1 / 16]
    assert ops.exit_mass(logits=z, tail="renormalize", log=True).tolist() == near([-log(4)] * 4)


def test_budgets(ops):
    a = ops.tensor([[nan, 0.5, 0.5, nan]] * 4, grad=True)
    h = ops.halt(
        probs=a, min_rounds=2, max_rounds=ops.tensor([1, 2, 3, 9]), threshold=0.1, act_eps=0
    )
    assert h.mass.tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0.5, 0.5, 0], [0, 0.5, 0.25, 0.25]]
    assert h.reach.tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0.5, 0], [1, 1, 0.5, 0.25]]
    assert h.threshold_index.tolist() == [0, 1, 1, 1]
    assert h.act_index.tolist() == [0, 1, 2, 2]
    expected = [[0] * 4, [0] * 4, [0, -1, 0, 0], [0, -1.5, -0.5, 0]]
    assert gradient(h.expected_rounds.sum(), a) == expected


@pytest.mark.parametrize("kind, half", [("probs", 0.5), ("logits", 0.0)])
def test_nan_stays_in_its_row(ops, kind, half):
    gates = ops.tensor([[half, nan, half, half], [half] * 4, [half, half, nan, half]], grad=True)
    h = ops.halt(**{kind: gates}, threshold=0.7, act_eps=0.01, uniform=ops.tensor([0.6] * 3))
    assert h.mass[0].tolist() == near([0.5, nan, nan, nan])
    assert h.cdf[0].tolist() == near([0.5, nan, nan, nan])
    assert h.mass[1].tolist() == [0.5, 0.25, 0.125, 0.125]
    for index in (h.threshold_index, h.sample_index, h.act_index):
        assert index.tolist() == [3, 1, 1]
    assert isnan(h.act_remainder[0].item())
    assert h.act_weights[2].tolist() == [0.5, 0.5, 0, 0]
    assert gradient(ops.act(**{kind: gates}).ponder_cost.sum(), gates)[2][1:] == [0, 0, 0]
    assert not any(map(isnan, gradient(h.expected_rounds.sum(), gates)[1]))


def test_act_after_the_stop(ops):
    assert ops.act(probs=ops.tensor([0.995, 0.5, 0.5, 0.5])).weights.tolist() == [1, 0, 0, 0]


def test_act_never_crosses(ops):
    assert ops.act(probs=ops.tensor([0.1] * 4)).weights.tolist() == near([0.1, 0.1, 0.1, 0.7])


def test_act_cost(ops):
    a = ops.tensor(EXAMPLE, grad=True)
    cost = ops.act(probs=a).ponder_cost
    assert cost.item() == near(3.3)
    assert gradient(cost, a) == [-1, -1, 0, 0]


def test_long_act(ops):
    assert ops.act(probs=ops.tensor([2**-9] * 600, BF16)).index == 506


@pytest.mark.parametrize("draw", [0.0, 0.5, 1 - 2**-24])
def test_impossible_round_is_never_sampled(ops, draw):
    assert ops.sample_exit(probs=ops.tensor([0.0, 1, 0, 0]), uniform=ops.tensor(draw)) == 1


def test_samples_follow_the_mass_and_the_generator(ops):
    gates = ops.tensor(EXAMPLE).expand(10_000, 4)
    first, again = (
        ops.sample_exit(probs=gates, generator=torch.Generator(ops.device).manual_seed(1))
        for _ in range(2)
    )
    assert torch.equal(first, again)
    assert (first.bincount() / 10_000).tolist() == approx([0.2, 0.4, 0.3, 0.1], abs=0.015)


def test_offset_view(ops):
    z = ops.tensor([0] * 9, BF16)[1:].view(2, 4)
    assert ops.exit_mass(logits=z).tolist() == [[0.5, 0.25, 0.125, 0.125]] * 2


@pytest.mark.slow
def test_past_32_bit_offsets(device):
    z = torch.zeros(2**29 + 1, 4, dtype=BF16, device=device)
    z[-1, 0] = inf
    index = fx.threshold_exit(logits=z, threshold=0.8)
    assert index[-1] == 0
    assert [bound.item() for bound in index[:-1].aminmax()] == [2, 2]
