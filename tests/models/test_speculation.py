"""Overlapping the rounds of successive tokens changes the passes, and nothing else."""

import random
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import pytest
import torch
from fastexit import policies
from fastexit.models import DecoderConfig, LoopedDecoder
from fastexit.models.decoding.guessing import Account, Costs
from fastexit.models.decoding.judges import Judge

from tests.models.by_hand import RULES, generate_by_hand, padded_prompts, tiny_model, trained_model
from tests.models.like_a_gpu import like_a_gpu

PROMPT = torch.tensor([list(b"The value of a ")])


def random_policy(draw):
    gate = policies.CdfThreshold(draw.uniform(0.1, 0.95), min_rounds=draw.choice([1, 1, 2]))
    change = policies.KlBelow(draw.choice([0.02, 0.12, 0.3]))
    return draw.choice(
        [
            None,
            gate,
            change,
            policies.Act(draw.uniform(0, 0.5)),
            policies.GateAbove(draw.uniform(0.2, 0.6)),
            policies.Patience(draw.choice([1, 2])),
            policies.CosineAtLeast(draw.choice([0.9, 0.93, 0.97])),
            policies.FixedDepth(draw.randint(1, 4)),
            policies.AnyOf(gate, change),
            policies.AllOf(gate, policies.Patience(1)),
        ]
    )


