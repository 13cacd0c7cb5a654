"""mix_states, interpolate_states and select_states, on every kernel."""

from math import inf, nan

import fastexit as fx
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from benchmarks.memory import peak_bytes
from tests.ops.row_layouts import LAYOUTS, padded, second_last_first

MIXES = ["mix_states", "interpolate_states"]
OPS = [*MIXES, "select_states"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = {
    "one value": (1, 1),
    "shorter than a vector": (5, 3, 3),
    "bundles, vectors and a remainder": (2, 3, 4, 64 + 32 + 7),
    "aligned, with a short last CUDA part": (3, 2, 1024 + 8),
    "several CPU parts and threads": (2, 4, 2 * 8192 + 5),
    "a list too long for kernel parameters": (2, 70, 9),
}


def make_inputs(op, shape, dtype, device):
    states = torch.randn(shape, device=device).to(dtype)
    if op == "select_states":
        return states, torch.randint(shape[-2], shape[:-2], device=device)
    wide = torch.promote_types(dtype, torch.float32)
    # Exactly 0 and exactly 1 are each a sixth of the weights.
    return states, (torch.rand(shape[:-1], device=device, dtype=wide) * 1.5 - 0.25).clamp(0, 1)


def with_gradients(function, states, chooser, grad):
    """The result, the states' gradient as one tensor, and the weights' gradient if any."""
    is_list = isinstance(states, list)
    leaves = [x.detach().requires_grad_() for x in (states if is_list else [states])]
    extra = [chooser.detach().requires_grad_()] if chooser.is_floating_point() else []
    result = function(leaves if is_list else leaves[0], *(extra or [chooser]))
    grads = torch.autograd.grad(result, leaves + extra, grad)
    grad_states = torch.stack(grads[: len(leaves)], -2) if is_list else grads[0]
    return result.detach(), grad_states, *grads[len(leaves) :]


def by_definition(op, states, chooser):
    if op == "select_states":
        return states.take_along_dim(chooser[..., None, None], -2).squeeze(-2)
    result = 0
    for state, weight in zip(states.unbind(-2), chooser[..., None].unbind(-2), strict=True):
        result = weight * state + (result if op == "mix_states" else (1 - weight) * result)
    return result


def assert_right(function, op, shape, dtype, as_list, device):
    states, chooser = make_inputs(op, shape, dtype, device)
    grad = torch.randn_like(states[..., 0, :])
    given = [x.clone() for x in states.unbind(-2)] if as_list else states
    found = with_gradients(function, given, chooser, grad)
    exact = chooser.double() if op in MIXES else chooser
    wanted = with_gradients(lambda *x: by_definition(op, *x), states.double(), exact, grad.double())
    arithmetic = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for value, truth, like in zip(found, wanted, (states, states, chooser), strict=False):
        assert value.dtype == like.dtype
        # One rounding to the dtype, after sums that are off by a few roundings of their own. A
        # weight's gradient sums a whole row, and may come out far smaller than its partial sums.
        info = torch.finfo(value.dtype)
        size = truth.abs().max().item() + (like is chooser) * shape[-1] ** 0.5
        noise = 16 * arithmetic * size + info.smallest_normal * info.eps
        assert_close(value.double(), truth, rtol=info.eps / 2, atol=noise)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("op", OPS)
def test_against_the_definition(ops, op, shape):
    for dtype in DTYPES:
        for as_list in (False, True):
            assert_right(getattr(ops, op), op, shape, dtype, as_list, ops.device)


@pytest.mark.parametrize("rows", [(2, 3, 2), (2, 2, 2, 2)], ids=["three strides", "too many"])
@pytest.mark.parametrize("op", OPS)
def test_layout_does_not_change_the_bits(backend, op, rows):
    states, chooser = make_inputs(op, (*rows, 5, 40), torch.bfloat16, backend.device)
    grad = torch.randn_like(states[..., 0, :])
    function = getattr(fx, op)
    wanted = with_gradients(function, states, chooser, grad)
    for layout in LAYOUTS:
        moved = layout(chooser) if op in MIXES else second_last_first(chooser)
        found = with_gradients(function, layout(states), moved, layout(grad))
        assert_close(found, wanted, rtol=0, atol=0)
    for layouts in (LAYOUTS, [padded] * 5):
        each = [layout(x) for layout, x in zip(layouts, states.unbind(-2), strict=True)]
        assert_close(with_gradients(function, each, chooser, grad), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_no_stack_and_no_copy(device, op):
    states, chooser = make_inputs(op, (4, 8, 4, 512), torch.float32, device)
    for given in (second_last_first(states), padded(states), list(states.unbind(-2))):
        peak = peak_bytes(lambda given=given: getattr(fx, op)(given, chooser), device)
        assert peak == states.nbytes // 4


@pytest.mark.parametrize("op", OPS)
def test_dim_names_the_rounds_axis(ops, op):
    states, chooser = make_inputs(op, (2, 3, 4, 5), torch.float32, ops.device)
    function = getattr(ops, op)
    wanted = function(states, chooser)
    for dim, place in [(0, 0), (1, 1), (2, 2), (-2, 1), (-3, 0)]:
        moved = chooser.movedim(-1, place) if op in MIXES else chooser
        assert function(torch.stack(states.unbind(-2), place), moved, dim=dim).equal(wanted)
        assert function(states.unbind(-2), moved, dim=dim).equal(wanted)


@pytest.mark.parametrize("op", OPS)
def test_gradient_keeps_a_rounds_first_layout(device, op):
    states, chooser = make_inputs(op, (2, 3, 4, 5), torch.float32, device)
    states = second_last_first(states)
    grad = torch.ones(2, 3, 5, device=device)
    assert with_gradients(getattr(fx, op), states, chooser, grad)[1].stride() == states.stride()


def test_act_example(ops):
    states = ops.tensor([[1.0], [2.0], [3.0], [4.0]])
    act = ops.act(probs=ops.tensor([0.2, 0.5, 0.75, 1.0]))
    assert ops.mix_states(states, act.weights).item() == approx(2.1)
    assert ops.interpolate_states(states, act.weights).item() == approx(1.67)
    assert ops.select_states(states, act.index).item() == 3


def test_accumulates_in_float32(ops):
    states = torch.ones(600, 3, dtype=torch.bfloat16, device=ops.device)
    weights = torch.full([600], 2**-9, dtype=torch.bfloat16, device=ops.device)
    assert ops.mix_states(states, weights).tolist() == [600 / 512] * 3


@pytest.mark.parametrize("junk", [nan, inf, -inf])
@pytest.mark.parametrize("op", MIXES)
def test_unused_state(ops, op, junk):
    states = ops.tensor([[3.0] * 70, [junk] * 69 + [5.0]])
    found = with_gradients(getattr(ops, op), states, ops.tensor([1.0, 0.0]), ops.tensor([1.0] * 70))
    mixed, grad_states, grad_weights = (x.tolist() for x in found)
    assert mixed == [3] * 70
    assert grad_states == [[1] * 70, [0] * 70]
    assert grad_weights == [210, 5 if op == "mix_states" else 5 - 210]


def test_state_overwritten_by_a_weight_of_one(ops):
    states, weights = ops.tensor([[nan], [2.0], [4.0]]), ops.tensor([0.5, 1.0, 0.25])
    found = with_gradients(ops.interpolate_states, states, weights, ops.tensor([1.0]))
    assert [x.flatten().tolist() for x in found] == [[2.5], [0, 0.75, 0.25], [0, 1.5, 2]]


@pytest.mark.parametrize("op", MIXES)
def test_nan_that_is_used_stays_in_its_row(ops, op):
    states = ops.tensor([[[nan, 1.0]], [[1.0, 1.0]], [[1.0, 1.0]]])
    mixed = getattr(ops, op)(states, ops.tensor([[0.5], [nan], [0.5]]))
    assert mixed.isnan().tolist() == [[True, False], [True, True], [False, False]]


def test_selection_copies_bits(ops):
    states = ops.tensor([[nan, nan, nan], [-0.0, inf, 1e-45]])
    selected = ops.select_states(states, ops.tensor(1, torch.uint8))
    assert selected.view(torch.int32).equal(states[1].view(torch.int32))


@pytest.mark.parametrize("shape", [(2, 1, 4), (4,)], ids=["one a sequence", "shared"])
@pytest.mark.parametrize("op", MIXES)
def test_weights_broadcast(ops, op, shape):
    states = torch.randn(2, 3, 4, 5, device=ops.device)
    weights = torch.rand(shape, dtype=torch.float16, device=ops.device)
    grad = torch.randn(2, 3, 5, device=ops.device)
    wanted = with_gradients(lambda s, w: by_definition(op, s, w.float()), states, weights, grad)
    assert_close(with_gradients(getattr(ops, op), states, weights, grad), wanted)


def test_index_broadcasts(ops):
    states = torch.randn(2, 3, 4, 5, device=ops.device)
    selected = ops.select_states(states, ops.tensor([[3], [1]], torch.int32))
    assert selected.equal(torch.stack([states[0, :, 3], states[1, :, 1]]))


@pytest.mark.parametrize("op", MIXES)
def test_one_gradient_from_a_sum(backend, op):
    states, weights = make_inputs(op, (3, 2, 20), torch.float32, backend.device)
    inputs = [*states.unbind(-2), weights]
    _, grad_states, grad_weights = with_gradients(
        getattr(fx, op), states, weights, torch.ones_like(inputs[0])
    )
    for place, wanted in enumerate([*grad_states.unbind(-2), grad_weights]):
        leaves = [x.detach().requires_grad_(k == place) for k, x in enumerate(inputs)]
        getattr(fx, op)(leaves[:-1], leaves[-1]).sum().backward()
        assert leaves[place].grad.equal(wanted)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)], ids=["no rows", "no hidden"])
