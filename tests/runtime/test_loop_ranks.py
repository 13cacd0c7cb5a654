"""The adaptive loops on two ranks with sharded weights, against one process."""

import fastexit as fx
import pytest
import torch
import torch.distributed as dist
from fastexit.models import DecoderConfig, LoopedDecoder
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.testing import assert_close

from tests.ranks import run_on_ranks
from tests.runtime.toy import ROUNDS, Toy, countdown, make_state, rows_of


def disagree(rank, max_rounds, passes_group):
    block = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    # A root module would keep its weights gathered, and the ranks would not meet again.
    block.set_reshard_after_forward(True)
    outputs = []

    def step(state, round_index):
        outputs.append(block(state))
        return outputs[-1], fx.Signals()

    policy = fx.policies.FixedDepth((1, 3)[rank])
    with torch.no_grad():
        group = dist.group.WORLD if passes_group else None
        run = fx.run_adaptive(step, torch.ones(2, 2), policy, max_rounds[rank], group=group)
    return run, outputs


@pytest.mark.parametrize("max_rounds, passes_group", [((4, 4), False), ((1, 3), True)])
def test_ranks_disagree(max_rounds, passes_group):
    (first, outputs), (second, others) = run_on_ranks(disagree, max_rounds, passes_group)
    assert [len(x) for x in outputs] == [2, 0, 0] and [len(x) for x in others] == [2, 2, 2]
    assert first.state.equal(outputs[0]) and first.index.tolist() == [0, 0]
    assert second.state.equal(others[2]) and second.index.tolist() == [2, 2]


def train(model, state, **options):
    run = fx.run_adaptive(model, state, fx.policies.Act(), ROUNDS, lambda s: s["hidden"], **options)
    (run.mixed.square().sum() + run.ponder_cost.sum()).backward()
    return run.index


def train_sharded(rank, model, shards, shapes):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.block, model.gate, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    index = train(model, shards[rank], shapes=shapes)
    return index, [2 * weight.grad.full_tensor() for weight in model.parameters()]


@pytest.mark.parametrize("shapes", ["compact", [4, 32]], ids=str)
@pytest.mark.parametrize("first_rows", [0, 5], ids=["an empty shard", "a shallow shard"])
def test_training_under_fsdp(first_rows, shapes):
    model, state = Toy(), make_state(24)
    index = train(model, state)
    expected = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    parts = index.argsort().tensor_split([first_rows])
    assert (index[parts[0]] < index.max()).all()
    results = run_on_ranks(train_sharded, model, [rows_of(state, rows) for rows in parts], shapes)
    for rows, (found, grads) in zip(parts, results, strict=True):
        assert found.equal(index[rows])
        assert_close(grads, expected)


class Counter(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.sizes = []

    def step(self, state, round_index):
        self.sizes.append(len(state))
        return countdown(state + 0 * super().forward(state[:, None])[:, 0], round_index)

    forward = step


def sizes_on_mesh(rank, shape, how):
    """The ranks want 1 and 4 rounds. The second loop finds the weights gathered already."""
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    model = step = fully_shard(Counter(), mesh=mesh["inner"] if how == "inner" else mesh)
    if how == "method":
        register_fsdp_forward_method(model, "step")
        step = model.step
    if how == "unused":
        step = (model := Counter()).step
    for _ in range(2):
        run = fx.run_adaptive(step, torch.full((2,), 3.0 * rank), fx.policies.EntropyBelow(1), 4)
    run.state.sum().backward()
    assert len(model._forward_pre_hooks) == (how != "unused")
    return model.sizes


@pytest.mark.parametrize(
    "shape, how, waits",
    [
        ((1, 2), "inner", True),
        ((2, 1), "inner", False),
        ((2, 1), "replicated", True),
        ((1, 2), "method", True),
        ((1, 2), "unused", False),
    ],
    ids=str,
)
def test_a_rank_waits_only_for_those_that_share_a_module_of_its_step(shape, how, waits):
    first, second = run_on_ranks(sizes_on_mesh, shape, how)
    assert (first, second) == ([2, 0, 0, 0] * 2 if waits else [2] * 2, [2] * 8)


def stream_sharded(rank):
    model = fully_shard(Counter(), mesh=init_device_mesh("cpu", (2,)))
    model.set_reshard_after_forward(True)
    inputs = torch.tensor([[0.0, 1]] if rank else [[3.0, 0], [2, 2]])
    runs = fx.stream_adaptive(model, iter(inputs), fx.policies.EntropyBelow(1), 4, batch_size=2)
    return [run.index.tolist() for run in runs], model.sizes


def test_streams_of_different_lengths():
    (first, sizes), (second, others) = run_on_ranks(stream_sharded)
    assert (first, second) == ([[3, 0], [2, 2]], [[0, 1]])
    assert others == [2, 1] + [0] * (len(sizes) - 2)


def decode_sharded(rank):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "mlp_size"), 8)
    model = LoopedDecoder(DecoderConfig(**sizes, layers=1, heads=1, rounds=4))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    policy, ids = fx.policies.FixedDepth((1, 4)[rank]), torch.randint(8, (2, 5))
    with torch.no_grad():
        return model(ids, policy=policy, cache_rule="copy_exit").index.unique().tolist()


def test_a_sharded_decoder_whose_tokens_want_1_and_4_rounds():
    assert run_on_ranks(decode_sharded) == [[0], [3]]
