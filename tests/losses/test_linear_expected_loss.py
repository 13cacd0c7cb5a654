"""`linear_expected_loss`, against torch's cross-entropy under the reference `expected_loss`."""

from math import inf, nan

import fastexit as fx
import pytest
import torch
from fastexit._core.checks import FLOAT_DTYPES, result_dtype
from fastexit.losses import linear_expected_loss
from fastexit.ops import head_chunks
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

from benchmarks.memory import peak_bytes
from tests.heads import (
    LEAVES,
    VOCABULARY,
    assert_near,
    both_passes,
    make_head,
    plain_loss,
    round_losses,
    small_chunks,  # noqa: F401
    widened,
)

pytestmark = pytest.mark.usefixtures("small_chunks")
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture
def loss_of(ops):
    return fx.reference.linear_expected_loss if ops.name == "reference" else linear_expected_loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_against_the_plain_objective(ops, loss_of, dtype, reduction):
    head = make_head(ops.device, dtype)
    factor = torch.randn(3, 5, device=ops.device) if reduction == "none" else 3.0
    options = {"factor": factor, "reduction": reduction, "exit_entropy_weight": 0.1}
    found = both_passes(loss_of, head, **options)
    assert [x.dtype for x in found] == [result_dtype(dtype)] + [dtype] * 4
    assert_near(found, both_passes(plain_loss, widened(head), **options), TOLERANCES[dtype])


