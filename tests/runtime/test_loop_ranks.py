"""`run_adaptive(group=...)` on two ranks with sharded weights, against one process."""

import fastexit as fx
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.ranks import run_on_ranks
from tests.runtime.toy import ROUNDS, Toy, make_state, rows_of


def disagree(rank, max_rounds):
    block = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    # A root module would keep its weights gathered, and the ranks would not meet again.
    block.set_reshard_after_forward(True)
    outputs = []

    def step(state, round_index):
        outputs.append(block(state))
        return outputs[-1], fx.Signals()

    policy = fx.policies.FixedDepth((1, 3)[rank])
    with torch.no_grad():
        run = fx.run_adaptive(
            step, torch.ones(2, 2), policy, max_rounds[rank], group=dist.group.WORLD
        )
    return run, outputs


@pytest.mark.parametrize("max_rounds", [(4, 4), (1, 3)])
def test_ranks_disagree(max_rounds):
    (first, outputs), (second, others) = run_on_ranks(disagree, max_rounds)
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
    index = train(model, shards[rank], group=dist.group.WORLD, shapes=shapes)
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
