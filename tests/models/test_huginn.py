"""Huginn and both kinds of Raven, against their authors' outputs."""

import json
from dataclasses import replace
from math import sqrt

import fastexit as fx
import pytest
import torch
from fastexit.models import Huginn, LoopedDecoder, from_pretrained
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.models.folders import shard

NAMES = ["huginn", "raven-llama", "raven-olmo"]
IDS = torch.tensor([[3, 60, 7, 21, 9], [5, 5, 40, 2, 33]])
variants = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("error:.*does not know")


def fixture(name):
    return TINY.with_name(f"{name}-tiny")


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def changed(folder, name="huginn", **changes):
    """A setting of None is left out."""
    settings = {k: x for k, x in (settings_in(fixture(name)) | changes).items() if x is not None}
    save_file(load_file(fixture(name) / "model.safetensors"), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return from_pretrained(folder, dtype=torch.float64)


@variants
@torch.no_grad()
def test_reproduces_the_authors_code(name, device):
    expected = load_file(fixture(name) / "expected.safetensors", device)
    model, ids = from_pretrained(fixture(name), device=device), expected["input_ids"]
    assert type(model) is Huginn and model.config.variant == name.replace("-", "_")
    assert_close(model(ids).logits, expected["logits"], rtol=1e-4, atol=1e-4)
    new = expected["greedy"].shape[1] - ids.shape[1]
    for speculate in (False, True):
        assert model.generate(ids, new, speculate=speculate).tokens.equal(expected["greedy"])


def test_the_class_follows_the_model_type():
    assert type(from_pretrained(TINY)) is LoopedDecoder
    for kind, folder in ((Huginn, TINY), (LoopedDecoder, fixture("huginn"))):
        with pytest.raises(ValueError, match="model_type"):
            kind.from_pretrained(folder)


@variants
def test_it_is_saved_as_it_came(name, tmp_path):
    model = from_pretrained(fixture(name))
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path) == settings_in(fixture(name))
    assert_close(from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@variants
@pytest.mark.parametrize("others", [True, False], ids=["loaded", "new"])
def test_every_changed_field_is_saved(name, others, tmp_path):
    config = from_pretrained(fixture(name)).config
    changes = {"rounds": 7, "vocab_size": 50, "coda_layers": 0, "max_positions": 20}
    changes |= {"rope_theta": 300, "rope_scaling": None, "start_std": 0.5, "embed_scale": 2}
    config = replace(config, **changes, other_settings=config.other_settings if others else {})
    Huginn(config).save_pretrained(tmp_path)
    assert from_pretrained(tmp_path).config == config


def test_shards_as_released(tmp_path):
    model = from_pretrained(fixture("huginn"))
    shard(tmp_path, model.state_dict() | {"freqs_cis": torch.ones(1, 64, 1, 4, 2)})
    settings = settings_in(fixture("huginn")) | {"num_attention_heads": 4}
    for key in ("n_heads", "rope_base", "init_values", "padded_vocab_size"):
        del settings[key]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    loaded = from_pretrained(tmp_path)
    assert loaded.config == replace(model.config, start_std=sqrt(2 / (5 * 32)))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_rotary_settings_as_transformers_5_saves_them(tmp_path):
    rope = settings_in(fixture("raven-llama"))["rope_scaling"] | {"rope_theta": 1000.0}
    model = changed(
        tmp_path, "raven-llama", rope_parameters=rope, rope_scaling=None, rope_theta=None
    )
    assert model.config == from_pretrained(fixture("raven-llama")).config
    Huginn(config := replace(model.config, rope_theta=70)).save_pretrained(tmp_path)
    assert from_pretrained(tmp_path).config == config


@pytest.mark.parametrize(
    "name, key, value",
    [
        ("huginn", "test_time_noise", 0.1),
        ("huginn", "injection_type", "add"),
        ("huginn", "bias", True),
        ("huginn", "mean_recurrence", None),
        ("huginn", "mean_recurrence", 0),
        ("huginn", "n_layers_in_coda", -1),
        ("huginn", "init_values", {"std": -1}),
        ("huginn", "rope_scaling", {"rope_type": "llama3"}),
        ("raven-olmo", "initial_state_mode", "embed"),
        ("raven-llama", "rope_theta", None),
        ("raven-llama", "rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        ("raven-llama", "qk_bias", True),
        ("raven-llama", "tie_embeddings", True),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(ValueError, match=key):
        changed(tmp_path, name, **{key: value})


def test_the_start_state_is_a_cut_normal(tmp_path):
    model, starts = changed(tmp_path, init_values={"std": 0.5, "embed_scale": 4}), []
    model.transformer.adapter.register_forward_pre_hook(lambda _, x: starts.append(x[0][:, :32]))
    torch.manual_seed(0)
    model(torch.zeros(50, 40, dtype=torch.int64), max_rounds=1)
    start = starts[-1] / 2
    assert 2.9 < -start.min() <= 3 and 2.9 < start.max() <= 3
    assert abs(start.mean()) < 0.02 and abs(start.std() - 0.9866) < 0.01


def test_a_random_start_follows_the_seed_and_not_the_drafts(tmp_path):
    model = changed(tmp_path, init_values={"std": 3, "embed_scale": 4})

    def tokens(seed, speculate):
        generator = torch.Generator().manual_seed(seed)
        return model.generate(IDS, 12, generator=generator, speculate=speculate).tokens

    assert tokens(0, True).equal(tokens(0, False)) and not tokens(0, False).equal(tokens(1, False))


@variants
def test_training_with_and_without_recomputation(name, tmp_path):
    model, gradients = changed(tmp_path, name, init_values=None), []
    for _ in range(2):
        torch.manual_seed(0)
        loss = model(IDS, labels=IDS).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        model.gradient_checkpointing_enable()
    assert_close(*gradients)
    assert all(gradient.any() for gradient in gradients[0])


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_under_autocast(name, dtype):
    model = from_pretrained(fixture(name), dtype=dtype)
    expected = model(IDS, labels=IDS).loss
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(IDS, labels=IDS).loss, expected, rtol=0.05, atol=0)
        assert model.generate(IDS, 3, policy=fx.policies.KlBelow(0.1)).tokens.shape == (2, 8)
