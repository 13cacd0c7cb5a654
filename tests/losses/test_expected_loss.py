"""The expected loss against the float64 reference, and against values worked out by hand."""

import random
from math import inf, log, nan

import fastexit as fx
import pytest
import torch
from fastexit._core import objective
from fastexit.losses import expected_loss, geometric_prior
from pytest import approx
from torch.testing import assert_close

from tests.gate_jobs import DTYPES, LAYOUTS, SHAPES, assert_rows_close, make_gates, rounding

EXAMPLE = [0.2, 0.5, 0.75, 1.0]


@pytest.fixture
def loss(ops):
    return fx.reference.expected_loss if ops.name == "reference" else expected_loss


def with_gradients(function, losses, kind, gates, **options):
    losses, gates = losses.detach().requires_grad_(), gates.detach().requires_grad_()
    value = function(losses, **{kind: gates}, **options)
    weights = torch.linspace(1, 2, value.numel(), device=value.device).view(value.shape)
    total = (value * weights).sum() + 0 * gates.nan_to_num().sum()
    return value.detach(), *torch.autograd.grad(total, (losses, gates))


@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize("path", SHAPES)
def test_matches_the_reference(backend, path, kind):
    (rows, rounds), device = SHAPES[path], backend.device
    chooser = random.Random(f"{path} {kind}")
    for layout in LAYOUTS if rounds < 1000 else LAYOUTS[:1]:
        dtype = chooser.choice(DTYPES)
        gates = layout(make_gates(kind, (rows, rounds), dtype, device))
        # Drawn on the CPU, so that every device gets the same case.
        layout_of_losses, of_losses = (
            chooser.choice(LAYOUTS),
            chooser.choice([dtype, torch.float32]),
        )
        losses = layout_of_losses(1 + torch.rand_like(gates.cpu(), dtype=of_losses).to(device))
        budgets = torch.randint(1, rounds + 2, (rows,)).to(device)
        options = {
            "exit_entropy_weight": chooser.choice([0, 0.1]),
            "prior": geometric_prior(1 / (rounds + 1), rounds, "drop", dtype=torch.float64),
            "prior_weight": chooser.choice([0, 0.2]),
            "round_cost": chooser.choice([0, 0.3 / rounds]),
            "mask": chooser.choice([None, torch.arange(rows, device=device) % 3 != 1]),
            "reduction": chooser.choice(["mean", "sum", "none"]),
            "tail": chooser.choice(["force", "renormalize"]),
            "min_rounds": chooser.choice([1, chooser.randint(1, rounds)]),
            "max_rounds": chooser.choice([None, chooser.randint(1, rounds), budgets]),
        }
        value, grad_losses, grad_gates = with_gradients(
            expected_loss, losses, kind, gates, **options
        )
        wanted = with_gradients(
            fx.reference.expected_loss, losses.double(), kind, gates.double(), **options
        )
        tolerance = rounding(value.dtype, rounds)
        assert_close(value.double(), wanted[0], rtol=4 * tolerance, atol=0)
        assert (grad_losses.dtype, grad_gates.dtype) == (losses.dtype, dtype)
        assert_rows_close(grad_losses, wanted[1], tolerance)
        assert_rows_close(grad_gates, wanted[2], 8 * tolerance, floor=wanted[1].sum(-1, True))


@pytest.mark.parametrize("tail", ["force", "renormalize"])
@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_certain_gates_match_the_reference(backend, kind, tail):
    levels = [0, 0.3, 1] if kind == "probs" else [-inf, 0.3, inf]
    gates = torch.cartesian_prod(*[backend.tensor(levels, torch.float64)] * 4)
    losses = torch.rand_like(gates)
    unused = fx.exit_mass(**{kind: gates}, tail=tail) == 0
    losses[unused & (torch.rand_like(gates) < 0.5)] = nan
    options = {"exit_entropy_weight": 0.1, "round_cost": 0.2, "tail": tail, "reduction": "none"}
    options |= {"prior": geometric_prior(0.2, 4, dtype=torch.float64), "prior_weight": 0.3}
    found = with_gradients(expected_loss, losses, kind, gates, **options)
    assert_close(found, with_gradients(fx.reference.expected_loss, losses, kind, gates, **options))


