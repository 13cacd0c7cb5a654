"""The halting kernels against the float64 reference, and that reference against fractions."""

import random
from dataclasses import asdict
from fractions import Fraction
from itertools import accumulate

import fastexit as fx
import pytest
import torch
from fastexit import _native
from fastexit._core.gates import MAX_ROUNDS, TAILS

from tests.gate_jobs import (
    DTYPES,
    LAYOUTS,
    SHAPES,
    assert_relatively_close,
    assert_rows_close,
    make_gates,
    rounding,
    rounds_first,
)

KINDS = ["probs", "logits"]
DIFFERENTIABLE = ["reach", "mass", "cdf", "expected_rounds", "act_weights", "act_remainder"]


def random_options(chooser, rows, rounds, device):
    """Drawn on the CPU, so that no device meets a tie that the others do not."""
    budgets = torch.randint(1, rounds + 2, (rows,)).to(device)
    return {
        "tail": chooser.choice(TAILS),
        "min_rounds": chooser.choice([1, chooser.randint(1, rounds)]),
        "max_rounds": chooser.choice([None, chooser.randint(1, rounds), budgets]),
        "threshold": chooser.choice([0.7, 1 - torch.rand(rows).to(device)]),
        "uniform": torch.rand(rows).to(device),
        "act_eps": 0.01,
    }


def act_eps_without_ties(probs, options):
    """float32 has more slack for ties than float64, so near one the two rightly differ."""
    slack = 2 * probs.shape[-1] * torch.finfo(torch.float32).eps
    limits = {name: options[name] for name in ("min_rounds", "max_rounds")}

    def index(eps):
        return fx.reference.act(probs=probs.double(), eps=eps, **limits).index

    candidates = (k / 100 for k in range(1, 100))
    return next(eps for eps in candidates if torch.equal(index(eps), index(eps + slack)))


def outputs_and_gradient(ops, kind, gates, options, names, seed):
    gates = gates.detach().requires_grad_()
    outputs = vars(ops.halt(**{kind: gates}, **options))
    generator = torch.Generator().manual_seed(seed)
    grads = [torch.randn(outputs[name].shape, generator=generator) for name in names]
    total = sum(
        (outputs[name] * grad.to(gates.device)).sum()
        for name, grad in zip(names, grads, strict=True)
    )
    return outputs, torch.autograd.grad(total + 0 * gates.nan_to_num().sum(), gates)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", SHAPES)
