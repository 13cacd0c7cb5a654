"""Cached, batched decoding against the uncached, one-sequence reference."""

import fastexit as fx
import pytest
import torch
from fastexit import policies

from tests.models.by_hand import RULES, generate_by_hand, padded_prompts, tiny_model, trained_model
from tests.models.families import sandwich
from tests.models.hf_models import hf_model

GATE = policies.CdfThreshold(0.6)
NEW = 6


def assert_equals_by_hand(device, rule, policy, prefill):
    model, (ids, mask) = tiny_model(device), padded_prompts([5, 1, 3], device)
    made = model.generate(
        ids, NEW, policy=policy, cache_rule=rule, prefill=prefill, attention_mask=mask.long()
    )
    assert made.tokens[:, :5].equal(ids)
    for row in range(3):
        expected = generate_by_hand(model, ids[row, mask[row]], NEW, rule, policy, prefill)
        assert (made.tokens[row, 5:].tolist(), made.index[row].tolist()) == expected
    assert made.index.unique().numel() > 1


@pytest.mark.parametrize("prefill", ["full", "policy"])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule(device, rule, prefill):
    assert_equals_by_hand(device, rule, GATE, prefill)


@pytest.mark.parametrize(
    "policy, rule",
    [
        (policies.Patience(1), "copy_exit"),
        (policies.KlBelow(0.12), "skip"),
        (policies.KlBelow(0.12), "full"),
        (policies.CosineAtLeast(0.93), "share_first"),
        (policies.AnyOf(policies.Act(0.2), policies.FixedDepth(3)), "copy_exit"),
    ],
    ids=str,
)
def test_other_policies(device, policy, rule):
    assert_equals_by_hand(device, rule, policy, "policy")


@pytest.mark.parametrize("rule", RULES)
def test_only_the_rounds_before_an_exit_run_and_no_sequence_waits(rule):
    model, sizes = tiny_model(), []
    model.model.layers[0].register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    options = {"policy": policies.Sampled(), "cache_rule": rule, "speculate": False}
    rounds = model.generate(torch.randint(64, (8, 1)), 10, eos_token_id=[], **options).index + 1
    if rule == "full":
        rounds[:, :-1] = 4  # No token reads the last one's later rounds.
    assert sum(sizes) == rounds.sum() and len(sizes) == rounds.sum(1).max()
    assert rule == "full" or len(sizes) < rounds.amax(0).sum()


@pytest.mark.parametrize("rule", RULES)
def test_end_of_text(device, rule):
    model, ids = tiny_model(device), torch.randint(64, (5, 4), device=device)
    options = {"policy": policies.AnyOf(GATE, policies.KlBelow(0.12)), "cache_rule": rule}
    endless = model.generate(ids, 8, **options)
    ends = [int(endless.tokens[0, 4]), int(endless.tokens[2, 7])]
    made = model.generate(ids, 8, eos_token_id=ends, **options)
    for row, tokens in enumerate(endless.tokens[:, 4:].tolist()):
        count = next((k + 1 for k, token in enumerate(tokens) if token in ends), 8)
        assert made.tokens[row, 4:].tolist() == tokens[:count] + [tokens[count - 1]] * (8 - count)
        assert made.index[row].tolist() == endless.index[row, :count].tolist() + [-1] * (8 - count)
    assert model.generate(ids[:1], 8, eos_token_id=ends[0], **options).index[0, 1] == -1


def test_the_default_device_plays_no_part():
    model, (ids, mask) = tiny_model(), padded_prompts([5, 1, 3])
    options = {"policy": GATE, "attention_mask": mask, "prefill": "policy", "eos_token_id": 3}
    expected = model.generate(ids, 4, **options)
    with torch.device("meta"):
        assert model.generate(ids, 4, **options).tokens.equal(expected.tokens)


def test_autocast_leaves_float64_alone():
    model, ids = tiny_model(), torch.randint(64, (2, 3))
    with torch.autocast("cpu"):
        made = model.generate(ids, 4, policy=GATE)
    assert made.tokens.equal(model.generate(ids, 4, policy=GATE).tokens)


def test_a_norm_that_widens_as_under_cuda_autocast(monkeypatch):
    model, ids = tiny_model().bfloat16(), torch.randint(64, (2, 3))
    expected, norm = model.generate(ids, 4, policy=GATE), torch.nn.functional.rms_norm
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *x, **y: norm(*x, **y).float())
    assert model.generate(ids, 4, policy=GATE).tokens.equal(expected.tokens)


def test_nothing_to_generate():
    model, ids = tiny_model(), torch.ones(2, 3, dtype=torch.int64)
    assert model.generate(ids, 0).tokens.equal(ids)
    assert model.generate(ids[:0], 4, policy=GATE).tokens.shape == (0, 7)