@pytest.mark.parametrize("op", OPS)
def test_empty(device, op, shape):
    states, chooser = make_inputs(op, shape, torch.float32, device)
    grad = states[:, 0]
    result, grad_states, *grad_weights = with_gradients(getattr(fx, op), states, chooser, grad)
    assert (result.shape, grad_states.shape) == (grad.shape, states.shape)
    assert all(x.equal(torch.zeros_like(chooser)) for x in grad_weights)


@pytest.mark.parametrize("index, on_cuda", [(-2, 0), (2, 2), (2**32, 2)])
def test_index_out_of_range(ops, index, on_cuda):
    states, index = ops.tensor([[[1.0], [2.0]]] * 2), ops.tensor([0, index])
    if ops.is_cuda_kernel:
        assert ops.select_states(states, index)[1].item() == on_cuda
    if ops.name != "emulated":
        with pytest.raises(ValueError, match=rf"or from 0 to 1, got {index[1]} at \[1\]"):
            ops.select_states(states, index, validate=ops.is_cuda_kernel)


@pytest.mark.parametrize("as_list", [False, True])
def test_padding_selects_zeros_and_gets_no_gradient(ops, as_list):
    states = ops.tensor([[[1.0], [2.0]], [[torch.nan], [4.0]]], grad=True)
    selected = ops.select_states(states.unbind(1) if as_list else states, ops.tensor([1, -1]))
    selected.sum().backward()
    assert selected.tolist() == [[2], [0]]
    assert states.grad.tolist() == [[[0], [1]], [[0], [0]]]


