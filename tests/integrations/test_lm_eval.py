"""lm-evaluation-harness on tasks from local files, against its own HFLM and against the model."""

import json
import os

import fastexit as fx
import pytest
import torch
from fastexit import policies

from tests.models.by_hand import RULES, tiny_model

lm_eval = pytest.importorskip("lm_eval")
transformers = pytest.importorskip("transformers")

from fastexit.integrations.lm_eval import LoopedLM  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

DOCUMENTS = [
    {"text": "the sky is", "choices": ["blue", "a green fish", "blue and green"], "answer": 0},
    {"text": "a fish swims in the", "choices": ["sky", "sea"], "answer": 1},
    {
        "text": "two and two make four, " * 3 + "and one more is",
        "choices": ["5", "six"],
        "answer": 0,
    },
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e", "ab"], "max_gen_toks": 12, "do_sample": False},
    },
}


def letter_tokenizer():
    from tokenizers import Tokenizer, decoders, models

    letters = ["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVW0123456789 ,"]
    letters.append("\n")
    core = Tokenizer(models.BPE({letter: k for k, letter in enumerate(letters)}, []))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


def responses(lm, folder):
    path = folder / "documents.jsonl"
    path.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "text",
        "doc_to_target": "answer",
    }
    metrics = {"choice": "acc", "rolling": "bits_per_byte", "written": "exact_match"}
    tasks = [
        shared | own | {"task": name, "metric_list": [{"metric": metrics[name]}]}
        for name, own in TASKS.items()
    ]
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0)
    return {
        name: [x for sample in found["samples"][name] for x in sample["filtered_resps"]]
        for name in TASKS
    }


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Otherwise datasets tells the hub of each load."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def check_against_the_harness(plain, layers, tokenizer, folder, max_length):
    expected = responses(HFLM(plain, tokenizer=tokenizer, max_length=max_length), folder)
    model = fx.models.loop_layers(plain, layers, rounds=3)
    found = responses(LoopedLM(model, tokenizer, max_rounds=1, max_length=max_length), folder)
    scores, flags = zip(*expected["choice"], strict=True)
    assert [score for score, _ in found["choice"]] == pytest.approx(scores, rel=1e-4)
    assert tuple(flag for _, flag in found["choice"]) == flags
    assert found["rolling"] == pytest.approx(expected["rolling"], rel=1e-4)
    assert found["written"] == expected["written"] and any(found["written"])


def test_one_round_is_the_harnesss_own_model(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, initializer_range=0.3, bos_token_id=0, eos_token_id=1
    )
    plain = transformers.LlamaForCausalLM(config).eval()
    check_against_the_harness(plain, range(1, 2), letter_tokenizer(), tmp_path, 32)


@pytest.mark.skipif("FASTEXIT_DOWNLOAD" not in os.environ, reason="set FASTEXIT_DOWNLOAD=1")
def test_one_round_of_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    check_against_the_harness(plain, range(13, 17), tokenizer, tmp_path, 20)


def ask(*arguments):
    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("policy", [policies.CdfThreshold(0.6), policies.FixedDepth(2), None])
def test_scores_and_texts_are_those_of_generate(rule, policy):
    model, tokenizer = tiny_model(), letter_tokenizer()
    model.cache_rule, model.eos_token_id = rule, []
    model.lm_head.weight.data[:2] = 0  # So that no special token is the likeliest.
    lm, contexts = LoopedLM(model, tokenizer, policy, max_sequences=2), ["a fish", "a fly", "no"]
    engine = fx.Engine(model, policy=policy)
    made = [engine.add(tokenizer.encode(context), 8) for context in contexts]
    engine.run()
    texts = [tokenizer.decode(one.tokens) for one in made]
    assert lm.generate_until(ask(*((one, {"max_gen_toks": 8}) for one in contexts))) == texts

    pairs = [*zip(contexts, texts, strict=True), ("a fish", texts[0][:3] + "zz")]
    *greedy, other = lm.loglikelihood(ask(*pairs))
    assert greedy == [(pytest.approx(sum(one.logprobs)), True) for one in made]
    assert other[1] is False


def test_a_stop_text_ends_the_work():
    model, tokenizer = tiny_model(), letter_tokenizer()
    model.eos_token_id, model.lm_head.weight.data[:2] = [], 0
    lm = LoopedLM(model, tokenizer)
    (whole,) = lm.generate_until(ask(("a fish", {"max_gen_toks": 40})))
    stop, passes = whole[3:6], lm._engine.passes
    settings = {"max_gen_toks": 40, "until": stop, "num_beams": 1, "top_p": 0.9, "top_k": None}
    assert lm.generate_until(ask(("a fish", settings))) == [whole.partition(stop)[0]]
    assert lm._engine.passes - passes < passes / 2


def test_what_cannot_be_done_is_refused():
    lm = LoopedLM(tiny_model(), letter_tokenizer(), max_length=8)
    with pytest.raises(ValueError, match="generation setting 'num_beams'"):
        lm.generate_until(ask(("a", {"max_gen_toks": 2, "num_beams": 4})))
    with pytest.raises(ValueError, match="max_gen_toks must be below max_length, 8"):
        lm.generate_until(ask(("a", {})))
    with pytest.raises(ValueError, match="a continuation of 1 to 8 tokens, got 1 and 9"):
        lm.loglikelihood(ask(("a", "b" * 9)))