class LeastEntropy(policies.MostConfident):
    needs = ("entropy", "kl")

    def decide(self, signals):
        return (signals.entropy + signals.kl.nan_to_num()).argmin(-1)


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("policy", [policies.MostLikelyExit(), LeastEntropy()], ids=str)
def test_hindsight_needs_every_round(policy, speculate):
    model, ids = tiny_model(), torch.randint(64, (4, 3))
    made = model.generate(ids, 5, policy=policy, cache_rule="full", speculate=speculate)
    logits = model.trajectory(made.tokens).logits[:, 2:-1]
    assert logits.argmax(-1).gather(2, made.index[..., None])[..., 0].equal(made.tokens[:, 3:])
    assert made.index.equal(model.trajectory(made.tokens, policy=policy).index[:, 2:-1])
    with pytest.raises(TypeError, match="cannot run live"):
        model.generate(ids, 1, policy=policy, cache_rule="copy_exit")


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"input_ids": [[1, 2]]}, TypeError, "must be a tensor"),
        ({"input_ids": torch.ones(1, 2)}, TypeError, "int64"),
        ({"input_ids": torch.tensor([1, 2])}, ValueError, r"\[batch, tokens\]"),
        ({"input_ids": torch.tensor([[1, 64]])}, ValueError, r"\[0, 64\), got 64 at \[0, 1\]"),
        ({"input_ids": torch.ones(1, 0).long()}, ValueError, "end in a real token"),
        ({"attention_mask": torch.tensor([[1, 0]])}, ValueError, "pad on the left"),
        ({"attention_mask": torch.zeros(1, 2)}, TypeError, "attention_mask"),
        ({"attention_mask": torch.ones(2).bool()}, ValueError, "attention_mask must have shape"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 10**5}, ValueError, "65536 tokens"),
        ({"cache_rule": "copy"}, ValueError, "cache_rule must be one of"),
        ({"prefill": "all"}, ValueError, "prefill"),
        ({"eos_token_id": 64}, ValueError, "eos_token_id"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"top_k": 5}, ValueError, "need a temperature"),
        ({"temperature": 1, "top_p": 0}, ValueError, "top_p"),
        ({"temperature": 1, "generator": 0}, TypeError, "generator must be a torch.Generator"),
        ({"speculate": "auto"}, TypeError, "speculate must be True, False or None"),
        ({"compile": 1}, TypeError, "compile must be True, False or None"),
        ({"streamer": print}, TypeError, "streamer must have put and end"),
        ({"do_sample": True}, TypeError, "'do_sample'. To sample, pass a temperature above 0"),
        ({"use_cache": True, "min_p": 0.1}, TypeError, "always used\n.*transformers.MinPLogits"),
        ({"temprature": 1}, TypeError, "unexpected keyword argument 'temprature'$"),
        ({"logits_processor": lambda _, x: x[0]}, ValueError, r"scores of shape \[1, 64\]"),
        ({"logits_processor": lambda _, x: x - torch.inf}, RuntimeError, "processors allow none"),
        ({"stopping_criteria": lambda ids, _: ids > 0}, ValueError, "each of 1 rows, got 3"),
        ({"max_rounds": 0}, ValueError, "max_rounds"),
        ({"max_rounds": 10**13}, ValueError, "max_rounds must be at most"),
        ({"attention_mask": torch.tensor([[0, -10000]])}, ValueError, "only 0 and 1, got -10000"),
        ({"attention_mask": torch.tensor([[1, 2]])}, ValueError, "only 0 and 1, got 2"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        tiny_model().generate(**{"input_ids": torch.tensor([[1, 2]]), "max_new_tokens": 2} | change)


def test_criteria_count_padding_as_transformers_does_and_rows_end_in_an_end_of_text():
    from transformers import MaxLengthCriteria

    model, (ids, mask) = tiny_model(), padded_prompts([5, 1, 3])
    options = {"attention_mask": mask, "stopping_criteria": MaxLengthCriteria(7)}
    made = model.generate(ids, 4, eos_token_id=63, **options)
    assert made.index.ge(0).sum(1).tolist() == [2, 2, 2] and made.tokens[:, 7:].eq(63).all()


def test_the_suggested_processors_and_criteria_exist():
    import transformers
    from fastexit.engine import arguments

    names = [*arguments._PROCESSORS.values(), *arguments._CRITERIA.values()]
    assert [name for name in names if not hasattr(transformers, name)] == []


@pytest.mark.parametrize("speculate", [False, True])
def test_callables_that_keep_state_or_know_their_row_act_as_in_transformers(speculate):
    import transformers

    theirs, (ids, mask) = hf_model(), padded_prompts([5, 1, 3])
    ids = ids.clamp(min=0)

    def generate(model, **options):
        seen = []

        def ban_one_more(given, scores):
            seen.append(given.tolist())
            return scores.index_fill(1, torch.arange(len(seen)) * 3 + 1, -torch.inf)

        processors = [
            transformers.PrefixConstrainedLogitsProcessor(lambda row, _: [*range(row, 60, 3)], 1),
            transformers.EncoderRepetitionPenaltyLogitsProcessor(1.5, ids),
            ban_one_more,
        ]
        criteria = [lambda given, _: given.shape[1] >= torch.tensor([8, 99, 11])]
        return seen, model.generate(
            ids,
            attention_mask=mask.long(),
            max_new_tokens=9,
            eos_token_id=63,
            logits_processor=transformers.LogitsProcessorList(processors),
            stopping_criteria=transformers.StoppingCriteriaList(criteria),
            **options,
        )

    expected_calls, expected = generate(theirs, pad_token_id=63)
    calls, made = generate(
        fx.models.loop_layers(theirs, range(1, 3), rounds=1), speculate=speculate
    )
    assert made.tokens.equal(expected) and calls == expected_calls
    assert made.index.ge(0).sum(1).tolist() == [3, 9, 6]


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_rows_that_wait_for_each_other_get_the_tokens_that_they_get_alone(rule, speculate):
    from transformers import NoRepeatNGramLogitsProcessor

    model, ids = trained_model(), torch.randint(32, 128, (4, 6))
    options = {"policy": policies.KlBelow(0.05), "cache_rule": rule, "speculate": speculate}
    options |= {"logits_processor": NoRepeatNGramLogitsProcessor(2), "eos_token_id": ord("t")}
    made = model.generate(ids, 12, **options)
    engine = fx.Engine(model, policy=options["policy"], cache_rule=rule, speculate=False)
    own = {name: options[name] for name in ("logits_processor", "eos_token_id")}
    alone = [engine.add(row, 12, **own) for row in ids]
    engine.run()
    for request, tokens, index in zip(alone, made.tokens[:, 6:], made.index, strict=True):
        assert (tokens[index >= 0].tolist(), index[index >= 0].tolist()) == (
            request.tokens,
            request.index,
        )
    assert made.index.unique().numel() > 2


def test_a_row_that_waits_starts_no_draft_without_speculation():
    model, ids, started = tiny_model(), torch.randint(64, (4, 1)), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, __: started.extend(x[0].tolist()))
    options = {"policy": GATE, "cache_rule": "skip", "speculate": False}
    made = model.generate(ids, 6, logits_processor=lambda _, scores: -scores, **options)
    assert sorted(started) == sorted(made.tokens[:, :-1].flatten().tolist())