def test_outputs_and_gradients_match_the_reference(backend, path, kind):
    rows, rounds = SHAPES[path]
    chooser = random.Random(f"{path} {kind}")
    for seed, layout in enumerate(LAYOUTS if rounds < 1000 else LAYOUTS[:2]):
        dtype = chooser.choice(DTYPES)
        gates = layout(make_gates(kind, (rows, rounds), dtype, backend.device))
        options = random_options(chooser, rows, rounds, backend.device)
        if kind == "probs" and dtype != torch.float64:
            options["act_eps"] = act_eps_without_ties(gates, options)
        names = chooser.sample(DIFFERENTIABLE, chooser.randint(1, len(DIFFERENTIABLE)))
        found, grad = outputs_and_gradient(fx, kind, gates, options, names, seed)
        wanted, wanted_grad = outputs_and_gradient(
            fx.reference, kind, gates.double(), options, names, seed
        )
        tolerance = rounding(found["mass"].dtype, rounds)
        for name in ("reach", "mass", "cdf", "expected_rounds"):
            assert_relatively_close(found[name], wanted[name], tolerance)
        for name in ("threshold_index", "sample_index", "act_index"):
            assert torch.equal(found[name], wanted[name]), name
        assert_rows_close(found["act_weights"], wanted["act_weights"], tolerance, floor=1)
        assert torch.allclose(
            found["act_remainder"].double(), wanted["act_remainder"], 0, tolerance
        )
        assert grad.dtype == dtype
        # Renormalizing divides the rounding of a sum over the rounds by the row's total mass.
        total = fx.reference.halt(**{kind: gates}, **options | {"tail": "drop"}).cdf[:, -1:]
        magnified = kind == "probs" and options["tail"] == "renormalize"
        assert_rows_close(grad, wanted_grad, 4 * tolerance, floor=1 / total if magnified else 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("shape", [(70, 6), (66, 300)])
def test_log_mass_matches_the_reference(backend, kind, tail, shape):
    gates = make_gates(kind, shape, device=backend.device).requires_grad_()
    exact = gates.detach().double().requires_grad_()
    options = {"log": True, "tail": tail, "min_rounds": 2, "max_rounds": shape[1] - 1}
    found = fx.exit_mass(**{kind: gates}, **options)
    wanted = fx.reference.exit_mass(**{kind: exact}, **options)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=2e-6)
    grad = torch.randn_like(found)
    found.backward(grad)
    wanted.backward(grad.double())
    assert_rows_close(gates.grad, exact.grad, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", SHAPES)
def test_single_ops_give_the_bits_of_halt(backend, path, kind):
    rows, rounds = SHAPES[path]
    chooser = random.Random(path)
    for layout in LAYOUTS[:2]:
        options = random_options(chooser, rows, rounds, backend.device)
        shared = {kind: layout(make_gates(kind, (rows, rounds), torch.bfloat16, backend.device))}
        h = fx.halt(**shared, **options)
        shared |= {name: options[name] for name in ("min_rounds", "max_rounds")}
        assert torch.equal(fx.exit_mass(**shared, tail=options["tail"]), h.mass)
        index = fx.threshold_exit(**shared, threshold=options["threshold"])
        assert torch.equal(index, h.threshold_index)
        assert torch.equal(fx.sample_exit(**shared, uniform=options["uniform"]), h.sample_index)
        act = fx.act(**shared)
        assert torch.equal(act.weights, h.act_weights)
        assert torch.equal(act.ponder_cost, h.act_index + 1 + h.act_remainder)


@pytest.mark.parametrize("rounds", [4, 21, 270])
def test_a_row_has_the_same_bits_in_any_batch_and_layout(backend, rounds):
    gates = make_gates("logits", (131, rounds), device=backend.device)

    def run(gates):
        gates = gates.detach().requires_grad_()
        h = fx.halt(logits=gates, threshold=0.8, act_eps=0.01)
        grad = torch.autograd.grad((h.mass**2 + h.act_weights**2).sum(), gates)[0]
        return [grad, *(x for x in vars(h).values() if x is not None)]

    whole = run(gates)
    for layout in LAYOUTS:
        assert all(map(torch.equal, run(layout(gates)), whole))
    for part in (slice(130, None), slice(7, 90)):
        assert all(map(torch.equal, run(gates[part]), (x[part] for x in whole)))


def test_the_most_rounds(backend):
    assert _native.max_rounds == MAX_ROUNDS
    stop = 2.0**-14
    gates = torch.full((2, MAX_ROUNDS), stop, dtype=torch.float64, device=backend.device)
    h = fx.halt(probs=gates.requires_grad_())
    h.mass[:, -1].sum().backward()
    assert h.mass[1, -1].item() == pytest.approx((1 - stop) ** (MAX_ROUNDS - 1), rel=1e-10)
    slope = torch.full_like(gates[:, 1:], -((1 - stop) ** (MAX_ROUNDS - 2)))
    assert_relatively_close(gates.grad[:, :-1], slope, 1e-10)


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_the_rounds_axis_stays_where_it_was(backend, dim):
    gates = make_gates("logits", (5, 6, 7), device=backend.device)
    found = fx.halt(logits=gates, dim=dim, threshold=0.5, act_eps=0.1)
    last = fx.halt(logits=gates.movedim(dim, -1).contiguous(), threshold=0.5, act_eps=0.1)
    for name, value in vars(last).items():
        if value is not None:
            moved = value.movedim(-1, dim) if value.dim() == 3 else value
            assert torch.equal(getattr(found, name), moved)


def test_outputs_keep_a_rounds_first_layout(backend):
    gates = rounds_first(make_gates("logits", (3, 5, 4), device=backend.device))
    assert fx.exit_mass(logits=gates.requires_grad_()).mul_(2).stride() == gates.stride()


def test_odd_gradients(backend):
    gates = make_gates("logits", (40, 5), torch.float64, backend.device).requires_grad_()
    for pick in (
        lambda h: h.reach.sum(),
        lambda h: h.cdf.T[2].sum(),
        lambda h: (h.mass.sum(0) ** 2).sum(),
        lambda h: h.act_remainder[::3].sum(),
    ):
        found, wanted = (
            torch.autograd.grad(pick(ops.halt(logits=gates, act_eps=0.2)), gates)[0]
            for ops in (fx, fx.reference)
        )
        assert wanted.abs().max() > 1e-3
        torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_at_certain_gates_match_the_reference(backend, kind, tail):
    levels = [0, 0.3, 1] if kind == "probs" else [-torch.inf, 0.3, torch.inf]
    gates = torch.cartesian_prod(*[backend.tensor(levels, torch.float64)] * 4)
    options = {"tail": tail, "act_eps": 0.01}
    (_, found), (_, wanted) = (
        outputs_and_gradient(ops, kind, gates, options, DIFFERENTIABLE, 0)
        for ops in (fx, fx.reference)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-13)


def halt_in_fractions(stops, tail, first, last, threshold, draw, eps):
    stops = [a if first <= t <= last else 0 for t, a in enumerate(stops)]
    forced = [*stops[:last], 1, *stops[last + 1 :]]
    reach = [*accumulate(forced[:-1], lambda r, a: r * (1 - a), initial=Fraction(1))]
    decided = [r * a for r, a in zip(reach, forced, strict=True)]
    mass = [r * a for r, a in zip(reach, stops, strict=True)]
    if tail == "force" or (tail == "renormalize" and not any(mass)):
        mass = decided
    elif tail == "renormalize":
        mass = [q / sum(mass) for q in mass]
    act_index = next(t for t, total in enumerate(accumulate(forced)) if total >= 1 - eps)
    remainder = 1 - sum(forced[:act_index])
    return {
        "reach": reach,
        "mass": mass,
        "cdf": [*accumulate(mass)],
        "expected_rounds": sum(t * q for t, q in enumerate(decided, 1)),
        "threshold_index": next(t for t, c in enumerate(accumulate(decided)) if c >= threshold),
        "sample_index": next(t for t, c in enumerate(accumulate(decided)) if c > draw),
        "act_weights": [*forced[:act_index], remainder, *[0] * (len(stops) - act_index - 1)],
        "act_index": act_index,
        "act_remainder": remainder,
    }


def test_the_reference_matches_exact_fractions():
    chooser = random.Random(0)
    for _ in range(300):
        # Eighths are exact in floating point, and make many ties.
        stops = [Fraction(chooser.randint(0, 8), 8) for _ in range(chooser.randint(1, 7))]
        least, most = (chooser.randint(1, len(stops)) for _ in range(2))
        threshold, draw = Fraction(chooser.randint(1, 8), 8), Fraction(chooser.randint(0, 7), 8)
        tail = chooser.choice(TAILS)
        exact = halt_in_fractions(
            stops, tail, min(least, most) - 1, most - 1, threshold, draw, Fraction(1, 8)
        )
        found = fx.reference.halt(
            probs=torch.tensor([float(a) for a in stops], dtype=torch.float64),
            threshold=float(threshold),
            uniform=torch.tensor(float(draw)),
            act_eps=0.125,
            tail=tail,
            min_rounds=least,
            max_rounds=most,
        )
        for name, value in asdict(found).items():
            assert value.tolist() == pytest.approx(exact[name], rel=1e-14, abs=0), name
