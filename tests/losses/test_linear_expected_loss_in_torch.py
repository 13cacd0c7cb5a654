"""`linear_expected_loss` under autocast, loss scaling, autograd's options, compilers and ranks."""

from copy import deepcopy
from functools import partial

import fastexit as fx
import pytest
import torch
from fastexit.losses import linear_expected_loss
from fastexit.ops import head_chunks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.heads import (
    LEAVES,
    VOCABULARY,
    assert_near,
    both_passes,
    make_head,
    plain_loss,
    small_chunks,  # noqa: F401
    widened,
)
from tests.ranks import run_on_ranks


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast(backend, dtype, tolerance, reduction):
    head = make_head(backend.device)

    def mixed(states, **call):
        rounds = [states[:, :, 0], *states[:, :, 1:].to(dtype).unbind(2)]
        with torch.autocast(backend.device, dtype):
            return linear_expected_loss(rounds, **call)

    found = both_passes(mixed, head, reduction=reduction)
    expected = both_passes(plain_loss, widened(head), reduction=reduction)
    assert all(x.dtype is torch.float32 for x in found)
    assert_near(found, expected, tolerance)
    with pytest.raises(AssertionError):  # The products did not run in float32.
        assert_near(found[2:3], expected[2:3])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float16", "autocast"])
def test_loss_scaling(backend, autocast, reduction):
    """Unscaled, the logits' gradient is about 1e-9 in the early rounds, and 0 in float16."""
    head = make_head(backend.device, torch.float32 if autocast else torch.float16, rows=(8,))
    head["logits"] = torch.full((8, 4), -11.0, device=backend.device)
    head["weight"] = head["weight"].detach().repeat(10, 1).requires_grad_()
    del head["bias"]
    scaler = torch.amp.GradScaler(backend.device, init_scale=65536)
    with torch.autocast(backend.device, torch.float16, enabled=autocast):
        loss = linear_expected_loss(**head, reduction=reduction).mean()
    scaler.scale(loss).backward()
    exact = widened(head)
    (65536 * plain_loss(**exact, reduction=reduction).mean()).backward()
    for part in (lambda x: x["states"].grad[:, :3], lambda x: x["weight"].grad[VOCABULARY:]):
        assert_near([part(head)], [part(exact)], 4e-3)
    assert_near([head["weight"].grad], [exact["weight"].grad], 4e-3)


def test_a_float16_sum_may_be_out_of_range_until_it_is_averaged(backend):
    states = torch.full((64, 1, 2), 2000.0, device=backend.device).half()
    weight = states.new_zeros(2, 2, requires_grad=True)
    targets = torch.zeros(64, dtype=torch.int64, device=backend.device)
    linear_expected_loss(torch.cat([states] * 2), weight, targets.repeat(2)).backward()
    assert weight.grad.tolist() == [[-1000, -1000], [1000, 1000]]


def test_a_grad_scaler_sees_an_overflow(device):
    head = make_head(device, torch.float16)
    assert not both_passes(linear_expected_loss, head, 2.0**30)[2].isfinite().all()


def test_the_weights_gradient_is_summed_in_float32(device, monkeypatch):
    """Each of 300 chunks adds the same, which a bfloat16 sum stops seeing at 256."""
    monkeypatch.setattr(head_chunks, "_chunk_rows", lambda *_: 1)
    states = torch.ones(300, 1, 1, dtype=torch.bfloat16, device=device)
    weight, bias = (states.new_zeros(shape, requires_grad=True) for shape in [(2, 1), (2,)])
    targets = torch.zeros(300, dtype=torch.int64, device=device)
    linear_expected_loss(states, weight, targets, bias=bias, reduction="sum").backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [-150, 150]


def test_the_factor_is_not_rounded_to_bfloat16(device):
    head = make_head(device, torch.bfloat16)
    unit, scaled = (both_passes(linear_expected_loss, head, x, reduction="sum") for x in (1, 1.003))
    assert scaled[1].equal((unit[1].float() * 1.003).bfloat16()) and not scaled[1].equal(unit[1])


