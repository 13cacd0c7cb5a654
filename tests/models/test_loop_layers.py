"""Looping some layers of a transformers model."""

import json
from copy import deepcopy

import fastexit as fx
import pytest
import torch
from fastexit.models import from_pretrained, loop_layers
from fastexit.models.loop_layers import ARCHITECTURES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.models.hf_models import hf_model
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error:.*does not know")

IDS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_one_round_is_the_model_and_it_loads_again(model_type, tmp_path):
    theirs = hf_model(model_type)
    before = theirs(IDS).logits
    model = loop_layers(theirs, range(1, 3), rounds=3)
    logits = model(IDS).logits
    assert_close(logits[:, :, 0], before, rtol=1e-5, atol=1e-5)
    greedy = theirs.generate(IDS[:1], max_new_tokens=8, do_sample=False)
    assert model.generate(IDS[:1], 8, max_rounds=1).tokens.equal(greedy)
    assert theirs(IDS).logits.equal(before)

    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert loaded.config == model.config and loaded(IDS).logits.equal(logits)


@pytest.mark.parametrize("layers", [range(1, 3), range(4), [3]], ids=str)
@torch.no_grad()
def test_more_rounds_are_a_deeper_model(layers):
    theirs, order = (
        hf_model("mistral"),
        [*range(layers[0]), *[*layers] * 3, *range(layers[-1] + 1, 4)],
    )
    deep = hf_model("mistral", num_hidden_layers=len(order))
    deep.load_state_dict(theirs.state_dict(), strict=False)
    for layer, index in zip(deep.model.layers, order, strict=True):
        layer.load_state_dict(theirs.model.layers[index].state_dict())
    model = loop_layers(theirs, layers, rounds=3)
    assert_close(model(IDS).logits[:, :, 2], deep(IDS).logits)
    greedy = deep.generate(IDS[:1], max_new_tokens=8, do_sample=False)
    assert model.generate(IDS[:1], 8, speculate=True).tokens.equal(greedy)


def test_its_own_modules_run_and_train():
    theirs, calls = hf_model().train(), []
    theirs.gradient_checkpointing_enable()
    model = loop_layers(theirs, range(1, 3), rounds=3, gate=True)
    theirs.model.layers[1].self_attn.register_forward_hook(lambda *_: calls.append(1))
    expected = torch.autograd.grad(model(IDS, labels=IDS).loss, list(model.parameters()))
    assert len(calls) == 3 and all(gradient.any() for gradient in expected)
    model.gradient_checkpointing_enable()
    model(IDS, labels=IDS).loss.backward()
    assert_close([weight.grad for weight in model.parameters()], list(expected))
    own = set(model.parameters()) - set(theirs.parameters())
    assert own == set(model.early_exit_gate.parameters())


def test_it_takes_the_end_of_text_and_the_limit_and_keeps_its_gate(tmp_path):
    theirs = hf_model(tie_word_embeddings=True)
    theirs.generation_config.eos_token_id = [2, 5]
    model = loop_layers(theirs, range(1, 3), rounds=3, gate=True)
    model.default_policy = fx.policies.CdfThreshold(0.6)
    model.save_pretrained(tmp_path)
    for one in (deepcopy(model), from_pretrained(tmp_path)):
        assert (one.eos_token_id, one.max_positions) == ([2, 5], 64)
        assert one.lm_head.weight is one.model.embed_tokens.weight
        assert one(IDS).gate_logits.equal(model(IDS).gate_logits)
        assert one.generate(IDS, 6).index.equal(model.generate(IDS, 6).index)


def test_a_checkpoint_cannot_ask_for_code(tmp_path):
    model = loop_layers(hf_model(), range(1, 3), rounds=2)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["base_config"] |= {"auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    saved["base_config"] |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "absent")
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert from_pretrained(tmp_path)(IDS).logits.equal(model(IDS).logits)


@pytest.mark.parametrize(
    "model_type, settings, message",
    [
        ("gemma2", {}, "soft-capping: attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt_oss", {"num_local_experts": 4}, "got 'gpt_oss'"),
        ("granite", {}, "got 'granite'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "got 'dynamic'"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(model_type, settings, message):
    with pytest.raises(ValueError, match=message):
        loop_layers(hf_model(model_type, **settings), range(1, 3), rounds=2)


def test_attention_dropout_is_refused_only_in_training():
    model = loop_layers(hf_model(attention_dropout=0.1), range(1, 3), rounds=2)
    assert model(IDS).logits.isfinite().all()
    with pytest.raises(ValueError, match="attention_dropout"):
        model.train()(IDS)


@pytest.mark.parametrize(
    "layers", [range(0), range(2, 5), range(10**12), range(-2, -1), [0, 2], [2, 1], 2, "1"], ids=str
)
def test_layers_must_be_a_run_of_the_models(layers):
    with pytest.raises((TypeError, ValueError), match="layers must be"):
        loop_layers(hf_model(), layers, rounds=2)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(TypeError, match="causal language model, got LlamaModel"):
        loop_layers(hf_model().model, range(1, 3), rounds=2)


def test_a_batch_of_padding_alone():
    model = loop_layers(hf_model(), range(1, 3), rounds=2)
    loss = model(IDS, torch.zeros_like(IDS), labels=IDS, num_items_in_batch=1).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def train_and_save_sharded(rank, folder):
    """The first rank runs out of tokens after one round."""
    model, whole = (loop_layers(hf_model(), range(1, 3), rounds=3) for _ in range(2))
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    options = {"labels": IDS, "policy": fx.policies.FixedDepth(1 + 2 * rank), "cache_rule": "skip"}
    loss = model(IDS, **options).loss
    loss.backward()
    assert_close(loss, whole(IDS, **options).loss)
    model.save_pretrained(folder)


def test_under_fsdp(tmp_path):
    expected = hf_model().state_dict()
    run_on_ranks(train_and_save_sharded, tmp_path, timeout=300)
    assert_close(from_pretrained(tmp_path).state_dict(), expected, rtol=0, atol=0)
