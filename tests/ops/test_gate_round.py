"""Deciding round by round gives what the halting kernel gives, bit for bit."""

from math import inf, nan

import fastexit as fx
import pytest
import torch
from fastexit.policies import Act, CdfThreshold, Sampled

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OPS = {"threshold_round": CdfThreshold(0.7), "sample_round": Sampled(), "act_round": Act()}


def hard_gates(kind, dtype, device, rows=301, rounds=7):
    """Not a whole number of vectors or blocks. Tenths make ties, and some gates are extreme."""
    if kind == "probs":
        gates, extremes = torch.randint(0, 6, (rows, rounds)).double() / 10, [0, 1, nan, 1e-9]
    else:
        gates, extremes = torch.randn(rows, rounds).double() * 2 - 1, [-inf, inf, nan, 120, -120]
    chosen = torch.tensor(extremes).double()[torch.randint(len(extremes), gates.shape)]
    return torch.where(torch.rand(gates.shape) < 0.05, chosen, gates).to(device, dtype)


def run_live(policy, kind, gates):
    """The index, and for ACT the weights."""
    rows, rounds = gates.shape
    memory = policy.start(rows, gates.device)
    index, weights = torch.full((rows,), rounds, device=gates.device), []
    for k in range(rounds):
        memory, stop = policy.step(memory, fx.Signals(**{f"gate_{kind}": gates[:, k]}), k)
        exits = stop | (k == rounds - 1)
        if isinstance(policy, Act):
            weights.append(torch.where(index == rounds, policy.weight(memory, exits), 0))
        index = torch.where(exits, index.clamp(max=k), index)
    return index, torch.stack(weights, -1) if weights else None


