"""Requests that join, leave, fail and come back for a second turn."""

import random

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.engine import scheduler

from benchmarks.memory import peak_bytes
from tests.engine.like_a_gpu import ROUTES
from tests.engine.plain_loop import decode_plainly
from tests.models.by_hand import RULES, tiny_model, trained_model
from tests.models.families import Sandwich, sandwich

GATE = policies.CdfThreshold(0.7)
PROMPT = list(b"The value of a ")


def finished(engine, *arguments, **options):
    request = engine.add(*arguments, **options)
    engine.run()
    return request


def rows_of(layer):
    """A list that gets the number of rows of each call."""
    rows = []
    layer.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    return rows


def slots_in_use(engine):
    return sum(cache.used for cache in engine._runner.caches.values())


@pytest.mark.parametrize("seed", range(24))
def test_random_arrival_cancelling_and_reuse(monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS", draw.choice([3, 512]))
    model = sandwich(noise=draw.choice([0, 2.0]), rounds=draw.choice([1, 3, 7]))
    policy = draw.choice([None, GATE, policies.Sampled(), policies.KlBelow(0.02)])
    shared = {
        "policy": policy,
        "cache_rule": RULES[seed % 4],
        "prefill": draw.choice(["policy", "full"]),
    }
    with ROUTES[draw.choice(list(ROUTES))]():
        speculate = draw.choice([None, True, False])
        engine, jobs = fx.Engine(model, max_sequences=3, speculate=speculate, **shared), []
        while len(jobs) < 8:
            prompt, reuse = [draw.randrange(8) for _ in range(draw.randint(1, 9))], None
            if (done := [job for job in jobs if job[0].done]) and draw.random() < 0.7:
                reuse, earlier, *_ = draw.choice(done)
                prompt = (earlier + reuse.tokens)[: draw.randint(1, 24)] + prompt[1:3]
            own = {"seed": draw.randrange(2), "eos_token_id": draw.sample(range(64), 3)}
            own |= draw.choice([{}, {"temperature": 0.4}, {"temperature": 1.0, "top_k": 4}])
            new = draw.randint(0, 7)
            jobs.append((engine.add(prompt, new, reuse=reuse, **own), prompt, new, own, []))
            for _ in range(draw.randrange(14)):
                before = {job[0]: len(job[0].tokens) for job in jobs}
                gained = engine.step()
                assert set(gained) == {x for x, count in before.items() if len(x.tokens) > count}
            if draw.random() < 0.3 and not (job := draw.choice(jobs))[0].done:
                job[0].cancel()
                job[4].append(len(job[0].tokens))
        engine.run()
    for request, prompt, new, own, cancelled_at in jobs:
        alone = finished(fx.Engine(model, speculate=False, **shared), prompt, new, **own)
        kept = slice(*cancelled_at or [None])
        assert request.done and (request.tokens, request.index) == (
            alone.tokens[kept],
            alone.index[kept],
        )
        assert request.logprobs == pytest.approx(alone.logprobs[kept], abs=1e-9)
    jobs = job = done = reuse = request = before = gained = None
    assert not slots_in_use(engine)


@pytest.mark.parametrize("rule", RULES)
def test_a_second_turn_runs_only_what_is_new(rule):
    model = trained_model()
    engine = fx.Engine(model, policy=GATE, cache_rule=rule, speculate=False)
    first = finished(engine, PROMPT, 10)
    prompt, embedded = PROMPT + first.tokens + PROMPT[:4], rows_of(model.model.embed_tokens)
    second = finished(engine, prompt, 5, reuse=first)
    assert embedded[0] in (
        5,
        6,
    )  # The first turn's last token never ran, and one may not have ended.
    assert (second.tokens, second.index) == decode_plainly(model, prompt, 5, rule, GATE)[:2]


def test_a_second_turn_without_a_seed_keeps_its_random_start():
    model = sandwich(noise=2.0)
    engine, embedded = fx.Engine(model), rows_of(model.embed)
    first = finished(engine, [1, 2, 3, 4], 3, seed=5)
    embedded.clear()
    second = finished(engine, [1, 2, 3, 4, 9], 3, reuse=first)
    assert embedded[0] == 1
    assert second.logprobs == pytest.approx(finished(engine, [1, 2, 3, 4, 9], 3, seed=5).logprobs)


def test_requests_beyond_the_limit_wait_and_take_freed_places():
    model = trained_model()
    engine, rows = fx.Engine(model, max_sequences=2, speculate=False), rows_of(model.model.norm)
    requests = [engine.add([65], new) for new in (6, 1, 2, 3)]
    engine.run()
    assert [len(request.tokens) for request in requests] == [6, 1, 2, 3]
    assert rows == [2] * 24 and engine.passes == 24 and engine.step() == []


def test_a_long_prompt_stalls_no_other_request():
    model = trained_model()
    engine, rows = fx.Engine(model, speculate=False), rows_of(model.model.norm)
    long, short = engine.add([65] * 1500, 1), engine.add(PROMPT, 2)
    while not short.done:
        engine.step()
    assert engine.passes == 8 and not long.done and max(rows) <= scheduler.PROMPT_TOKENS + 2


def test_memory_follows_the_tokens_that_exist():
    model = trained_model()
    model.max_positions, ids = 2**16, torch.tensor([PROMPT] * 4)

    def peak(new):
        return peak_bytes(lambda: finished(fx.Engine(model), ids[0], new, eos_token_id=32), "cpu")

    assert peak(30000) < 1.1 * peak(30)


def test_a_cache_is_freed_with_its_request():
    engine = fx.Engine(trained_model())
    first = finished(engine, PROMPT, 5)
    kept = slots_in_use(engine)
    second = finished(engine, PROMPT + first.tokens, 1, reuse=first)
    assert kept == 4 * 19 and slots_in_use(engine) == 4 * 20
    del first
    assert slots_in_use(engine) == 4 * 20 and second.done
    del second
    assert not any(
        x.numel() for pool in engine._runner.caches["round"].pools.values() for x in pool
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_that_meets_nan_spoils_no_other(route):
    model = sandwich().requires_grad_(False)
    model.embed.weight[63] = torch.nan
    with ROUTES[route]():
        engine = fx.Engine(model, max_sequences=2)
        bad = engine.add([1, 63] * 30, 5)
        beside, after = engine.add([1, 2], 9), engine.add([4], 9)
        with pytest.raises(RuntimeError, match="position 60: the model's logits hold nan"):
            engine.run()
    assert bad.done and not bad.tokens and "failed" in repr(bad)
    for request, prompt in ((beside, [1, 2]), (after, [4])):
        assert request.tokens == decode_plainly(model, prompt, 9, "full")[0] and not request.error


@pytest.mark.parametrize("stage", ["prelude", "adapter", "coda", "lm_head"])
def test_an_interrupted_pass_runs_again(stage):
    model, calls = sandwich(cache_rule="copy_exit"), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) in (1, 2, 4):
            raise KeyboardInterrupt

    expected = decode_plainly(model, [1, 2, 3], 12, "copy_exit", GATE)[0]
    getattr(model, stage).register_forward_hook(interrupt)
    engine = fx.Engine(model, policy=GATE)
    request = engine.add([1, 2, 3], 12)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            engine.run()
    engine.run()
    assert request.tokens == expected


@pytest.mark.parametrize("speculate", [False, True])
def test_processors_and_criteria_see_each_final_token_once(speculate):
    from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor

    model, seen, judged, no_repeat = trained_model(), [], [], NoRepeatNGramLogitsProcessor(2)

    def note(ids, scores):
        seen.append(ids[0].tolist())
        return scores.add_(1)

    def enough(ids, scores):
        judged.append(ids[0].tolist())
        return torch.tensor([len(judged) == 20])

    options = {
        "logits_processor": LogitsProcessorList([no_repeat, note]),
        "stopping_criteria": enough,
    }
    request = finished(fx.Engine(model, speculate=speculate), PROMPT, 99, **options)
    ids = PROMPT + request.tokens
    assert seen == [ids[:n] for n in range(15, 35)] and judged == [ids[:n] for n in range(16, 36)]
    tokens, _, logprobs = decode_plainly(
        model,
        PROMPT,
        20,
        "full",
        choose=lambda x, at: no_repeat(torch.tensor([ids[: at + 1]]), x[None]).argmax(),
    )
    assert request.tokens == tokens != decode_plainly(model, PROMPT, 20, "full")[0]
    assert request.logprobs == pytest.approx(logprobs)


@pytest.mark.parametrize(
    "processor, message",
    [
        (lambda _, scores: 1 / 0, "division"),
        (lambda _, scores: scores[0], r"scores of shape \[1, 128\], got \[128\]"),
        (lambda _, scores: scores - torch.inf, "the processors allow none"),
    ],
)
def test_a_processor_that_fails_ends_its_request_alone(processor, message):
    engine = fx.Engine(trained_model())
    bad, good = engine.add(PROMPT, 3, logits_processor=processor), engine.add(PROMPT, 3)
    with pytest.raises(Exception, match=message) as raised:
        engine.run()
    assert bad.error is raised.value and len(good.tokens) == 3


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"ids": []}, ValueError, "at least one token"),
        ({"ids": "text"}, TypeError, "list or a tensor"),
        ({"ids": [[1]]}, TypeError, "each of ids must be an integer"),
        ({"ids": torch.ones(1, 2).long()}, ValueError, "one prompt"),
        ({"ids": [1, 64]}, ValueError, r"\[0, 64\), got 64 at \[1\]"),
        ({"ids": [1] * 70000}, ValueError, "65536 tokens.*a prompt of 70000"),
        ({"seed": -1}, ValueError, "seed"),
        ({"logits_processor": 3}, TypeError, "must be callable"),
        ({"reuse": [1]}, TypeError, "reuse must be a request"),
    ],
)
def test_a_bad_request_is_refused_and_the_others_go_on(change, error, message):
    engine = fx.Engine(tiny_model())
    good = engine.add([1, 2], 3, eos_token_id=[])
    engine.step()
    with pytest.raises(error, match=message):
        engine.add(**{"ids": [1], "max_new_tokens": 2} | change)
    engine.run()
    assert len(good.tokens) == 3


