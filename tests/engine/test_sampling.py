"""The sampler's distribution, and its noise."""

import pytest
import torch
from fastexit.engine.sampling import NO_TOKEN, Sampling, noise_key

from tests.cuda_sort import SortingLikeCuda
from tests.models.by_hand import tiny_model


def draw(logits, temperature=1.0, top_k=None, top_p=1.0):
    keys = [noise_key(0, position) for position in range(len(logits))]
    return Sampling(temperature, top_k, top_p).choose(logits, keys)


@pytest.mark.parametrize(
    "temperature, top_k, top_p, shares",
    [
        (1, None, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, 99, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1e-300, None, 1, [0, 1, 0, 0]),
    ],
)
def test_sampled_shares(temperature, top_k, top_p, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20000, 4)
    drawn = draw(logits, temperature, top_k, top_p)
    assert (drawn.bincount(minlength=4) / 20000).tolist() == pytest.approx(shares, rel=0.1)


def test_a_long_tail_gets_its_share():
    chances = 1 / torch.arange(1.0, 1025)
    chances /= chances.sum()
    found = draw(chances.log().expand(10000, -1)).bincount(minlength=1024)
    found, expected = (x.view(32, 32).sum(1) for x in (found, chances * 10000))
    assert ((found - expected).square() / expected).sum() < 61.1  # 99.9% for 31 degrees of freedom.


def test_close_distributions_mostly_draw_the_same():
    logits = torch.randn(2000, 500)
    assert (draw(logits) == draw(logits + 0.05 * torch.randn_like(logits))).float().mean() > 0.9


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_top_k_hides_no_nan_logit(sign):
    logits = torch.tensor([[1.0, 2, torch.nan, 3]]).copysign(torch.tensor([1, 1, sign, 1]))
    with SortingLikeCuda():
        assert draw(logits, top_k=2) == NO_TOKEN


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("temperature", [0, 5])
def test_nan_logits_are_an_error(speculate, temperature):
    model, ids = tiny_model().requires_grad_(False), torch.ones(2, 1, dtype=torch.int64)
    model.model.embed_tokens.weight[2:] = torch.nan
    with pytest.raises(RuntimeError, match="logits hold nan"):
        model.generate(ids, 9, temperature=temperature, speculate=speculate, eos_token_id=[])


def test_an_overflow_in_float16_is_no_end_of_text():
    model = tiny_model().requires_grad_(False).half()
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj):
        layer.weight.mul_(3000)
    with pytest.raises(RuntimeError, match="logits hold nan"):
        model.generate(torch.ones(1, 3, dtype=torch.int64), 4)


def test_nearby_seeds_and_positions_draw_apart():
    keys = [noise_key(seed, position) for seed in range(100) for position in range(100)]
    drawn = Sampling(1.0, None, 1.0).choose(torch.zeros(len(keys), 4), keys).view(100, 100)
    for first, second in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1]), (drawn, drawn.T)):
        assert (first == second).float().mean() == pytest.approx(0.25, abs=0.025)
