"""The routers against their formulas, one token at a time, and on two ranks."""

import math

import fastexit as fx
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from examples.routers import LENGTH, ROUTERS, SYMBOLS, RoutedModel, decode, train
from tests.cuda_sort import SortingLikeCuda
from tests.ranks import run_on_ranks

BOTH = [fx.ExpertChoiceRouter, fx.TokenChoiceRouter]


def tokenwise(x, round_index, rows, positions):
    return torch.tanh(x * (round_index + 1)) + (rows + positions / 8)[:, None]


def expert_choice_by_hand(router, state):
    states, indices, errors = [], [], []
    for row, sequence in enumerate(state):
        x, index, alive = list(sequence), [0] * len(sequence), list(range(len(sequence)))
        for now in range(router.rounds):
            scores = {k: router.score(x[k])[now] for k in alive}
            quota = max(1, len(x) * (router.rounds - now) // router.rounds)
            alive = sorted(alive, key=scores.get, reverse=True)[:quota]
            errors += [-(s if k in alive else -s).sigmoid().log() for k, s in scores.items()]
            for k in alive:
                update = tokenwise(x[k][None], now, torch.tensor([row]), torch.tensor([k]))[0]
                x[k], index[k] = x[k] + 0.1 * scores[k].sigmoid() * update, now
        states.append(torch.stack(x))
        indices.append(index)
    return torch.stack(states), torch.tensor(indices), 0.001 * torch.stack(errors).mean()


def token_choice_by_hand(router, state):
    scores = router.score(state)
    probs, output = scores.softmax(-1), torch.zeros_like(state)
    for row, k in torch.ones(state.shape[:2]).nonzero():
        x = state[row, k][None]
        for now in range(1 + probs[row, k].argmax()):
            x = tokenwise(x, now, row[None], k[None])
        output[row, k] = state[row, k] + probs[row, k].max() * x[0]
    index = probs.argmax(-1)
    balance = sum(3 * (index == k).double().mean() * probs[..., k].mean() for k in range(3))
    return output, index, 0.1 * balance + 0.001 * scores.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "kind, by_hand", list(zip(BOTH, (expert_choice_by_hand, token_choice_by_hand), strict=True))
)
@pytest.mark.parametrize("tokens", [1, 7])
def test_values_losses_and_gradients(kind, by_hand, tokens):
    router, state = kind(4, 3).double(), torch.randn(3, tokens, 4).double().requires_grad_()
    sizes = []
    found = router(state, lambda x, *where: sizes.append(len(x)) or tokenwise(x, *where))
    expected = by_hand(router, state)
    assert_close((found.state, found.index, found.loss), expected)
    assert sum(sizes) == (found.index + 1).sum()
    grads = [
        torch.autograd.grad(output.sin().sum() + 100 * loss, (state, router.score.weight))
        for output, loss in ((found.state, found.loss), expected[::2])
    ]
    assert_close(*grads)


def test_routing_does_not_look_ahead():
    router = fx.ExpertChoiceRouter(1, 2, scale=0.0).eval()
    nn.init.ones_(router.score.weight)

    def exits(*probs):
        state = torch.tensor(probs).logit()[None, :, None]
        return router(state, lambda x, *_: x).index[0].tolist()

    assert (exits(0.6, 0.1), exits(0.6, 0.9), exits(0.1)) == ([1, 0], [1, 1], [0])
    router.train()
    assert exits(0.6, 0.9) == [0, 1]


@pytest.mark.parametrize("name", ROUTERS)
@torch.no_grad()
def test_a_later_token_never_changes_an_earlier_one(name):
    model, tokens = RoutedModel(*ROUTERS[name]).double().eval(), torch.randint(SYMBOLS, (4, 10))
    logits, routed = model(tokens)
    assert routed.index.unique().numel() == 3
    cache = model.new_cache(4)
    for k in range(10):
        alone, step = model(tokens[:, k : k + 1], cache, k)
        assert_close((alone[:, 0], step.index[:, 0]), (logits[:, k], routed.index[:, k]))


@pytest.mark.parametrize("kind", BOTH)
def test_padding_is_left_alone(device, kind):
    router, state = kind(4, 3).to(device), torch.randn(1, 9, 4, device=device)
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1]], device=device).bool()
    expected = router(state[:, mask[0]], tokenwise)
    found = router(state.masked_fill(~mask[..., None], math.nan), tokenwise, mask)
    assert_close((found.state[mask], found.loss), (expected.state[0], expected.loss))
    assert found.index[mask].equal(expected.index[0]) and (found.index[~mask] == -1).all()
    assert found.state[~mask].isnan().all()
    assert router(state, tokenwise, mask & False).loss == 0


@pytest.mark.parametrize("kind", BOTH)
def test_bad_arguments(kind):
    with pytest.raises(ValueError, match=r"\[batch, tokens, 4\]"):
        kind(4, 3)(torch.ones(2, 4), tokenwise)
    with pytest.raises(ValueError, match="block must return the shape"):
        kind(4, 3)(torch.ones(1, 2, 4), lambda x, *_: x[:1])
    with pytest.raises(ValueError, match="rounds must be at least 1"):
        kind(4, 0)


def test_a_scale_must_be_finite():
    with pytest.raises(ValueError, match="must be finite, got nan"):
        fx.ExpertChoiceRouter(4, 3, scale=torch.nan)


@pytest.mark.parametrize("name", ROUTERS)
def test_the_example_learns(name):
    model, strings = RoutedModel(*ROUTERS[name]), torch.randint(SYMBOLS, (64, LENGTH))
    train(model, 80)
    assert (decode(model, strings)[0] == strings).float().mean() > 0.8


def backward(model, tokens):
    logits, routed = model(tokens)
    (logits.sin().mean() + routed.loss).backward()
    return routed.index


def backward_in_parallel(rank, model, tokens, wrapper):
    model.zero_grad()
    if wrapper == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # The second pass fails if the first left a weight without a gradient.
            model.zero_grad()
            backward(wrapped, tokens[rank])
        return [weight.grad for weight in model.parameters()]
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.block, model.router, model):
        fully_shard(module, mesh=mesh)
    backward(model, tokens[rank])
    return [weight.grad.full_tensor() for weight in model.parameters()]


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@pytest.mark.parametrize("name", ROUTERS)
def test_ranks_that_want_different_depths(name, wrapper):
    # In training, expert choice would give every rank a token in every round.
    model = RoutedModel(*ROUTERS[name]).double().eval()
    symbols = torch.arange(SYMBOLS)[:, None]
    tokens = symbols[model(symbols)[1].index.argmin(), None], torch.randint(SYMBOLS, (3, 9))
    assert [int(backward(model, shard).max()) for shard in tokens] == [0, 2]
    for grads in run_on_ranks(backward_in_parallel, model, tokens, wrapper):
        assert_close(grads, [weight.grad / 2 for weight in model.parameters()])


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_nan_score_of_either_sign_is_picked_first(device, sign):
    router = fx.ExpertChoiceRouter(1, 2).to(device)
    scores = torch.tensor([1.0, 3, math.nan, 2]).copysign(torch.tensor([1, 1, sign, 1])).to(device)
    router.score.register_forward_hook(lambda *_: scores[:, None].expand(4, 2))
    with SortingLikeCuda():
        routed = router(torch.ones(1, 4, 1, device=device), tokenwise)
    assert routed.index.tolist() == [[0, 1, 1, 0]]