def test_what_cannot_be_reused():
    engine, other = fx.Engine(tiny_model()), fx.Engine(tiny_model())
    with pytest.raises(ValueError, match="that is done"):
        engine.add([1], 1, reuse=engine.add([1], 1))
    with pytest.raises(ValueError, match="of this engine"):
        engine.add([1], 1, reuse=finished(other, [1], 1))


def test_an_engine_may_enter_and_leave_inference_mode():
    model = trained_model()
    with torch.inference_mode():
        engine = fx.Engine(model, policy=policies.Sampled())
        request = engine.add(PROMPT, 8, seed=0)
        engine.step()
    engine.run()
    assert request.tokens == finished(engine, PROMPT, 8, seed=0).tokens


def test_where_every_round_runs_a_policys_own_decide_counts():
    class Surest(policies.CdfThreshold):
        def decide(self, signals):
            return signals.gate_logits.argmax(-1)

    model, policy = trained_model(), policies.AnyOf(Surest(0.5))
    made = model.generate(torch.tensor([PROMPT]), 8, policy=policy)
    assert made.index.equal(model(made.tokens, policy=policy).index[:, -9:-1])
    assert not made.index.equal(model(made.tokens, policy=GATE).index[:, -9:-1])


def test_a_request_on_which_the_model_raises_fails_alone():
    class Short(Sandwich):
        def run_round(self, state, ctx):
            if ((ctx.positions > 9) & (ctx.round_index == 2)).any():
                raise IndexError("no such position")
            return super().run_round(state, ctx)

    model = Short().double()
    engine = fx.Engine(model, speculate=False)
    good, bad, late = engine.add([1, 2], 6), engine.add([3] * 20, 2), engine.add([4] * 8, 9)
    with pytest.raises(IndexError):
        engine.run()
    assert good.tokens == decode_plainly(model, [1, 2], 6, "full")[0] and not good.error
    assert bad.error and not bad.tokens and late.error and len(late.tokens) == 3