@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_same_exits_as_the_batch_kernel(backend, kind, dtype):
    gates = hard_gates(kind, dtype, backend.device)
    for min_rounds in (1, 3):
        given = {kind: gates, "min_rounds": min_rounds}
        # A threshold on one row's own cdf is as near to a tie as rounding allows.
        own = fx.halt(**given).cdf[:8, 3].nan_to_num(0.5).clamp(min=1e-3).tolist()
        for threshold in (0.1, 0.28, 0.5, 0.999, 1.0, *own):
            index, _ = run_live(CdfThreshold(threshold, min_rounds=min_rounds), kind, gates)
            assert torch.equal(index, fx.threshold_exit(**given, threshold=threshold))

        torch.manual_seed(1)
        index, _ = run_live(Sampled(min_rounds=min_rounds), kind, gates)
        torch.manual_seed(1)
        draws = torch.rand(len(gates), device=gates.device)
        assert torch.equal(index, fx.sample_exit(**given, uniform=draws))

        for eps in (0.0, 0.01, 0.1):
            index, weights = run_live(Act(eps, min_rounds=min_rounds), kind, gates)
            expected = fx.act(**given, eps=eps)
            assert torch.equal(index, expected.index)
            torch.testing.assert_close(
                weights, expected.weights.double(), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize("name", OPS)
def test_matches_the_reference_with_rows_at_different_rounds(backend, name, kind):
    # More rows than one thread takes. Under vmap the reference serves.
    gates = hard_gates(kind, torch.float64, backend.device, rows=16411, rounds=3)
    indices = torch.randint(0, 4, gates.shape, device=gates.device)
    op, memory = getattr(torch.ops.fastexit, name), OPS[name].start(len(gates), gates.device)
    for k in range(3):
        rest = kind == "logits", memory, 0, indices[:, k], 2, 0.35
        launches = backend.launches
        expected, fires = torch.vmap(lambda g, rest=rest: op(g, *rest))(gates[None, :, k])
        memory, stop = op(gates[:, k], *rest)
        assert backend.launches == launches + 1
        torch.testing.assert_close(memory, expected[0], rtol=1e-12, atol=1e-15, equal_nan=True)
        assert torch.equal(stop, fires[0]) and 0 < stop.sum() < len(stop)


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_act_weights_carry_the_gradient(backend, kind):
    gates = torch.rand(40, 5, dtype=torch.float64, device=backend.device) * 0.5
    gates = (gates if kind == "probs" else gates.logit()).index_fill(1, backend.tensor([0, 4]), nan)
    gates.requires_grad_()
    states = torch.randn_like(gates)
    _, weights = run_live(Act(min_rounds=2), kind, gates)
    expected = fx.act(**{kind: gates}, min_rounds=2).weights
    found, wanted = (torch.autograd.grad(w, gates, states)[0] for w in (weights, expected))
    torch.testing.assert_close(found, wanted)
    assert wanted.abs().sum() > 1


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_act_derivatives_that_start_from_a_zero_gradient(backend, kind):
    """`functional.jvp` and `hvp` differentiate a backward pass of zeros."""
    gates = torch.rand(6, 4, dtype=torch.float64, device=backend.device) * 0.3
    gates, direction = gates if kind == "probs" else gates.logit(), torch.randn_like(gates)

    def derivatives(weights):
        _, slope = torch.autograd.functional.jvp(weights, gates, direction)
        _, curve = torch.autograd.functional.hvp(lambda x: weights(x).square().sum(), gates, slope)
        return slope, curve

    wanted = derivatives(lambda x: fx.reference.act(**{kind: x}).weights)
    torch.testing.assert_close(derivatives(lambda x: run_live(Act(), kind, x)[1]), wanted)
    assert all(x.any() for x in wanted)


def test_a_probability_out_of_range(backend):
    policy, signals = CdfThreshold(0.5), fx.Signals(gate_probs=backend.tensor([0.9, 1.5]))
    if backend.is_cuda_kernel:
        assert policy.step(policy.start(2, backend.device), signals, 0)[1].tolist() == [True, False]
    else:
        with pytest.raises(ValueError, match=r"got 1.5 at \[1\].*logits"):
            policy.step(policy.start(2), signals, 0)


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name, device):
    gates = torch.randn(5, 2, device=device)[:, 0].requires_grad_(name == "act_round")
    args = gates, True, OPS[name].start(5, device), 1, None, 1, 0.5
    results = torch.library.opcheck(getattr(torch.ops.fastexit, name).default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("gates", "memory", "index", "message"),
    [
        (torch.zeros(3, 1), torch.ones(3, 1).double(), 0, r"shape \[3\], got \[3, 1\]"),
        (torch.zeros(4), torch.ones(3, 1).double(), 0, r"shape \[3\], got \[4\]"),
        (torch.zeros(3), torch.ones(3, 2).double(), 0, "this policy's own"),
        (torch.zeros(3), torch.ones(3, 1), 0, "memory must have one of the dtypes float64"),
        (torch.zeros(3).long(), torch.ones(3, 1).double(), 0, "the gate must have one of"),
        (torch.zeros(3), torch.ones(3, 1).double(), torch.zeros(2).long(), "round_index must be"),
        (torch.zeros(3), torch.ones(3, 1).double(), torch.zeros(3), "round_index must have"),
        (torch.zeros(3), torch.ones(3, 1).double(), -1, "round_index must be at least 0"),
    ],
)
def test_wrong_arguments(gates, memory, index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CdfThreshold(0.5).step(memory, fx.Signals(gate_logits=gates), index)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize(
    ("name", "index", "indices", "min_rounds", "setting", "message"),
    [
        ("threshold_round", 0, None, 1, 0.0, r"threshold must be in \(0, 1\], got 0"),
        ("threshold_round", 0, None, 1, nan, "got nan"),
        ("act_round", 0, None, 1, 5.0, r"eps must be in \[0, 1\), got 5"),
        ("sample_round", -5, None, 1, 0.0, "round_index must be at least 0, got -5"),
        ("sample_round", 0, torch.tensor([0, -1]), 1, 0.0, r"at least 0, got -1 at \[1\]"),
        ("act_round", 0, None, 0, 0.1, "min_rounds must be from 1"),
        ("act_round", 0, None, 2**40, 0.1, "min_rounds must be from 1"),  # 0 as a C int.
    ],
)
def test_the_op_checks_its_numbers(name, index, indices, min_rounds, setting, message, transformed):
    memory = OPS[name].start(2)

    def call(gates):
        op = getattr(torch.ops.fastexit, name)
        return op(gates, True, memory, index, indices, min_rounds, setting)

    with pytest.raises(ValueError, match=message):
        torch.vmap(call)(torch.zeros(1, 2)) if transformed else call(torch.zeros(2))
