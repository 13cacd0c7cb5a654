"""What every model must do, against a plain float64 loop without a cache."""

import random
from itertools import product

import fastexit as fx
import pytest
import torch
from fastexit import _native, policies
from fastexit.engine.sampling import Sampling, noise_key
from torch.testing import assert_close

from tests.engine.like_a_gpu import ROUTES
from tests.engine.plain_loop import decode_plainly, run_plainly
from tests.models.by_hand import RULES, padded_prompts
from tests.models.families import FAMILIES

every_model = pytest.mark.parametrize("family", FAMILIES)
every_rule = pytest.mark.parametrize("rule", RULES)


@torch.no_grad()
def policies_for(model):
    """Each stops about half of the tokens that it sees."""
    signals = model(torch.arange(24, device=model.device).view(3, 8)).signals

    def middle(values):
        return round(values.nanmedian().item() * 0.999, 6)

    found = [
        policies.EntropyBelow(middle(signals.entropy)),
        policies.AnyOf(policies.KlBelow(middle(signals.kl)), policies.Patience(2)),
        policies.CosineAtLeast(middle(signals.cosine)),
    ]
    if signals.gate_logits is not None:
        found[2] = policies.AnyOf(found[2], policies.CdfThreshold(0.7))
    return found


def sampler(settings, seed):
    sampling = Sampling(
        settings.get("temperature", 0), settings.get("top_k"), settings.get("top_p", 1)
    )
    return lambda logits, position: sampling.choose(logits[None], [noise_key(seed, position)])


@every_model
@every_rule
@pytest.mark.parametrize("kind", range(4), ids=["no policy", "entropy", "kl", "states"])
def test_decoding(device, family, rule, kind):
    model, draw = FAMILIES[family](device), random.Random(f"{family} {rule} {kind}")
    policy, prefill = [None, *policies_for(model)][kind], draw.choice(["policy", "policy", "full"])
    # The second repeats itself, so that tokens are copied from it.
    prompts = [[draw.randrange(64)], [draw.randrange(64) for _ in range(3)] * 4, [5, 9, 2, 7]]
    settings = [{"temperature": 0.8}, {}, {"temperature": 1.1, "top_k": 9, "top_p": 0.9}]
    expected = [
        decode_plainly(model, prompt, 6, rule, policy, prefill, sampler(own, seed))
        for seed, (prompt, own) in enumerate(zip(prompts, settings, strict=True))
    ]
    routes, passes = ROUTES if device == "cpu" else ["native"], {}
    for route, speculate in product(routes, [False, True, None]):
        if speculate is None and route != "native":
            continue
        launches = sum(_native.launches().values())
        with ROUTES[route]():
            options = {"policy": policy, "cache_rule": rule, "prefill": prefill}
            engine = fx.Engine(model, speculate=speculate, **options)
            requests = [
                engine.add(prompt, 6, seed=seed, eos_token_id=[], **own)
                for seed, (prompt, own) in enumerate(zip(prompts, settings, strict=True))
            ]
            engine.run()
        for request, (tokens, index, logprobs) in zip(requests, expected, strict=True):
            assert (request.tokens, request.index) == (tokens, index), (route, speculate)
            assert request.logprobs == pytest.approx(logprobs, abs=1e-6)
        if policy is None:  # Then attention is the only kernel.
            assert (sum(_native.launches().values()) > launches) == (route == "native")
        passes[speculate] = engine.passes
    assert passes[True] <= passes[False]


@every_model
@every_rule
def test_a_prompt_in_chunks(monkeypatch, device, family, rule):
    monkeypatch.setattr("fastexit.engine.scheduler.PROMPT_TOKENS", 110)
    model = FAMILIES[family](device)
    model.max_positions = 256
    policy, prompts = (
        policies_for(model)[0],
        [torch.randint(64, (n,)).tolist() for n in (170, 3, 50)],
    )
    engine = fx.Engine(model, policy=policy, cache_rule=rule)
    requests = [engine.add(prompt, 2, eos_token_id=[]) for prompt in prompts]
    engine.run()
    for prompt, request in zip(prompts, requests, strict=True):
        tokens, index, logprobs = decode_plainly(model, prompt, 2, rule, policy)
        assert (request.tokens, request.index) == (tokens, index)
        assert request.logprobs == pytest.approx(logprobs, abs=1e-6)


@every_model
@every_rule
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_forward_call_and_its_gradients(device, family, rule, recomputes):
    model, (ids, mask) = FAMILIES[family](device), padded_prompts([9, 1, 6], device)
    policy, mask[0, 4] = policies_for(model)[0], False
    if recomputes:
        model.gradient_checkpointing_enable()
    found, ours, theirs = model(ids, mask, policy=policy, cache_rule=rule), 0, 0
    for row in range(3):
        logits, index = run_plainly(model, ids[row, mask[row]], rule, policy)
        ran = ((torch.arange(model.rounds) <= index[:, None]) | (rule == "full")).to(device)
        own = found.logits[row, mask[row]]
        assert found.index[row, mask[row]].tolist() == index.tolist()
        assert_close(own[ran], logits[ran])
        ours, theirs = ours + own[ran].sin().sum(), theirs + logits[ran].sin().sum()
    assert found.index[mask].unique().numel() > 1
    weights = list(model.parameters())
    assert_close(*(torch.autograd.grad(x, weights, materialize_grads=True) for x in (ours, theirs)))


@every_model
@every_rule
def test_what_is_recorded_is_what_decodes(device, family, rule):
    model = FAMILIES[family](device)
    model.cache_rule, policy = rule, policies_for(model)[0]
    engine = fx.Engine(model, policy=policy)
    request = engine.add([3, 1, 4, 1, 5], 8, temperature=1, eos_token_id=[])
    engine.run()
    ids = torch.tensor([[3, 1, 4, 1, 5, *request.tokens]], device=device)
    labels = ids.masked_fill(torch.arange(13, device=device) < 5, -100)
    report = fx.evaluate(policy, model.record(ids, labels=labels, policy=policy))
    assert report.loss == pytest.approx(-sum(request.logprobs) / 8)
    assert report.mean_rounds == pytest.approx(sum(request.index) / 8 + 1)
