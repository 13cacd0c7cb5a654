"""Overlapping the rounds of successive tokens changes the passes, and nothing else."""

import random
from contextlib import nullcontext
from itertools import product

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.engine.drafts import Copies
from fastexit.models import DecoderConfig, LoopedDecoder

from tests.engine.like_a_gpu import ROUTES, like_a_gpu
from tests.models.by_hand import RULES, generate_by_hand, padded_prompts, tiny_model, trained_model
from tests.models.families import sandwich

PROMPT = torch.tensor([list(b"The value of a ")])


def random_policy(draw, rounds):
    gate = policies.CdfThreshold(
        draw.uniform(0.1, 0.95), min_rounds=draw.randint(1, min(rounds, 2))
    )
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
            policies.FixedDepth(draw.randint(1, rounds)),
            policies.AnyOf(gate, change),
            policies.AllOf(gate, policies.Patience(1)),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_every_route_gives_the_tokens_of_the_reference(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = draw.choice([tiny_model, trained_model])(device)
    model.rounds = 1 + seed % 5
    lengths = [draw.randint(1, 7) for _ in range(draw.randint(1, 3))]
    (ids, mask), new = padded_prompts(lengths, device), draw.randint(1, 9)
    rule, policy, prefill = (
        RULES[seed % 4],
        random_policy(draw, model.rounds),
        draw.choice(["full", "policy"]),
    )
    expected = [
        generate_by_hand(model, own[real], new, rule, policy or policies.FixedDepth(5), prefill)
        for own, real in zip(ids, mask, strict=True)
    ]
    end = draw.choice([[], draw.choice(expected[0][0])])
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
        passes[speculate] = made.passes
    assert passes[True] < passes[False] + model.rounds  # It may start before the prompt is done.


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
    assert made.passes > 4  # Some drafts were wrong.
    found = (made.tokens[:, 1:] * torch.tensor([9, 3, 1])).sum(1).bincount(minlength=27)
    expected = chances.prod(1)[:, 0] * count
    assert expected.max() > 4 * expected.min() > 20
    assert ((found - expected).square() / expected).sum() < 54.1  # 99.9% for 26 degrees of freedom.


def model_that_drafts(is_right, size=16):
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
def test_drafts_that_are_always_right_or_always_wrong(device, no_copies, is_right, passes):
    model, ids = model_that_drafts(is_right).to(device), torch.tensor([[3], [7]], device=device)
    plain, overlapped = (model.generate(ids, 20, speculate=x) for x in (False, True))
    assert overlapped.tokens.equal(plain.tokens) and plain.tokens.unique().numel() > 3
    assert (plain.passes, overlapped.passes) == (4 * 19, passes)


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr(Copies, "propose", lambda *_: [])


@pytest.mark.parametrize("is_right, batch", [(True, 4), (False, 4), (True, 512)])
def test_by_default_it_drafts_only_while_that_pays(no_copies, is_right, batch):
    model, rows, new = model_that_drafts(is_right, 256), [], 64 if batch == 4 else 4
    model.model.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    made, needed = model.generate(torch.randint(50, (batch, 1)), new), batch * new * 4
    if is_right:
        assert sum(rows) == needed
        assert made.passes <= new + 6 if batch == 4 else made.passes == 4 * (new - 1)
    else:  # Drafting all the way would run 2.5 times as many.
        assert needed < sum(rows) < 1.25 * needed


def test_drafts_get_another_try_once_they_have_failed(no_copies):
    model = model_that_drafts(False, 256)
    engine = fx.Engine(model)
    engine.add([3], 40)
    engine.run()
    model.model.norm.weight.fill_(1)
    engine.add([3], 300)
    engine.run()
    assert engine.passes - 4 * 40 < 2.5 * 300


@pytest.mark.parametrize("policy", [None, policies.CdfThreshold(0.5)], ids=str)
def test_the_passes_are_the_fewest_that_the_trajectory_allows(no_copies, policy):
    model = trained_model()
    made = model.generate(PROMPT, 60, policy=policy, speculate=True)
    answers = model(made.tokens[:, :-1]).logits[0, -59:].argmax(-1)
    rounds, index = torch.arange(4), made.index[0, 1:]
    differs = (answers != made.tokens[0, -59:, None]) & (rounds < index[:, None])
    starts = (1 + (differs * (rounds + 1)).amax(1)).cumsum(0).roll(1) * (torch.arange(59) > 0)
    assert made.passes <= 1.1 * (starts + index + 1).max() < 2 * 59


def test_a_subclass_drafts_as_its_parent_does():
    class Mine(policies.CdfThreshold):
        pass

    class Counting(Mine):
        def step(self, memory, signals, round_index):
            seen.append(len(round_index))
            return super().step(memory, signals, round_index)

    class Declared(Counting):
        allows_drafts = True

    def passes(kind):
        return trained_model().generate(PROMPT, 30, policy=kind(0.9)).passes

    seen = []
    assert passes(policies.CdfThreshold) == passes(Mine) < passes(Counting) and max(seen) == 1
    assert passes(Declared) == passes(Mine) and max(seen) > 1


@pytest.mark.parametrize("rounds", [1, 4])
def test_copies_take_a_text_that_repeats_below_one_pass_a_token(rounds):
    model = model_that_drafts(True)
    with torch.no_grad():  # Each token is followed by the next of seven.
        model.lm_head.weight.zero_()[:7] = model.model.embed_tokens.weight[:7].roll(1, 0)
    ids = torch.arange(16)[None] % 7
    plain, drafted = (
        model.generate(ids, 100, max_rounds=rounds, speculate=x) for x in (False, None)
    )
    assert drafted.tokens.equal(plain.tokens) and plain.tokens.equal(torch.arange(116)[None] % 7)
    assert drafted.passes < 35


def test_copies_that_fail_are_given_up():
    copies, draw = Copies(), random.Random(0)
    ids = [draw.randrange(3) for _ in range(400)]
    copies.observe(ids, 10, len(ids))
    assert copies.propose(ids, 4, 0)[-1][1] < 0.1
    ids += [5, 6, 7, 8] * 10
    copies.observe(ids, 10, len(ids))
    tokens, chances = zip(*copies.propose(ids, 6, 0), strict=True)
    assert tokens == (5, 6, 7, 8, 5, 6) and chances[-1] > 0.6


def test_a_deep_loop_drafts_every_few_rounds(no_copies):
    model, rows = model_that_drafts(True, 512), []
    model.model.layers[0].register_forward_hook(lambda _, __, output: rows.append(len(output)))
    made = model.generate(torch.tensor([[3], [4]]), 24, max_rounds=64)
    assert made.passes < 24 * 64 / 6 and 8 <= max(rows) <= 2 * 46


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rule", RULES)
def test_a_draft_that_overflows_leaves_no_trace(route, rule):
    model, ids, drafted = model_that_drafts(False).half(), torch.tensor([[1, 2, 3]]), set()
    embed = model.model.embed_tokens
    with ROUTES[route]():
        expected = model.generate(ids, 12, cache_rule=rule, speculate=False).tokens
        never_chosen = [k for k in range(50) if k not in expected]
        embed.weight[never_chosen] = torch.inf
        assert model.generate(ids, 12, cache_rule=rule, speculate=True).tokens.equal(expected)
        embed.register_forward_hook(lambda _, given, __: drafted.update(given[0].tolist()))
        model.generate(ids, 12, cache_rule=rule, speculate=True)
    assert drafted & set(never_chosen)


@pytest.mark.parametrize("rule", RULES)
def test_a_random_start_follows_the_seed_and_not_the_drafts(rule):
    model = sandwich(noise=3.0, cache_rule=rule)

    def generate(seed, speculate):
        engine = fx.Engine(model, policy=policies.CdfThreshold(0.8), speculate=speculate)
        request = engine.add(PROMPT[0] % 64, 20, seed=seed)
        engine.run()
        return request.logprobs

    assert generate(0, True) == pytest.approx(generate(0, False), abs=1e-9)
    assert generate(1, True) != pytest.approx(generate(0, True), abs=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_rows_that_share_a_scale_run_alone():
    model = torch.ao.quantization.quantize_dynamic(trained_model().float(), {torch.nn.Linear})
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    alone = [model.generate(row[None], 30, speculate=False).tokens for row in ids]
    assert model.generate(ids, 30).tokens.equal(torch.cat(alone))


@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_rows_with_scales_of_their_own_draft_and_exit(kind):
    from torchao import quantization

    model = trained_model().float()
    quantization.quantize_(model, getattr(quantization, kind)())
    for policy in (None, policies.KlBelow(0.05)):
        plain, drafted = (
            model.generate(PROMPT, 12, policy=policy, speculate=x) for x in (False, None)
        )
        assert drafted.tokens.equal(plain.tokens) and drafted.passes < plain.passes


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