@pytest.mark.parametrize("seed", range(64))
def test_every_route_gives_the_tokens_of_the_reference(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = draw.choice([tiny_model, trained_model])(device)
    model.config = replace(model.config, rounds=1 + seed % 5)
    lengths = [draw.randint(1, 7) for _ in range(draw.randint(1, 3))]
    (ids, mask), new = padded_prompts(lengths, device), draw.randint(1, 9)
    rule, policy, prefill = RULES[seed % 4], random_policy(draw), draw.choice(["full", "policy"])
    expected = [
        generate_by_hand(model, own[real], new, rule, policy or policies.FixedDepth(5), prefill)
        for own, real in zip(ids, mask, strict=True)
    ]
    end = draw.choice([None, draw.choice(expected[0][0])])
    for tokens, index in expected:
        if end in tokens:
            count = tokens.index(end) + 1
            tokens[count:], index[count:] = [end] * (new - count), [-1] * (new - count)
    options = {"policy": policy, "cache_rule": rule, "prefill": prefill, "eos_token_id": end}
    routes, passes = [nullcontext, like_a_gpu] if device == "cpu" else [nullcontext], {}
    for route, speculate in product(routes, [False, True, None]):
        with route():
            made = model.generate(ids, new, attention_mask=mask, speculate=speculate, **options)
        assert (
            list(zip(made.tokens[:, -new:].tolist(), made.index.tolist(), strict=True)) == expected
        )
        assert speculate is None or passes.setdefault(speculate, made.passes) == made.passes
    assert passes[True] <= passes[False]


@pytest.mark.parametrize("cut", [{}, {"top_k": 5}, {"top_p": 0.8}], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_draws_belong_to_their_place(device, rule, cut):
    model, ids = trained_model(device), PROMPT.expand(3, -1).to(device)

    def sample(speculate, seed=0):
        generator = torch.Generator(device).manual_seed(seed)
        options = {"policy": policies.Sampled(generator=generator), "cache_rule": rule, **cut}
        options |= {"temperature": 1.2, "generator": generator, "eos_token_id": ord(".")}
        return model.generate(ids, 24, speculate=speculate, prefill="policy", **options)

    plain, overlapped = sample(False), sample(True)
    assert overlapped.tokens.equal(plain.tokens) and overlapped.index.equal(plain.index)
    assert overlapped.passes < plain.passes and sample(None).tokens.equal(plain.tokens)
    assert not plain.tokens[0].equal(plain.tokens[1])
    assert not sample(True, seed=1).tokens.equal(plain.tokens)


class OwnSampled(policies.Sampled):
    """Not built in, and random in its `start`."""


@pytest.mark.parametrize("route", [nullcontext, like_a_gpu])
def test_the_draws_of_a_users_policy_belong_to_their_place(route):
    def generate(kind, speculate):
        policy = kind(generator=torch.manual_seed(0))
        options = {"policy": policy, "cache_rule": "full", "speculate": speculate}
        return trained_model().generate(PROMPT.expand(2, -1), 12, **options)

    with route():
        made, expected = generate(OwnSampled, True), generate(policies.Sampled, False)
    assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)
    assert made.passes < expected.passes / 2


def test_sampled_pairs_of_tokens_follow_the_model():
    config = DecoderConfig(vocab_size=3, hidden_size=8, mlp_size=8, layers=1, heads=1, rounds=3)
    model, count = LoopedDecoder(config).double(), 6000
    with torch.no_grad():
        model.lm_head.weight.mul_(8)
        paths = torch.tensor([[0, *path] for path in product(range(3), repeat=3)])
        chances = model(paths).logits[:, :-1, -1].softmax(-1).gather(2, paths[:, 1:, None])
    made = model.generate(paths[:1, :1].expand(count, 1), 3, temperature=1, speculate=True)
    assert made.passes == 6  # Some guesses were wrong to the last.
    found = (made.tokens[:, 1:] * torch.tensor([9, 3, 1])).sum(1).bincount(minlength=27)
    expected = chances.prod(1)[:, 0] * count
    assert expected.max() > 4 * expected.min() > 20
    assert ((found - expected).square() / expected).sum() < 54.1  # 99.9% for 26 degrees of freedom.


def model_that_guesses(is_right, size=16):
    """Its layers do nothing. A final norm of -1 flips the state, so successive rounds disagree."""
    config = DecoderConfig(
        vocab_size=50, hidden_size=size, mlp_size=size, layers=1, heads=2, rounds=4
    )
    model = LoopedDecoder(config).requires_grad_(False)
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.norm.weight.fill_(1 if is_right else -1)
    return model


@pytest.mark.parametrize("is_right, passes", [(True, 3 + 19), (False, 4 * 19)])
def test_guesses_that_are_always_right_or_always_wrong(device, is_right, passes):
    model, ids = model_that_guesses(is_right).to(device), torch.tensor([[3], [7]], device=device)
    plain, overlapped = (model.generate(ids, 20, speculate=x) for x in (False, True))
    assert overlapped.tokens.equal(plain.tokens) and plain.tokens.unique().numel() > 3
    assert (plain.passes, overlapped.passes) == (4 * 19, passes)


@pytest.mark.parametrize("is_right, batch", [(True, 4), (False, 4), (True, 128)])
def test_by_default_it_guesses_only_while_that_pays(is_right, batch):
    model, rows, new = model_that_guesses(is_right, 256), [], 64 if batch == 4 else 4
    model.model.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    made, needed = model.generate(torch.randint(50, (batch, 1)), new), batch * new * 4
    if is_right:
        assert sum(rows) == needed and made.passes == (new + 2 if batch == 4 else 4 * (new - 1))
    else:  # Guessing all the way would run 2.5 times as many.
        assert needed < sum(rows) < 1.25 * needed


@pytest.mark.parametrize("rule", RULES)
def test_while_it_does_not_guess_only_the_last_round_is_judged(rule, monkeypatch):
    model, (ids, mask) = trained_model(), padded_prompts([5, 2, 7], "cpu")
    options = {"attention_mask": mask, "cache_rule": rule}
    expected = model.generate(ids, 20, speculate=False, **options)
    judged, judge = [], Judge.__call__
    monkeypatch.setattr(Judge, "__call__", lambda *seen: judged.append(1) or judge(*seen))
    monkeypatch.setattr(Costs, "overlap_can_pay", lambda *_: True)
    monkeypatch.setattr(Account, "allows_guess", lambda *_: False)
    made = model.generate(ids, 20, **options)
    assert made.tokens.equal(expected.tokens) and made.passes == 4 * 19
    assert len(judged) <= 4 + 19  # The prompt's rounds, then one for each token.

    draw = random.Random(0)  # Stops and starts leave the sequences at different rounds.
    monkeypatch.setattr(Account, "allows_guess", lambda *_: draw.random() < 0.3)
    made = model.generate(ids, 20, **options)
    assert made.tokens.equal(expected.tokens) and made.passes < 4 * 19


@pytest.mark.parametrize("policy", [None, policies.CdfThreshold(0.5)], ids=str)
def test_the_passes_are_the_fewest_that_the_trajectory_allows(policy):
    model = trained_model()
    made = model.generate(PROMPT, 60, policy=policy, cache_rule="full", speculate=True)
    answers = model.trajectory(made.tokens[:, :-1], logits=True).logits[0, -59:].argmax(-1)
    rounds, index = torch.arange(4), made.index[0, 1:]
    differs = (answers != made.tokens[0, -59:, None]) & (rounds < index[:, None])
    starts = (1 + (differs * (rounds + 1)).amax(1)).cumsum(0).roll(1) * (torch.arange(59) > 0)
    assert made.passes == (starts + index + 1).max() < 2 * 59


class Streamer:
    def __init__(self):
        self.values, self.ends = [], 0

    def put(self, value):
        assert not self.ends and value.is_cpu
        self.values.append(value.clone())

    def end(self):
        self.ends += 1


@pytest.mark.parametrize("route", [nullcontext, like_a_gpu])
@pytest.mark.parametrize("rule", RULES)
def test_a_streamer_sees_final_tokens_as_they_come(route, rule):
    model, streamer, seen = trained_model(), Streamer(), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(len(streamer.values)))
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    options = {"policy": policies.CdfThreshold(0.8), "cache_rule": rule, "temperature": 1}
    with route():
        made = model.generate(
            ids, 300, eos_token_id=list(b",.\n"), speculate=True, streamer=streamer, **options
        )
    prompt, *columns = streamer.values
    assert prompt.equal(ids) and streamer.ends == 1
    assert 5 < len(columns) == (made.index >= 0).sum(1).max() < min(made.passes - 5, 300)
    assert torch.stack(columns, 1).equal(made.tokens[:, ids.shape[1] :][:, : len(columns)])
    assert max(seen) > 1


def test_a_streamer_is_ended_after_an_error():
    streamer = Streamer()
    with pytest.raises(ValueError, match="cache_rule"):
        tiny_model().generate(PROMPT % 64, 3, cache_rule="all", streamer=streamer)
    assert streamer.ends == 1