def test_a_long_prompt_is_not_starved_and_waiting_costs_no_time(monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS", 16)
    monkeypatch.setattr(scheduler, "_MOST_UNREAD", 64)
    engine = fx.Engine(trained_model(), max_sequences=100, max_rounds=1)
    long, others = engine.add([65] * 50, 1), [engine.add([66] * 9, 1) for _ in range(60)]
    while not long.done:
        engine.step()
        assert len(engine._active) < 12
    assert sum(request.done for request in others) < 10


@pytest.mark.parametrize("change", ["weights", "dtype", "autocast"])
def test_nothing_is_reused_from_another_model(change):
    model = sandwich().float()
    engine = fx.Engine(model)
    with torch.autocast("cpu", enabled=change == "autocast"):
        first = finished(engine, [1, 2, 3, 4], 3)
    if change == "weights":
        model.load_state_dict(Sandwich().state_dict())
    elif change == "dtype":
        model.double()
    second = finished(engine, [1, 2, 3, 4, 5], 3, reuse=first)
    fresh = finished(fx.Engine(model), [1, 2, 3, 4, 5], 3)
    assert second.logprobs == pytest.approx(fresh.logprobs, abs=1e-5)


def test_finished_requests_keep_a_bounded_cache():
    engine = fx.Engine(trained_model(), max_sequences=2, max_reuse_bytes=1)
    requests = [engine.add(PROMPT, 2) for _ in range(20)]
    engine.run()
    assert slots_in_use(engine) == 2 * 4 * 16
    assert finished(engine, PROMPT, 2, reuse=requests[0]).tokens == requests[0].tokens


def test_a_pass_cannot_start_another():
    engine = fx.Engine(trained_model())
    engine.add(PROMPT, 2, stopping_criteria=lambda *_: engine.run())
    with pytest.raises(RuntimeError, match="from inside a pass"):
        engine.run()
