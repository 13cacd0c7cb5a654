"""`progressive_loss`: its draws, its value and gradient, and two ranks."""

from collections import Counter

import pytest
import torch
from fastexit.losses import progressive_loss
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.ranks import run_on_ranks


def restart_rounds(seed, max_rounds):
    """n and k, seen from inside the step."""
    calls = []

    def step(state, round_index):
        calls.append(torch.is_grad_enabled())
        assert round_index == len(calls) - 1
        return state

    generator = torch.Generator().manual_seed(seed)
    progressive_loss(step, torch.ones(()), abs, max_rounds=max_rounds, alpha=1, generator=generator)
    return calls.count(False), calls.count(True)


def test_draws_are_uniform():
    counts = Counter(restart_rounds(seed, 3) for seed in range(1800))
    wanted = {(n, k): 600 / (3 - n) for n in range(3) for k in range(1, 4 - n)}
    assert counts == pytest.approx(wanted, rel=0.2)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
@pytest.mark.parametrize("seed", range(4))
def test_value_and_gradient(seed, alpha):
    (n, k), weight = restart_rounds(seed, 5), torch.tensor(1.5, requires_grad=True)
    found = progressive_loss(
        lambda state, _: {"x": state["x"] * weight},
        {"x": torch.ones(())},
        lambda state: state["x"],
        max_rounds=5,
        alpha=alpha,
        generator=torch.Generator().manual_seed(seed),
    )
    wanted = (1 - alpha) * weight**5 + alpha * weight.detach() ** n * weight**k
    assert_close(found, wanted)
    assert_close(torch.autograd.grad(found, weight), torch.autograd.grad(wanted, weight))


def test_rounds_without_gradient_do_not_spoil_autocast():
    block, generator = nn.Linear(2, 2), torch.Generator().manual_seed(0)
    assert restart_rounds(0, 50)[0] > 0
    with torch.autocast("cpu", torch.bfloat16):
        loss = progressive_loss(
            lambda x, _: block(x),
            torch.ones(2),
            torch.sum,
            max_rounds=50,
            alpha=1,
            generator=generator,
        )
    assert torch.autograd.grad(loss, block.weight)[0].any()


def test_bad_input():
    with pytest.raises(ValueError, match="alpha must be in"):
        progressive_loss(max, 0, abs, max_rounds=2, alpha=2)
    with pytest.raises(ValueError, match="max_rounds must be at least 1"):
        progressive_loss(max, 0, abs, max_rounds=0)
    with pytest.raises(TypeError, match="group must be a process group"):
        progressive_loss(max, 0, abs, max_rounds=2, group=0)


def trained_weight(rank, wrapper, alpha):
    torch.manual_seed(0)
    block, inputs = nn.Linear(4, 4), torch.randn(8, 4)
    if wrapper is not None:
        inputs = inputs.chunk(2)[rank]
        block = (
            nn.parallel.DistributedDataParallel(block)
            if wrapper == "ddp"
            else fully_shard(block, reshard_after_forward=True)
        )
    optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(rank)  # Left alone, the ranks would draw apart.
    for _ in range(5):
        optimizer.zero_grad()
        progressive_loss(
            lambda x, _: block(x + inputs).tanh(),
            torch.zeros_like(inputs),
            lambda x: x.square().mean(),
            max_rounds=6,
            alpha=alpha,
            generator=generator,
        ).backward()
        optimizer.step()
    weight = next(block.parameters()).detach()
    return weight.full_tensor() if wrapper == "fsdp" else weight


@pytest.mark.parametrize("alpha", [0.5, 1])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_ranks_train_as_one_process(wrapper, alpha):
    assert_close(run_on_ranks(trained_weight, wrapper, alpha), [trained_weight(0, None, alpha)] * 2)


def test_a_seed_is_not_a_generator():
    with pytest.raises(TypeError, match=r"generator must be a torch\.Generator or None, got int"):
        progressive_loss(lambda x, _: x, torch.ones(()), torch.abs, max_rounds=2, generator=0)