def test_a_processor_waits_for_prompts_that_are_not_admitted_at_once():
    model, (ids, mask) = tiny_model(), padded_prompts([40] * 70 + [1])
    expected = model.generate(ids, 2, attention_mask=mask).tokens
    made = model.generate(ids, 2, attention_mask=mask, logits_processor=lambda _, scores: scores)
    assert made.tokens.equal(expected)


@pytest.mark.filterwarnings("ignore")
def test_rows_that_share_a_scale_take_a_processor_only_one_at_a_time():
    model = torch.ao.quantization.quantize_dynamic(tiny_model().float(), {torch.nn.Linear})
    ids, options = torch.randint(64, (2, 3)), {"logits_processor": lambda _, scores: scores}
    assert model.generate(ids[:1], 4, **options).tokens.equal(model.generate(ids[:1], 4).tokens)
    with pytest.raises(ValueError, match="Call generate on each row"):
        model.generate(ids, 4, **options)


@pytest.mark.parametrize(
    "policy", [None, GATE, policies.Sampled(), policies.MostLikelyExit()], ids=str
)
def test_callables_that_change_nothing_change_no_sample(device, policy):
    model, (ids, mask) = sandwich(device, noise=1.0), padded_prompts([5, 1, 3], device)

    def sample(**callables):
        options = {"attention_mask": mask, "temperature": 1.0, "top_k": 9, "speculate": True}
        generator = torch.Generator().manual_seed(0)
        return model.generate(ids, 12, policy=policy, generator=generator, **options, **callables)

    expected, made = sample(), sample(stopping_criteria=lambda *_: False)
    assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)


def test_a_length_by_another_name_is_explained():
    model, ids = tiny_model(), torch.tensor([[1]])
    with pytest.raises(TypeError, match="Pass max_new_tokens, which does not count the prompt"):
        model.generate(ids, max_length=9)
    with pytest.raises(TypeError, match="max_new_tokens must be an integer"):
        model.generate(ids)
