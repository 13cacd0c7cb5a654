"""The state and signal ops under autograd, function transforms, the compiler and bad input."""

import fastexit as fx
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.ops.row_layouts import second_last_first

RAW = torch.ops.fastexit
STATE_OPS = ["mix_states", "interpolate_states", "select_states"]


def make_inputs(device, rows=3, rounds=3, hidden=5, dtype=torch.float32):
    states = torch.randn(rows, rounds, hidden, device=device, dtype=dtype, requires_grad=True)
    weights = torch.rand(rows, rounds, device=device, dtype=dtype)
    weights[0, 1], weights[1, 1] = 0, 1
    return states, weights.requires_grad_()


def combine(module, states, weights):
    results = []
    for given in (states, [states[..., k, :] * 2 for k in range(3)]):
        results.append(module.mix_states(given, weights))
        results.append(module.interpolate_states(given, weights))
    index = weights[..., :3].argmax(-1)
    return *results, module.select_states(states, index), module.select_states(given, index)


def everything(module, states, weights):
    now, before = states[..., 1, :], states[..., 0, :]
    signals = module.readout_signals(now), module.readout_signals(now, before)
    return combine(module, states, weights), *signals, module.state_change(now, before)


def with_gradients(function, *inputs):
    results = function(*inputs)
    loss = sum((k + 1) * result.square().sum() for k, result in enumerate(results[0]))
    return [x for x in tree_leaves(results) if x is not None], torch.autograd.grad(loss, inputs)


def ours(*inputs):
    return everything(fx, *inputs)


def reference(*inputs):
    return everything(fx.reference, *inputs)


def test_gradcheck(backend):
    inputs = make_inputs(backend.device, rows=2, hidden=2, dtype=torch.float64)
    assert gradcheck(lambda *x: combine(fx, *x), inputs, fast_mode=backend.name == "emulated")


def test_forward_mode_and_second_derivatives(device):
    inputs = make_inputs(device, dtype=torch.float64)
    assert gradcheck(lambda *x: combine(fx, *x), inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(lambda *x: combine(fx, *x), inputs, fast_mode=True)


def test_vmap_and_jvp(device):
    states, weights = make_inputs(device)
    batched = torch.vmap(lambda *x: [y for y in tree_leaves(ours(*x)) if y is not None])
    assert_close(batched(states, weights), with_gradients(ours, states, weights)[0])
    tangents = torch.randn_like(states), torch.randn_like(weights)
    found = torch.func.jvp(fx.mix_states, (states, weights), tangents)[1]
    assert_close(found, fx.mix_states(tangents[0], weights) + fx.mix_states(states, tangents[1]))


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("op", STATE_OPS)
def test_opcheck_states(device, op, stacked):
    states, weights = make_inputs(device)
    tensors = [second_last_first(states)] if stacked else states.unbind(-2)
    rest = (weights.argmax(-1), False) if op == "select_states" else (weights,)
    leaves = [x.detach().requires_grad_() for x in tensors]
    torch.library.opcheck(getattr(RAW, op), (leaves, stacked, *rest))


def test_opcheck_signals(device):
    now, before = torch.randn(2, 3, 5, device=device, dtype=torch.bfloat16)
    torch.library.opcheck(RAW.readout_signals, (now, None))
    torch.library.opcheck(RAW.readout_signals, (now, before))
    torch.library.opcheck(RAW.state_change, (now, before))


def test_one_compiled_graph_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in [("default", (4, 3, 5)), ("fail_on_recompile", (7, 3, 70))]:
        inputs = make_inputs(device, *sizes)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, *inputs), with_gradients(reference, *inputs))


@pytest.mark.slow
def test_inductor_agrees_on_strides(device):
    def function(states, weights):
        mixed = fx.interpolate_states(states, weights, dim=0)
        selected = fx.select_states(states, weights.argmax(0), dim=0)
        return (mixed, selected), fx.readout_signals(mixed, selected)

    inputs = make_inputs(device, rows=4, rounds=6)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    assert_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, states, weights):
            return ours(states, weights)

    rows, hidden = torch.export.Dim("rows"), torch.export.Dim("hidden", min=2, max=10**6)
    shapes = {0: rows, 2: hidden}, {0: rows}
    program = torch.export.export(Model(), make_inputs(device, 4), dynamic_shapes=shapes)
    assert all(f"fastexit.{op}" in str(program.graph) for op in [*STATE_OPS, "readout_signals"])
    inputs = make_inputs(device, 9, 3, 33)
    assert_close(with_gradients(program.module(), *inputs), with_gradients(reference, *inputs))


def test_autocast_and_checkpointing(ops):
    inputs = make_inputs(ops.device)
    wanted = with_gradients(reference, *inputs)
    with torch.autocast(ops.device, torch.bfloat16):
        found = with_gradients(
            lambda *x: checkpoint(everything, ops, *x, use_reentrant=False), *inputs
        )
    assert_close(found, wanted)


def test_negated_views(device):
    states, weights = make_inputs(device)
    found = with_gradients(lambda s, w: ours(torch._neg_view(s), w), states, weights)
    assert_close(found, with_gradients(lambda s, w: reference(-s, w), states, weights))


