"""Reading checkpoints."""

import json
import os
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
from fastexit.models import LoopedDecoder
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.models.folders import CONFIG, WEIGHTS, shard, write

GATE = "model.early_exit_gate.weight"


def test_sharded_bfloat16(tmp_path):
    weights = {name: x.bfloat16() for name, x in WEIGHTS.items()}
    model = LoopedDecoder.from_pretrained(str(shard(tmp_path, weights)))
    assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert not model.training and all(weight.requires_grad for weight in model.parameters())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for a repository, and the folder that its files are downloaded to."""
    remote, local = tmp_path / "remote", tmp_path / "local"

    def download(repo_id, revision, allow_patterns):
        assert (repo_id, revision) == ("someone/looped", "v2")
        names = os.listdir(remote)
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / name, local)
        return str(local)

    remote.mkdir()
    local.mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return remote, local


def test_a_hub_id_fetches_no_code(hub):
    remote, local = hub
    (shard(remote, WEIGHTS) / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    wanted = set(os.listdir(remote))
    for name in ("modeling_ouro.py", "pytorch_model.bin"):
        (remote / name).touch()
    model = LoopedDecoder.from_pretrained("someone/looped", revision="v2")
    assert model.state_dict()[GATE].equal(WEIGHTS[GATE]) and model.eos_token_id == [0, 2]
    assert set(os.listdir(local)) == wanted


@pytest.mark.parametrize("name, value", [("model_type", "llama"), ("hidden_act", "gelu")])
def test_a_hub_model_is_refused_before_its_weights_come(hub, name, value):
    remote, local = hub
    write(remote, {name: value})
    with pytest.raises(ValueError, match=name):
        LoopedDecoder.from_pretrained("someone/looped", revision="v2")
    assert os.listdir(local) == ["config.json"]


@pytest.mark.parametrize("tied", [False, True])
def test_saving_over_its_own_checkpoint(tmp_path, tied):
    first = LoopedDecoder(replace(LoopedDecoder.from_pretrained(TINY).config, tie_embeddings=tied))
    first.save_pretrained(tmp_path / "new")
    LoopedDecoder.from_pretrained(tmp_path / "new").save_pretrained(tmp_path / "new")
    second = LoopedDecoder.from_pretrained(tmp_path / "new")
    assert second.config == first.config
    assert (second.lm_head.weight is second.model.embed_tokens.weight) == tied
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_and_transformers_5_save_it(tmp_path, encoding):
    config = CONFIG | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000000}}
    del config["rope_theta"]
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (write(tmp_path) / "config.json").write_bytes(text.encode(encoding))
    assert (
        LoopedDecoder.from_pretrained(tmp_path).config == LoopedDecoder.from_pretrained(TINY).config
    )


@pytest.mark.parametrize(
    "name, value",
    [
        ("model_type", "llama"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("attention_dropout", 0.1),
        ("use_sliding_window", True),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("rope_parameters", {"rope_type": "linear"}),
        ("quantization_config", {"bits": 4}),
        ("total_ut_steps", None),
        ("total_ut_steps", 0),
        ("total_ut_steps", 10**9),
        ("hidden_size", "32"),
        ("num_key_value_heads", 3),
        ("num_hidden_layers", 10**9),
        ("head_dim", 7),
        ("eos_token_id", "</s>"),
        ("early_exit_step", 1.5),
        ("early_exit_threshold", "0.3"),
        ("early_exit_threshold", float("nan")),
        ("fastexit_cache_rule", "newest"),
        ("fastexit_policy", {"type": "FixedDepth"}),
        ("rms_norm_eps", float("nan")),
        ("tie_word_embeddings", "false"),
        ("tie_word_embeddings", True),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        LoopedDecoder.from_pretrained(write(tmp_path, {name: value}))


@pytest.mark.parametrize(
    "weights, message",
    [
        ({GATE: None}, f"lacks weights: {GATE}"),
        ({"model.extra": torch.ones(1)}, "no place for: model.extra"),
        ({GATE: torch.ones(2, 32)}, rf"{GATE} must have shape \[1, 32\]"),
        ({GATE: torch.ones(1, 32, dtype=torch.int8)}, f"{GATE} must have one of the dtypes"),
    ],
)
def test_a_weight_is_refused_by_name(tmp_path, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LoopedDecoder.from_pretrained(write(tmp_path, weights=weights))


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("config.json", lambda old: old[:40], "config.json is not JSON"),
        ("config.json", lambda old: b"[]", "JSON object"),
        ("config.json", None, "config.json"),
        ("model-00002-of-00002.safetensors", lambda old: old[:-9], "00002.safetensors is not"),
        ("model-00002-of-00002.safetensors", None, "model-00002"),
        ("model.safetensors.index.json", None, "Pickled weights are never read"),
        ("model.safetensors.index.json", lambda old: old.replace(b"model-", b"../"), "own folder"),
    ],
)
def test_a_damaged_folder(tmp_path, file, change, message):
    path = shard(tmp_path, WEIGHTS) / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ValueError if change else FileNotFoundError, match=message):
        LoopedDecoder.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", ["auto", torch.int8], ids=str)
def test_a_dtype_that_is_not_a_float(dtype):
    with pytest.raises(TypeError, match="dtype must be None or one of"):
        LoopedDecoder.from_pretrained(TINY, dtype=dtype)


def test_a_config_of_numpy_numbers_can_be_saved(tmp_path):
    config = LoopedDecoder.from_pretrained(TINY).config
    config = replace(config, layers=np.int64(1), rope_theta=np.float32(500))
    LoopedDecoder(config).save_pretrained(tmp_path)
    assert LoopedDecoder.from_pretrained(tmp_path).config == config


def test_a_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", pytest.fail)
    typed = ["~/no-such-model", "./absent", "runs/1/final", "absent/", "my model"]
    for source in (
        tmp_path / "absent",
        str(tmp_path / "absent"),
        str(TINY / "config.json"),
        *typed,
    ):
        with pytest.raises(FileNotFoundError, match="a folder or a hub id"):
            LoopedDecoder.from_pretrained(source)