@pytest.mark.usefixtures("small_chunks")
def test_backward_twice(device):
    head = make_head(device)
    loss = linear_expected_loss(**head)
    (3 * loss).backward(retain_graph=True)
    (2 * loss).backward()
    assert_near([head[name].grad for name in LEAVES], both_passes(plain_loss, head, 5)[1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    head = make_head(device)

    def loss_of(*leaves):
        return linear_expected_loss(**head | dict(zip(LEAVES, leaves, strict=True)))

    (3 * checkpoint(loss_of, *(head[x] for x in LEAVES), use_reentrant=reentrant)).backward()
    assert_near([head[name].grad for name in LEAVES], both_passes(plain_loss, head, 3)[1:])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_kind_of_derivative(device, reduction):
    head = make_head(device, torch.float64, rows=(2,), rounds=2, hidden=2, ignored=0)

    def loss_of(*leaves):
        call = head | dict(zip(LEAVES, leaves, strict=True))
        return linear_expected_loss(**call, reduction=reduction, exit_entropy_weight=0.1)

    leaves = [head[name] for name in LEAVES]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(loss_of, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(loss_of, leaves, fast_mode=True)
    rows = torch.autograd.functional.jacobian(loss_of, tuple(leaves), vectorize=True)
    assert_close(rows, torch.func.jacrev(loss_of, (0, 1, 2, 3))(*leaves))


def test_gradients_of_each_example(device):
    head = make_head(device, ignored=0)

    def each(function):
        def loss_of(weight, states, targets, logits):
            return function(states, weight, targets, logits=logits)

        mapped = torch.vmap(torch.func.grad(loss_of), (None, 0, 0, 0))
        return mapped(*(head[name] for name in ("weight", "states", "targets", "logits")))

    assert_close(each(linear_expected_loss), each(plain_loss))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck(device, stacked, summed):
    head = make_head(device, ignored=0)
    rounds = [x.detach().clone().requires_grad_() for x in head["states"].unbind(2)[:2]]
    states, mass = (
        ([head["states"]], head["logits"]) if stacked else (rounds, head["logits"][..., :2])
    )
    args = states, stacked, head["weight"], head["bias"], torch.float32
    args += head["targets"], head["targets"] > 9
    rest = mass.detach().requires_grad_(), summed, False, [summed] * 3
    utils = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.fastexit.head_loss.default, (*args, *rest), test_utils=utils)
    with torch.no_grad():
        torch.library.opcheck(torch.ops.fastexit.head_readout.default, args, test_utils=utils[2:])


@pytest.mark.parametrize(
    "compiler, reduction, dtype",
    [
        pytest.param("inductor", "mean", None, marks=pytest.mark.slow),
        ("aot_eager", "none", None),
        ("aot_eager", "sum", torch.float16),
    ],
)
def test_one_graph_for_every_length(device, compiler, reduction, dtype):
    def step(states, **call):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss, losses = linear_expected_loss(
                list(states.unbind(-2)), **call, reduction=reduction, return_losses=True
            )
        return loss + losses.mean()

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for tokens, stance in [(6, "default"), (9, "fail_on_recompile")]:
        head = make_head(device, rows=(3, tokens))
        for name in ("states", "logits", "targets"):
            torch._dynamo.mark_dynamic(head[name], 1)
        with torch.compiler.set_stance(stance):
            found = both_passes(compiled, head, 3.0)
        assert_near(found, both_passes(step, head, 3.0))
    if compiler == "inductor" and device == "cpu":
        head["targets"][0, 0] = VOCABULARY
        with pytest.raises(ValueError, match="targets must be from 0 to 82"):
            compiled(**head)


class Looped(nn.Module):
    """The head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.block, self.gate = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, tokens, targets, function=linear_expected_loss):
        states = [self.embedding(tokens)]
        for _ in range(3):
            states.append(self.block(states[-1]).tanh())
        states = torch.stack(states[1:], -2)
        return function(states, self.embedding.weight, targets, logits=self.gate(states)[..., 0])


def make_batches():
    tokens, targets = torch.randint(VOCABULARY, (2, 2, 2, 7))  # [step, rank, token]
    targets[1, 0] = -100  # A rank with nothing to learn still takes part.
    return tokens, targets


def test_export():
    model, (tokens, targets) = Looped(), make_batches()
    with torch.no_grad():
        exported = torch.export.export(model, (tokens, targets)).module()
    leaves = list(exported.parameters())
    found = torch.autograd.grad(exported(tokens, targets), leaves)
    assert_near(found, torch.autograd.grad(model(tokens, targets, plain_loss), model.parameters()))


def accumulate(rank, model, wrapper, tokens, targets):
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16 if wrapper == "fsdp, bfloat16" else None)
        shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
        shard(model.block), shard(model, reshard_after_forward=True)
        with pytest.raises(TypeError, match=r"weight must be a plain tensor.*fully_shard"):
            fx.linear_readout(torch.ones(1, 8), model.embedding.weight)
    model(tokens[0, rank], targets[0, rank]).backward()
    # The second step reads the weight again in its backward pass.
    per_row = partial(linear_expected_loss, reduction="none")
    model(tokens[1, rank], targets[1, rank], per_row).mean().backward()
    return [x.grad if wrapper == "ddp" else x.grad.full_tensor() for x in model.parameters()]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp, bfloat16"])
def test_two_ranks(wrapper):
    model, (tokens, targets) = Looped(), make_batches()
    alone = deepcopy(model)
    for own in zip(tokens.flatten(0, 1), targets.flatten(0, 1), strict=True):
        (alone(*own, plain_loss) / 2).backward()
    tolerance = 0.05 if "bfloat16" in wrapper else 1e-5
    for found in run_on_ranks(accumulate, model, wrapper, tokens, targets):
        assert_near(found, [x.grad for x in alone.parameters()], tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_cuda_graph_replays_on_new_values(dtype):
    head, fresh = make_head("cuda", dtype), make_head("cuda", dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes(linear_expected_loss, head)
    with torch.cuda.graph(graph, stream=stream):
        found = both_passes(linear_expected_loss, head)
    for name, values in fresh.items():
        head[name].detach().copy_(values.detach())
    graph.replay()
    assert_close(found, both_passes(linear_expected_loss, fresh))