@pytest.mark.parametrize("tail", ["force", "renormalize"])
@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize("learned_prior", [False, True])
def test_gradcheck(device, kind, tail, learned_prior):
    def loss(losses, gates, prior):
        options = {"exit_entropy_weight": 0.1, "prior_weight": 0.2, "round_cost": 0.3, "tail": tail}
        budgets = torch.tensor([3, 4], device=device)
        return expected_loss(losses, **{kind: gates}, prior=prior, max_rounds=budgets, **options)

    gates = make_gates(kind, (2, 4), torch.float64, device).requires_grad_()
    prior = geometric_prior(0.3, 4, dtype=torch.float64, device=device)
    inputs = torch.rand_like(gates).requires_grad_(), gates, prior.requires_grad_(learned_prior)
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)


def test_each_term_on_the_worked_example(ops, loss):
    a, zeros = ops.tensor(EXAMPLE), ops.tensor([0.0] * 4)
    assert loss(ops.tensor([1.0, 0, 0, 1]), probs=a).item() == approx(0.3)
    assert loss(zeros, probs=a, round_cost=1).item() == approx(2.3)
    entropy = -sum(q * log(q) for q in (0.2, 0.4, 0.3, 0.1))
    assert loss(zeros, probs=a, exit_entropy_weight=1).item() == approx(-entropy)


@pytest.mark.parametrize(
    "tail, kl", [("renormalize", 0.092715), ("force", 0.458727), ("drop", 0.619670)]
)
def test_the_priors_tail(ops, loss, tail, kl):
    options = {"prior": geometric_prior(0.2, 4, tail), "prior_weight": 1}
    found = loss(ops.tensor([0.0] * 4), probs=ops.tensor(EXAMPLE), **options)
    assert found.item() == approx(kl, abs=1e-6)


def test_a_budget_cuts_and_renormalizes_the_prior(ops, loss):
    a, zeros = ops.tensor([EXAMPLE] * 2), ops.tensor([[0.0] * 4] * 2)
    options = {"prior": geometric_prior(0.2, 4), "prior_weight": 1, "reduction": "none"}
    cut = 0.2 * log(0.2 / (5 / 9)) + 0.8 * log(0.8 / (4 / 9))
    assert loss(zeros, probs=a, max_rounds=2, **options).tolist() == approx([cut] * 2, abs=1e-6)
    found = loss(zeros, probs=a, max_rounds=ops.tensor([2, 4]), **options)
    assert found.tolist() == approx([cut, 0.092715], abs=1e-6)


def test_saturated_gate(ops, loss):
    z, uniform = ops.tensor([7, 0, 0], torch.bfloat16), ops.tensor([1 / 3] * 3)
    value, _, grad = with_gradients(loss, z * 0, "logits", z, prior=uniform, prior_weight=1)
    assert value.item() == approx(1.090692, rel=1e-5)
    assert grad.tolist() == approx([0.0070025, 0, 0], rel=2**-8, abs=1e-8)


def test_a_massless_round_counts_only_a_finite_loss(ops, loss):
    a = ops.tensor([0.0, 0, 1, 0.5])
    value, grad_losses, grad = with_gradients(loss, ops.tensor([5, nan, 2, inf]), "probs", a)
    assert (value, grad_losses.tolist(), grad.tolist()) == (2, [0, 0, 1, 0], [3, -2, 2, 0])