@pytest.mark.parametrize(
    "options",
    [
        {"tail": "renormalize", "round_cost": 0.3},
        {"min_rounds": 2, "max_rounds": 3},
        {"max_rounds": torch.tensor([[1], [2], [9]])},
        {"prior": fx.losses.geometric_prior(0.2, 4), "prior_weight": torch.tensor(0.5)},
        {"mask": torch.tensor([[True], [False], [True]])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_keywords_of_expected_loss(ops, loss_of, options):
    head = make_head(ops.device)
    options = {k: x.to(ops.device) if torch.is_tensor(x) else x for k, x in options.items()}
    expected = both_passes(plain_loss, widened(head), **options)
    assert_near(both_passes(loss_of, head, **options), expected)


def as_list(states, **call):
    return linear_expected_loss(states.unbind(-2), **call)


def rounds_first(states, logits, **call):
    states, logits = states.movedim(-2, 0).contiguous(), logits.movedim(-1, 0)
    return linear_expected_loss(states, logits=logits, dim=0, **call)


def as_slices(states, weight, **call):
    states = torch.cat([states, states.detach() * nan], 1)[:, :5]
    return linear_expected_loss(states, weight.T.contiguous().T, **call)


def as_probs(logits, targets, **call):
    return linear_expected_loss(probs=logits.sigmoid(), targets=targets.int(), **call)


@pytest.mark.parametrize("form", [as_list, rounds_first, as_slices, as_probs])
def test_forms_of_the_arguments(device, form):
    head = make_head(device)
    assert_near(both_passes(form, head), both_passes(plain_loss, widened(head)))


# One row; many rounds in a chunk; chunks that are whole tiles of rows.
@pytest.mark.parametrize("rows, rounds, hidden", [((), 4, 16), ((2,), 40, 16), ((90,), 3, 200)])
def test_shapes(device, rows, rounds, hidden, monkeypatch):
    monkeypatch.setattr(head_chunks, "LEAST_CHUNK_BYTES", 1500 * hidden * (hidden > 100))
    head = make_head(device, rows=rows, rounds=rounds, hidden=hidden, ignored=0)
    assert_near(both_passes(linear_expected_loss, head), both_passes(plain_loss, widened(head)))


def test_the_losses_of_each_round(ops, loss_of):
    head = make_head(ops.device)
    loss, losses = loss_of(**head, return_losses=True)
    expected = round_losses(head["states"], head["weight"], head["targets"], head["bias"])
    assert_close(losses, expected)
    assert not losses.requires_grad
    losses.zero_()  # They are the caller's.
    found = torch.autograd.grad(loss, head["logits"])
    assert_near(found, both_passes(plain_loss, head)[-1:])
    turned = head | {"states": head["states"].movedim(2, 0), "logits": head["logits"].movedim(2, 0)}
    assert_close(loss_of(**turned, dim=0, return_losses=True)[1], expected.movedim(2, 0))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_round_needs_no_gate(ops, loss_of, reduction):
    head = make_head(ops.device, rows=(12,), ignored=0)
    del head["logits"]
    options = {"reduction": reduction, "ignore_index": int(head["targets"][0])}

    def ours(states, **call):
        return loss_of([states[:, -1]], **call, **options)

    def plain(states, weight, bias, targets):
        return cross_entropy(linear(states[:, -1], weight, bias), targets, **options)

    assert_near(both_passes(ours, head), both_passes(plain, head))


def products_in(call):
    """In units of one product over every row and round of `make_head`."""
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    total = 0
    for event in profile.events():
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            (rows, inner), (_, columns) = [x for x in event.input_shapes if len(x) == 2][
                event.name == "aten::addmm_" :
            ][:2]
            total += rows * inner * columns
    return total / (15 * 4 * 16 * VOCABULARY)


@pytest.mark.parametrize(
    "frozen, products",
    [((), 3), (("logits",), 3), (("weight",), 2), (("states",), 2), (("states", "weight"), 1)],
    ids=str,
)
def test_what_is_frozen_costs_no_product(device, frozen, products):
    head = make_head(device, ignored=0)
    del head["bias"]
    for name in frozen:
        head[name].requires_grad_(False)
    assert_near(both_passes(linear_expected_loss, head), both_passes(plain_loss, widened(head)))
    assert products_in(lambda: both_passes(linear_expected_loss, head)) == products


def test_the_bias_alone_learns(device):
    head = make_head(device)
    for name in ("states", "weight", "logits"):
        head[name].requires_grad_(False)
    assert_near(both_passes(linear_expected_loss, head), both_passes(plain_loss, widened(head)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_costs_one_product(device, mode):
    head = make_head(device, ignored=0)
    with mode():
        assert_close(linear_expected_loss(**head), plain_loss(**head))
        assert products_in(lambda: linear_expected_loss(**head)) == 1


def test_the_cpu_skips_ignored_rows():
    head = make_head(ignored=0)
    head["targets"][1:] = -100
    del head["bias"]
    assert products_in(lambda: both_passes(linear_expected_loss, head)) == 1


def test_a_tied_head(device):
    head = make_head(device)

    def tied(function):
        return lambda states, weight, **call: function(states + weight[:4], weight, **call)

    assert_near(both_passes(tied(linear_expected_loss), head), both_passes(tied(plain_loss), head))


def test_memory_grows_only_by_the_gradient_of_the_states(device):
    def beyond_the_gradient(tokens):
        head = make_head(device, rows=(tokens,), hidden=64)
        head["weight"], head["bias"] = torch.randn(2000, 64, device=device).requires_grad_(), None
        leaves = head["states"], head["weight"]
        peak = peak_bytes(lambda: torch.autograd.grad(linear_expected_loss(**head), leaves), device)
        return (peak - head["states"].nbytes) / head["weight"].nbytes

    # A chunk is smaller than the weight, and the weight's gradient is never copied.
    assert 1 < beyond_the_gradient(50) < 2 and beyond_the_gradient(300) < 2


def test_a_bfloat16_chunk_has_no_float32_twin(device):
    head = make_head(device, torch.bfloat16, rows=(48,), hidden=128, ignored=0)
    head["weight"], head["bias"] = head["weight"].new_ones(4096, 128), None
    chunk_bytes = 48 * 4 * 4096 * 2
    with torch.no_grad():
        assert 1 < peak_bytes(lambda: linear_expected_loss(**head), device) / chunk_bytes < 1.5


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_what_is_unused_may_hold_anything(ops, loss_of, reduction):
    head, mask = make_head(ops.device, ignored=0), ops.tensor([[1], [0], [1]])
    head["targets"][0, 0] = -100
    head["logits"].detach()[2, :, 1] = inf
    options = {"mask": mask.bool(), "max_rounds": 3, "reduction": reduction, "round_cost": 0.1}
    expected = both_passes(plain_loss, widened(head), **options)
    states, logits = head["states"].detach(), head["logits"].detach()
    states[0, 0] = states[1] = states[:, :, 3] = logits[0, 0] = logits[1] = nan
    states[2, :, 2] = inf
    head["targets"][1] = 10**9
    assert_near(both_passes(loss_of, head, **options | {"mask": mask}), expected)


def test_a_closed_gate_still_learns_of_the_rounds_behind_it(ops, loss_of):
    head = make_head(ops.device)
    head["logits"] = ops.tensor([0.0, 1.0, 0.5, 0.5]).repeat(3, 5, 1).requires_grad_()

    def of_probs(function):
        return lambda logits, **call: function(probs=logits, **call)

    assert_near(both_passes(of_probs(loss_of), head), both_passes(of_probs(plain_loss), head))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_nothing_to_learn(ops, loss_of, dtype, reduction):
    head = make_head(ops.device, dtype, ignored=1)
    found = both_passes(loss_of, head, reduction=reduction, exit_entropy_weight=0.1)
    assert len(found) == 5 and not any(x.any() for x in found)


def test_no_rows(device):
    loss, *gradients = both_passes(linear_expected_loss, make_head(device, rows=(2, 0)))
    assert loss == 0 and gradients[1].shape == (VOCABULARY, 16) and not gradients[1].any()


@pytest.mark.parametrize("target", [-1, VOCABULARY])
def test_a_target_outside_the_vocabulary(ops, loss_of, target):
    head = make_head(ops.device)
    head["targets"][1, 2] = target
    with pytest.raises(ValueError, match=rf"0 to 82, or ignore_index, got {target} at \[1, 2\]"):
        loss_of(**head, validate=ops.device == "cuda")
    if ops.device == "cuda":
        assert loss_of(**head).isnan()


@pytest.mark.parametrize(
    "name, change, error, message",
    [
        ("weight", lambda x: x.T, ValueError, r"\[vocabulary, hidden\].* 16, got \[16, 83\]"),
        ("weight", lambda x: x[:1], ValueError, "vocabulary of 2 to"),
        ("weight", lambda x: torch.nn.Linear(2, 2), TypeError, "a tensor, got Linear"),
        ("weight", lambda x: x.bfloat16(), TypeError, "weight must have the states' dtype"),
        ("weight", lambda x: x.to("meta"), ValueError, "weight must be on cpu"),
        ("bias", lambda x: x[:5], ValueError, r"bias must have shape \[83\]"),
        ("bias", lambda x: x.double(), TypeError, "bias must have the states' dtype"),
        ("states", lambda x: x[:, :, 0], ValueError, r"one class a row, shape \[3\]"),
        ("states", lambda x: [], ValueError, "got 0 tensors"),
        ("targets", lambda x: x.float(), TypeError, "targets must have one of the dtypes int64"),
        ("targets", lambda x: x[:, 1:], ValueError, r"shape \[3, 5\] .* got \[3, 4\]"),
        ("logits", lambda x: x[..., :3], ValueError, r"one gate for each .* \[3, 5, 4\]"),
        ("logits", lambda x: None, TypeError, "gates of the 4 rounds.*pass that one round"),
        ("probs", lambda x: torch.rand(3, 5, 4), TypeError, "got both"),
        ("ignore_index", lambda x: None, TypeError, "ignore_index must be an integer"),
        ("reduction", lambda x: "max", ValueError, "reduction must be one of"),
        ("tail", lambda x: "drop", ValueError, "cannot take tail='drop'"),
    ],
)
@pytest.mark.parametrize("module", [fx.losses, fx.reference], ids=["kernels", "reference"])
def test_wrong_arguments(module, name, change, error, message):
    head = make_head()
    with pytest.raises(error, match=message):
        module.linear_expected_loss(**head | {name: change(head.get(name))})


def test_a_device_without_kernels_runs_in_chunks_too(monkeypatch):
    monkeypatch.setattr(head_chunks, "has_kernels", lambda _: False)
    monkeypatch.delattr(head_chunks, "launch")
    head = make_head()
    found = both_passes(linear_expected_loss, head)
    assert len(found) == 1 + len(LEAVES)
    assert_near(found, both_passes(plain_loss, widened(head)))