@pytest.mark.gpu
def test_graph_replays_a_long_list_on_a_side_stream():
    states = [torch.zeros(4, 9000, device="cuda") for _ in range(70)]
    weights = torch.rand(4, 70, device="cuda")

    def run(module):
        mixed = module.mix_states(states, weights)
        return tree_leaves([mixed, module.readout_signals(mixed, states[0])])

    run(fx)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(fx)
    for state in states:
        state.normal_()
    graph.replay()
    assert_close(found, run(fx.reference), rtol=1e-4, atol=1e-4)


S, W, I = torch.zeros(2, 3, 4), torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)  # noqa: E741
ROW = S[:, 0]


@pytest.mark.parametrize("module", [fx, fx.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize(
    "op, args, error, message",
    [
        ("mix_states", (None, W), TypeError, "states must be a tensor or a list of tensors"),
        ("mix_states", ([ROW, 1.0], W), TypeError, "each of states must be a tensor, got float"),
        ("mix_states", ([], W), ValueError, "one tensor a round, got 0"),
        ("mix_states", (S[0, 0], W), ValueError, r"\[..., rounds, hidden\], got \[4\]"),
        ("mix_states", (S.long(), W), TypeError, "states must have one of the dtypes"),
        ("mix_states", (S.to_sparse(), W), TypeError, "states must be a dense tensor"),
        ("mix_states", (S[:, :0], W[:, :0]), ValueError, "1 to 65536 rounds, got 0"),
        ("mix_states", ([ROW, ROW, ROW[:1]], W), ValueError, r"states\[2\].*got \[1, 4\]"),
        ("mix_states", ([ROW, ROW.long(), ROW], W), TypeError, r"states\[1\].*int64"),
        ("mix_states", ([ROW, ROW.to("meta"), ROW], W), ValueError, "must be on cpu"),
        ("mix_states", (S, [0.5] * 3), TypeError, "weights must be a tensor, got list"),
        ("mix_states", (S, W.long()), TypeError, "weights must have one of the dtypes"),
        ("mix_states", (S, W.T), ValueError, r"weights.*\[2, 3\].*got \[3, 2\]"),
        ("mix_states", (S, W[:, :1]), ValueError, r"weights.*got \[2, 1\]"),
        ("mix_states", (S, W.to("meta")), ValueError, "weights must be on cpu"),
        ("interpolate_states", (S.expand(2, 2, 3, 4), W), ValueError, r"weights.*\[2, 2, 3\]"),
        ("select_states", (S, 1), TypeError, "index must be a tensor, got int"),
        ("select_states", (S, I.float()), TypeError, "index must have one of the dtypes int64"),
        ("select_states", (S, I[:, None]), ValueError, r"index.*\[2\].*got \[2, 1\]"),
        ("readout_signals", ([0.0, 1.0],), TypeError, "logits must be a tensor, got list"),
        ("readout_signals", (I,), TypeError, "logits must have one of the dtypes"),
        ("readout_signals", (W[:, :1],), ValueError, r"vocabulary of 2 to .*got \[2, 1\]"),
        ("readout_signals", (W[0, 0].expand(2**31),), ValueError, "vocabulary of 2 to 1073741824"),
        ("readout_signals", (W, W[0]), ValueError, r"previous.*\[2, 3\], got \[3\]"),
        ("readout_signals", (W, W.long()), TypeError, "previous must have one of the dtypes"),
        ("state_change", (W, None), TypeError, "previous must be a tensor, got NoneType"),
        ("state_change", (W[0, 0], W[0, 0]), ValueError, r"state must be \[..., hidden\]"),
        ("state_change", (W, W.to("meta")), ValueError, "previous.*must be on cpu"),
    ],
)
def test_bad_arguments(module, op, args, error, message):
    with pytest.raises(error, match=message):
        getattr(module, op)(*args)


@pytest.mark.parametrize("dim", [2, -3])
def test_dim_does_not_count_the_hidden_axis(dim):
    with pytest.raises(ValueError, match=f"dim must be from -2 to 1.*got {dim}"):
        fx.mix_states(S, W, dim=dim)


@pytest.mark.parametrize(
    "op, args, error, message",
    [
        ("mix_states", ([], False, W), (ValueError, RuntimeError), None),
        ("mix_states", ([S, S], True, W), ValueError, "one stacked tensor"),
        ("mix_states", ([S], False, W), ValueError, "weights must have one value"),
        ("mix_states", ([S], True, W[:1]), ValueError, "weights must have one value"),
        ("mix_states", ([S], True, W.half()), TypeError, "weights must have one of the dtypes"),
        ("mix_states_backward", ([S], True, W, W, False, True, True), ValueError, "the gradient"),
        (
            "mix_states_backward",
            ([S], True, W, ROW.half(), True, True, True),
            TypeError,
            "the grad",
        ),
        ("select_states", ([S], True, I.int(), False), TypeError, "index must have one of"),
        ("select_states", ([S], True, I[:1], False), ValueError, "index must have shape"),
        ("select_states_backward", (ROW, I, 0, True, False), ValueError, "rounds, got 0"),
        ("select_states_backward", (ROW, I + 3, 3, True, False), ValueError, "from 0 to 2, got 3"),
        ("select_states_backward", (S, I, 3, False, False), ValueError, "index must have shape"),
        ("readout_signals", (W, W.half()), TypeError, "previous"),
        ("state_change", (W, W[:1]), ValueError, "previous"),
    ],
)
def test_bad_arguments_straight_to_the_op(op, args, error, message):
    with pytest.raises(error, match=message):
        getattr(RAW, op)(*args)