@pytest.mark.parametrize(
    "op, dtype", [("select_states", torch.bfloat16), *zip(MIXES, DTYPES[2:0:-1], strict=True)]
)
def test_outputs_that_are_streamed_past_the_cache(backend, op, dtype):
    """From 16 MiB on. Some rows start on a cache line and some do not, and none fills its last."""
    hidden, device = 2**14 // dtype.itemsize + 44, backend.device
    states, chooser = make_inputs(op, (32, 2, hidden), dtype, device)

    def results(copies):
        inputs = [torch.cat([x] * copies) for x in (states, chooser)]
        wanted = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        result = getattr(backend, op)(*inputs)
        return result, *torch.autograd.grad(result, wanted, result)

    for small, large in zip(results(1), results(32), strict=True):
        assert large.equal(torch.cat([small] * 32))


def test_offsets_past_32_bits(backend):
    # Only the pages that are written take memory.
    far = 2**31 + 8
    storage = torch.UntypedStorage(2 * (far + 64), device=backend.device)
    memory = torch.empty(0, dtype=torch.bfloat16, device=backend.device).set_(storage)
    for strides in [(far, 16, 1), (16, far, 1)]:
        states = memory.as_strided((2, 2, 16), strides).copy_(torch.randn(2, 2, 16))
        grad = torch.ones_like(states[:, 0])
        for op in OPS:
            chooser = torch.rand(2, 2) if op in MIXES else torch.tensor([0, 1])
            found, wanted = (
                with_gradients(getattr(fx, op), x, chooser.to(backend.device), grad)
                for x in (states, states.contiguous())
            )
            assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_result_past_32_bits(device, op):
    rows = 2**19 + 1
    states = torch.ones(1, 1, 4096, dtype=torch.bfloat16, device=device).expand(rows, 1, 4096)
    chooser = torch.ones(rows, 1) if op in MIXES else torch.zeros(rows, dtype=torch.int64)
    result = getattr(fx, op)(states, chooser.to(device))
    assert result[:, -1].eq(1).all()


def test_a_list_of_mixed_dtypes_is_promoted(ops):
    states = [ops.tensor([1.0]), ops.tensor([3.0], torch.bfloat16)]
    mixed = ops.mix_states(states, ops.tensor([0.5, 0.5]))
    assert (mixed.item(), mixed.dtype) == (2, torch.float32)
