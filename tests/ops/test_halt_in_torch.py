"""The gate ops and the expected loss inside the rest of torch: compilers, transforms, streams."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fastexit as fx
import pytest
import torch
from fastexit import _native
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.gate_jobs import make_gates, rounds_first

TAILS = ["force", "renormalize", "drop"]


def everything(z, ops=fx):
    """A scalar to which every differentiable op adds, and every kind of index."""
    h = ops.halt(logits=z, threshold=0.8, act_eps=0.05)
    expected_loss = (fx.losses if ops is fx else ops).expected_loss
    total = (h.mass**2).sum() + h.expected_rounds.sum() + (h.act_weights * h.cdf).sum()
    total = total + ops.exit_mass(logits=z, log=True).sum() + ops.act(logits=z).ponder_cost.sum()
    total = total + expected_loss(z * z, logits=z, exit_entropy_weight=0.1, mask=z[..., 0] < 0)
    sampled = ops.sample_exit(logits=z, uniform=z[..., 1].detach().sigmoid())
    return total, h.threshold_index + ops.threshold_exit(logits=z, threshold=0.6) + sampled


def scalar(z, ops=fx):
    return everything(z, ops)[0]


def with_gradient(function, z):
    z = z.detach().requires_grad_()
    total, index = function(z)
    return total.detach(), index, torch.autograd.grad(total, z)[0]


def expected(z):
    return with_gradient(partial(everything, ops=fx.reference), z)


def launches():
    return sum(_native.launches().values())


@pytest.fixture
def z(device):
    return make_gates("logits", (3, 5, 4), torch.float64, device)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_gradcheck(device, kind, tail):
    def outputs(gates):
        options = {kind: gates, "tail": tail, "max_rounds": torch.tensor([3, 4], device=device)}
        h = fx.halt(**options, act_eps=0.01)
        logs = fx.exit_mass(**options, log=True)[:, :3]
        return h.reach, h.mass, h.cdf, h.expected_rounds, h.act_weights, h.act_remainder, logs

    gates = make_gates(kind, (2, 4), torch.float64, device).requires_grad_()
    assert torch.autograd.gradcheck(outputs, gates, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(outputs, gates, fast_mode=True)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, rounds_first])
def test_opcheck(z, layout):
    z = layout(z).requires_grad_()
    rows = torch.rand_like(z[..., 0])
    gates, ops = (z, True, 1, None, (rows * 4 + 1).long(), False), torch.ops.fastexit
    prior = fx.losses.geometric_prior(0.3, 4, device=z.device)
    objective = (torch.rand_like(z).requires_grad_(), "force", 0.1, prior, 0.2, 0.01, rows > 0.3)
    for op, options in [
        (ops.halt, ("renormalize", 0.8, None, rows, 0.01)),
        (ops.exit_mass, ("force", False)),
        (ops.threshold_exit, (None, rows)),
        (ops.sample_exit, (rows,)),
        (ops.act, (0.01,)),
        (ops.expected_loss, (*objective, True)),
        (ops.expected_loss, (*objective, False)),
    ]:
        assert set(torch.library.opcheck(op.default, (*gates, *options)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_compiled_graph_serves_every_shape(device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 5, 4), (2, 9, 6)]:
            z, before = make_gates("logits", shape, torch.float64, device), launches()
            assert_close(with_gradient(compiled, z), expected(z))
            assert launches() == before + 10


def test_export(z):
    class Halting(torch.nn.Module):
        def forward(self, z):
            return fx.halt(logits=z, threshold=0.8), everything(z)

    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Halting(), (z,), dynamic_shapes=(sizes,))
    assert "torch.ops.fastexit.halt" in program.graph_module.code
    other = make_gates("logits", (7, 5, 6), z.dtype, z.device)
    h, rest = program.module()(other)
    assert_close(vars(h), vars(fx.reference.halt(logits=other, threshold=0.8)))
    assert_close(rest, everything(other, fx.reference))


def test_make_fx_records_both_passes(z):
    traced = make_fx(lambda z: with_gradient(everything, z))(z)
    assert "fastexit.halt_backward" in traced.code
    assert "fastexit.expected_loss_backward" in traced.code
    assert_close(traced(z + 1), expected(z + 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(z, reentrant):
    checkpoint(scalar, z.requires_grad_(), use_reentrant=reentrant).backward()
    assert_close(z.grad, expected(z)[2])


def test_function_transforms(z):
    grad, tangent = expected(z)[2], torch.randn_like(z)
    assert_close(torch.func.grad(scalar)(z), grad)
    assert_close(torch.func.jvp(scalar, (z,), (tangent,))[1], (grad * tangent).sum())
    with forward_ad.dual_level():
        dual = scalar(forward_ad.make_dual(z, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, (grad * tangent).sum())
    assert_close(torch.vmap(scalar)(z), torch.stack([scalar(row) for row in z]))
    assert_close(torch.vmap(lambda row: fx.halt(logits=row))(z).mass, fx.exit_mass(logits=z))


def test_second_derivatives(z):
    hessian = torch.autograd.functional.hessian(scalar, z[0, :2])
    assert hessian.abs().max() > 0.1
    assert_close(hessian, torch.func.hessian(partial(scalar, ops=fx.reference))(z[0, :2]))


def test_negated_view(z):
    negated = torch.complex(z, z).conj().imag
    assert negated.is_neg()
    assert_close(with_gradient(everything, negated), expected(-z))
    with torch.inference_mode():
        assert_close(everything(negated), everything(-z))


def test_autocast_changes_nothing(z):
    with torch.autocast(z.device.type, torch.bfloat16):
        inside = with_gradient(everything, z.float())
    assert_close(inside, with_gradient(everything, z.float()), rtol=0, atol=0)


def test_backward_keeps_only_the_inputs(z):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fx.halt(logits=z.requires_grad_(), threshold=0.8, act_eps=0.01)
    assert [x.data_ptr() for x in saved] == [z.data_ptr()]


def test_gates_changed_before_the_backward_pass_are_noticed(z):
    gates = z.requires_grad_().clone()
    mass = fx.exit_mass(logits=gates)
    gates.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        mass[..., 0].sum().backward()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4)])
def test_empty_batches(device, shape):
    total, index, grad = with_gradient(everything, torch.zeros(shape, device=device))
    assert (total, index.shape, grad.shape) == (0, shape[:-1], shape)


def test_meta_tensors(z):
    total, index = everything(z.to("meta"))
    assert (total.shape, index.shape, index.is_meta) == ((), z.shape[:-1], True)


def test_python_threads(device):
    batches = [make_gates("logits", (20_000, 5), device=device) for _ in range(4)]
    alone = [with_gradient(everything, z)[1:] for z in batches]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda z: with_gradient(everything, z)[1:], batches * 3))
    assert_close(together, alone * 3, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_side_stream_behind_a_slow_producer():
    source = make_gates("logits", (4096, 4), torch.float64, "cuda")
    z = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found = with_gradient(everything, z.copy_(source))
    torch.cuda.synchronize()
    assert_close(found, expected(source))


@pytest.mark.gpu
def test_graph_replay_on_new_values_and_no_sync():
    z = make_gates("logits", (4096, 4), torch.float64, "cuda")
    with_gradient(everything, z)
    before, graph = launches(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on any sync with the host.
        found = with_gradient(everything, z)
    assert launches() == before + 10
    z.normal_()
    graph.replay()
    assert_close(found, expected(z))


@pytest.mark.parametrize(
    "op", [partial(fx.halt, threshold=0.8, act_eps=0.01), fx.halt, fx.exit_mass, fx.act]
)
def test_another_rounds_axis_compiles_as_one_graph(op):
    def run(logits):
        return tree_leaves(op(logits=logits, dim=0))

    logits = torch.randn(4, 3, 5)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(compiled(logits), run(logits), rtol=0, atol=0)
