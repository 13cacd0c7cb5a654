"""A checkpoint gives its model the same end of text, exit, cache rule and objective."""

import json
import os
from dataclasses import replace

import pytest
import torch
from fastexit.models import LoopedDecoder
from fastexit.policies import AnyOf, CdfThreshold, EntropyBelow, FixedDepth
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.models.folders import CONFIG, WEIGHTS, write

load = LoopedDecoder.from_pretrained


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reloaded(model, folder):
    model.save_pretrained(folder)
    return load(folder)


def defaults(model):
    names = ("rounds", "cache_rule", "objective", "eos_token_id", "default_policy", "max_positions")
    return {name: getattr(model, name) for name in names}


def customized():
    model = load(TINY)
    model.rounds, model.cache_rule, model.max_positions = 6, "copy_exit", 99
    model.objective["round_cost"], model.default_policy = 0.1, EntropyBelow(0.5)
    model.eos_token_id.append(7)
    return model


def test_all_are_saved(tmp_path):
    model = customized()
    assert defaults(reloaded(model, tmp_path)) == defaults(model) and model.eos_token_id == [0, 7]
    assert defaults(reloaded(load(TINY), tmp_path)) == defaults(load(TINY))


@pytest.mark.parametrize("stated, tokens", [([0, 2], [0, 2]), (5, [5]), (None, [0]), ([], [])])
def test_the_generation_config_comes_first_and_is_kept(tmp_path, stated, tokens):
    settings = {"eos_token_id": stated, "temperature": 0.6}
    (write(tmp_path) / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert reloaded(load(tmp_path), tmp_path / "again").eos_token_id == tokens
    assert json.loads((tmp_path / "again" / "generation_config.json").read_text()) == settings


@pytest.mark.parametrize("stated, tokens", [(None, [9]), ([0], [9, 0]), ([0, 2], [9, 0, 2])])
def test_an_end_assigned_to_the_config_counts(tmp_path, stated, tokens):
    (write(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": stated}))
    model = load(tmp_path)
    model.config.eos_token_id = 9
    assert model.eos_token_id == reloaded(model, tmp_path).eos_token_id == tokens
    model.eos_token_id = []
    assert reloaded(model, tmp_path).eos_token_id == []


@pytest.mark.parametrize(
    "step, threshold, policy",
    [
        (None, 1.0, None),
        (None, 0.3, CdfThreshold(0.3)),
        (None, 0, FixedDepth(1)),
        (1, 0.3, FixedDepth(2)),
        (4, 0.3, CdfThreshold(0.3)),
        (-1, None, None),
    ],
)
def test_the_checkpoints_exit(tmp_path, step, threshold, policy):
    settings = {"early_exit_step": step, "early_exit_threshold": threshold}
    model = load(write(tmp_path, settings))
    assert model.default_policy == LoopedDecoder(model.config).default_policy == policy
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == CONFIG | settings


@pytest.mark.parametrize(
    "policy",
    [
        None,
        CdfThreshold(0.6),
        CdfThreshold(0.6, min_rounds=2),
        FixedDepth(3),
        FixedDepth(9),
        AnyOf(EntropyBelow(1), FixedDepth(2)),
    ],
    ids=str,
)
def test_another_exit_is_saved_and_an_edit_still_counts(tmp_path, policy):
    model = load(write(tmp_path, {"early_exit_threshold": 0.3}))
    model.default_policy = policy
    assert reloaded(model, tmp_path).default_policy == policy
    edit(tmp_path / "config.json", early_exit_step=0)
    assert load(tmp_path).default_policy == FixedDepth(1)


def test_a_new_config_sets_only_what_it_changes():
    model = customized()
    expected = defaults(model) | {"rounds": 3}
    model.config = replace(model.config, rounds=3)
    assert defaults(model) == expected


@pytest.fixture
def make_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    options = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(str(tmp_path), disable_tqdm=True, **options)
    data = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}]
    return lambda **model: transformers.Trainer(args=arguments, train_dataset=data, **model)


def test_trainers_checkpoints_are_the_same_model(make_trainer, tmp_path):
    trainer = make_trainer(model_init=customized)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    assert trainer.model.state_dict().keys() == WEIGHTS.keys()
    for name in ("checkpoint-1", "final"):
        loaded = load(tmp_path / name)
        assert defaults(loaded) == defaults(customized())
        assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    loaded.load_state_dict(load_file(tmp_path / "final" / "model.safetensors"), strict=True)


def test_a_config_beside_trainers_weights_counts_only_if_it_is_newer(make_trainer, tmp_path):
    config = write(tmp_path, {"total_ut_steps": 2}) / "config.json"
    make_trainer(model=customized()).save_model(str(tmp_path))
    with pytest.warns(UserWarning, match="config.json differs in .* older") as caught:
        assert defaults(load(tmp_path)) == defaults(customized())
    assert caught[0].filename == __file__
    later = (tmp_path / "model.safetensors").stat().st_mtime + 5
    os.utime(config, (later, later))
    with pytest.warns(UserWarning, match="config.json differs in .* newer"):
        assert load(tmp_path).rounds == 2


def test_trainer_keeps_the_weights_of_a_model_that_cannot_be_described(make_trainer, tmp_path):
    model = load(TINY)
    model.config.other_settings["tags"] = {"a"}
    make_trainer(model=model).save_model(str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"other_settings.*pass config="):
        load(tmp_path)
    assert_close(load(tmp_path, config=model.config).state_dict(), model.state_dict())


def test_a_trainer_that_calls_save_pretrained(make_trainer, tmp_path):
    trainer = make_trainer(model=customized())
    trainer._save = trainer.model.save_pretrained
    trainer.save_model(str(tmp_path))
    assert defaults(load(tmp_path)) == defaults(customized())
    assert load_file(tmp_path / "model.safetensors").keys() == WEIGHTS.keys()