def test_mass_that_the_prior_forbids(ops, loss):
    options = {"prior": ops.tensor([1.0, 0]), "prior_weight": 1, "reduction": "none"}
    a = ops.tensor([[1.0, 1], [0.5, 1]])
    assert loss(a * 0, probs=a, **options).tolist() == [0, inf]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_masked_rows_may_hold_nan(ops, loss, dtype):
    z, losses = ops.tensor([[0.0, 0], [nan, nan]]), ops.tensor([[1.0, 3], [nan, inf]])
    found = with_gradients(loss, losses, "logits", z, mask=ops.tensor([1, 0], dtype))
    assert [x.tolist() for x in found] == [2, [[0.5, 0.5], [0, 0]], [[-0.5, 0], [0, 0]]]
    found = with_gradients(loss, losses, "logits", z, mask=ops.tensor([0, 0], dtype))
    assert [x.abs().sum() for x in found] == [0, 0, 0]


def test_either_gradient_alone(backend):
    z, losses = torch.randn(2, 4, 70, device=backend.device)
    _, *both = with_gradients(expected_loss, losses, "logits", z, dim=0)
    for tensor, wanted in zip((losses, z), both, strict=True):
        tensor.requires_grad_()
        assert torch.equal(
            torch.autograd.grad(expected_loss(losses, logits=z, dim=0), tensor)[0], wanted
        )
        tensor.requires_grad_(False)


def test_the_sum_does_not_depend_on_the_threads(backend):
    z, losses = torch.randn(2, 30_001, 4, device=backend.device)
    threads, totals = torch.get_num_threads(), set()
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        totals.add(expected_loss(losses, logits=z, reduction="sum").item())
    assert len(totals) == 1


@pytest.mark.parametrize("function", [expected_loss, fx.reference.expected_loss])
@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"losses": torch.ones(2)}, ValueError, r"one value a gate, shape \[2, 3\].*got \[2\]"),
        ({"losses": torch.ones(2, 3).long()}, TypeError, "losses must have one of the dtypes"),
        ({"tail": "drop"}, ValueError, "cannot take tail='drop'"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"prior_weight": 0.1}, ValueError, "needs a prior="),
        ({"prior": torch.ones(4)}, ValueError, r"one probability a round, shape \[3\]"),
        ({"prior": -torch.ones(3), "prior_weight": 1}, ValueError, r"prior must be in \[0, 1\]"),
        ({"prior": torch.ones(3), "prior_weight": 1}, ValueError, "sum to at most 1, got 3"),
        ({"round_cost": nan}, ValueError, "round_cost must be finite"),
        ({"mask": torch.ones(3)}, ValueError, "mask must have one value a row"),
        ({"mask": torch.tensor([1, -100])}, ValueError, "only 0 and 1, got -100"),
        ({"probs": torch.full((2, 3), 2.0)}, ValueError, "pass them as logits="),
    ],
)
def test_bad_input(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**{"losses": torch.ones(2, 3), "probs": torch.ones(2, 3), **changes})


def test_geometric_prior():
    assert geometric_prior(0.2, 4, "drop").tolist() == approx([0.2, 0.16, 0.128, 0.1024])
    assert geometric_prior(1, 3).tolist() == [1, 0, 0]
    assert geometric_prior(0.2, 4).dtype == torch.float32
    long = geometric_prior(0.2, 1000)
    zeros = torch.zeros(1000)
    assert expected_loss(zeros, logits=zeros - 9, prior=long, prior_weight=1).isfinite()
    for arguments, message in [((0, 4), "rate"), ((0.5, 0), "rounds"), ((0.5, 5000), "underflows")]:
        with pytest.raises(ValueError, match=message):
            geometric_prior(*arguments)
    with pytest.raises(TypeError, match="dtype must be None or one of"):
        geometric_prior(0.2, 4, dtype=torch.int64)


