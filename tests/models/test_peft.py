"""peft's usual recipes and accelerate's offloading, on each kind of looped model."""

import re
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, product

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.models.test_choices import Sandwich
from tests.models.test_trainer import DOCUMENTS, accelerate, make_trainer, transformers

peft = pytest.importorskip("peft")

KINDS = ["ouro", "tied", "nanbeige", "huginn", "looped layers", "your own"]
IDS = torch.tensor([[5, 9, 13, 7, 21], [8, 4, 30, 11, 6]])
QUESTIONS = [[5, 9], [8]], [[[4], [6, 7]]] * 2, [0, 1]


def make_model(kind):
    torch.manual_seed(0)
    if kind == "your own":
        return Sandwich().float()
    if kind == "looped layers":
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=3, num_attention_heads=4, tie_word_embeddings=True
        )
        plain = transformers.LlamaForCausalLM(config)
        return fx.models.loop_layers(plain, range(1, 2), rounds=3, gate=True).eval()
    model = fx.models.from_pretrained(TINY.with_name(f"{kind.replace('tied', 'ouro')}-tiny"))
    return (
        type(model)(replace(model.config, tie_embeddings=True)).eval() if kind == "tied" else model
    )


def recipe(name, kind):
    attention = {"huginn": ["Wqkv"], "your own": ["qkv"]}.get(kind, ["q_proj", "v_proj"])
    embedding = {"huginn": "wte", "your own": "embed"}.get(kind, "embed_tokens")
    options = {
        "attention": {"target_modules": attention, "lora_dropout": 0.1},
        "all-linear": {"target_modules": "all-linear"},
        "whole head": {"target_modules": attention, "modules_to_save": ["lm_head"]},
        "embedding": {"target_modules": [embedding]},
    }[name]
    task = None if kind == "your own" else "CAUSAL_LM"  # For that one, peft reads model.config.
    return peft.LoraConfig(task_type=task, r=2, lora_alpha=8, **options)


@torch.no_grad()
def behaviour(model):
    tokens = model.generate(input_ids=IDS, max_new_tokens=4, eos_token_id=[]).tokens
    return model(IDS).logits, tokens, model.record(IDS).loss, model.record_choices(*QUESTIONS).loss


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    "kind, name",
    [
        *((kind, "all-linear") for kind in KINDS),
        *product(["tied", "huginn", "looped layers"], ["attention", "whole head"]),
        ("tied", "embedding"),
    ],
)
def test_lora_trains_generates_merges_and_saves(tmp_path, kind, name):
    model = peft.get_peft_model(make_model(kind), recipe(name, kind))
    before = behaviour(model.eval())
    assert_same(before, behaviour(make_model(kind)))
    options = {"optim": "adamw_torch", "learning_rate": 0.002, "gradient_checkpointing": True}
    given = make_trainer(tmp_path, **options)
    trainer = transformers.Trainer(
        model, given.args, given.data_collator, DOCUMENTS, DOCUMENTS, given.processing_class
    )
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < loss
    expected = behaviour(model.eval())
    assert (expected[0] - before[0]).abs().max() > 0.002

    trainer.save_model(str(tmp_path / "adapter"))
    loaded = peft.PeftModel.from_pretrained(make_model(kind), tmp_path / "adapter")
    assert_same(behaviour(loaded), expected)
    merged = model.merge_and_unload()
    assert_same(behaviour(merged), expected)
    if kind != "your own":
        merged.save_pretrained(tmp_path / "merged")
        assert_same(behaviour(fx.models.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.parametrize("kind, place", [*zip(KINDS, cycle(["disk", "cpu"]))])
def test_offloaded_weights(tmp_path, kind, place):
    model = make_model(kind)
    expected, loss = behaviour(model), deepcopy(model)(IDS, labels=IDS).loss
    if place == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert all(weight.is_meta for weight in model.parameters())
    assert_same(behaviour(model), expected)
    assert_same(model(IDS, labels=IDS).loss, loss)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("name", ["all-linear", "whole head", "embedding"])
@pytest.mark.parametrize("kind", ["tied", "huginn", "looped layers"])
def test_no_config_says_that_a_head_which_peft_untied_is_tied(tmp_path, kind, name):
    model = make_model(kind)
    assert model.config.tie_embeddings
    merged = peft.get_peft_model(model, recipe(name, kind)).merge_and_unload()
    merged.tie_weights()
    assert merged.lm_head.weight is not merged.get_input_embeddings().weight
    merged.save_pretrained(tmp_path)
    for text in (merged.config.to_json_string(), (tmp_path / "config.json").read_text()):
        assert set(re.findall(r'"tie_(?:word_)?embeddings": (\w+)', text)) == {"false"}