def test_tensor_weights_anneal_in_one_compiled_graph(device):
    z, losses = torch.randn(2, 5, 4, device=device)
    options = {"logits": z, "prior": geometric_prior(0.2, 4, device=device), "round_cost": 0.1}

    def loss(weight):
        return expected_loss(losses, exit_entropy_weight=weight, prior_weight=2 * weight, **options)

    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for weight in (0.1, 0.05):
            assert_close(compiled(torch.tensor(weight)), loss(weight))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prior_reaches_a_graph_without_a_copy(monkeypatch, dtype):
    prior, cpu = geometric_prior(0.2, 4, dtype=dtype), torch.device("cpu")
    monkeypatch.setattr(objective, "_is_capturing", lambda _: True)
    with torch.profiler.profile() as profile:
        uploaded = objective.upload_prior(prior, cpu)
    names = [event.name for event in profile.events()]
    assert names.count("aten::fill_") == 4 and "aten::copy_" not in names
    assert_close(uploaded, prior, rtol=0, atol=0)
    with pytest.raises(ValueError, match="to be learned in a CUDA graph, prior must be on"):
        objective.upload_prior(prior.requires_grad_(), cpu)


def test_fake_cuda_gates_take_a_prior_from_the_cpu_without_a_card():
    with torch._subclasses.FakeTensorMode():
        z = torch.empty(5, 4, device="cuda")
        loss = expected_loss(z, logits=z, prior=torch.ones(4) / 4, prior_weight=0.1, max_rounds=2)
    assert (loss.shape, loss.device) == ((), z.device)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [torch.Tensor.cpu, torch.Tensor.pin_memory, torch.Tensor.cuda])
@pytest.mark.parametrize("budgets", [False, True])
def test_graph_replay_with_a_prior_from_anywhere(place, budgets):
    z, losses = torch.randn(2, 100, 4, device="cuda")
    options = {"prior": place(geometric_prior(0.2, 4)), "prior_weight": 0.5}
    options["max_rounds"] = torch.randint(1, 5, (100,), device="cuda") if budgets else 3
    with_gradients(expected_loss, losses, "logits", z, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # It fails on any sync with the host.
        found = with_gradients(expected_loss, losses, "logits", z, **options)
    z.normal_()
    graph.replay()
    assert_close(found, with_gradients(fx.reference.expected_loss, losses, "logits", z, **options))


LATE_PRIOR, CUT = [0, 0, 0.5, 0.5], "max_rounds cuts the prior to nothing"


@pytest.mark.parametrize("weight", [1, torch.tensor(1.0)], ids=["number", "tensor"])
def test_a_prior_cut_to_nothing(ops, loss, weight):
    z = ops.tensor([[0.0] * 4] * 3)
    options = {"logits": z, "prior": torch.tensor(LATE_PRIOR), "prior_weight": weight}
    with pytest.raises(ValueError, match=rf"{CUT}.*got 2 at \[\]"):
        loss(z, max_rounds=2, **options)
    options |= {"max_rounds": ops.tensor([4, 2, 3], torch.uint8), "validate": ops.name == "cuda"}
    with pytest.raises(ValueError, match=rf"{CUT}.*got 2 at \[1\]"):
        loss(z, **options)
    # The row that does not count is no fault. The others exit at round 3, or at 3 and 4 alike.
    found = loss(z, mask=ops.tensor([1, 0, 1]), min_rounds=3, reduction="none", **options)
    assert found.tolist() == approx([0, 0, 0], abs=1e-6)


def test_a_prior_that_is_not_cut_or_not_used_is_not_refused(ops, loss):
    z, late = ops.tensor([0.0] * 4), ops.tensor(LATE_PRIOR)
    assert loss(z + 1, logits=z, prior=late, max_rounds=2).item() == approx(1)
    for max_rounds in (4, 10**12, ops.tensor(9)):
        assert loss(z, logits=z, prior=z, prior_weight=1, max_rounds=max_rounds) == inf


def test_a_prior_cut_to_nothing_is_refused_when_compiled_and_before_its_upload():
    options = {"prior": torch.tensor(LATE_PRIOR), "prior_weight": 1, "max_rounds": 2}
    compiled = torch.compile(expected_loss, fullgraph=True, backend="aot_eager")
    for function, device in ((compiled, "cpu"), (expected_loss, "meta")):
        z = torch.zeros(4, device=device)
        with pytest.raises(ValueError, match=CUT):
            function(z, logits=z, **options)
