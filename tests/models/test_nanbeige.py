"""A looped model with plain Llama layers and no gate."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from fastexit import policies
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.models.by_hand import RULES, TINY

NANBEIGE = TINY.with_name("nanbeige-tiny")
CONFIG = json.loads((NANBEIGE / "config.json").read_text())


def load(folder, **changes):
    shutil.copy(NANBEIGE / "model.safetensors", folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return LoopedDecoder.from_pretrained(folder, dtype=torch.float64)


@torch.no_grad()
def test_reproduces_another_implementation(device):
    expected = load_file(NANBEIGE / "expected.safetensors", device)
    model = LoopedDecoder.from_pretrained(NANBEIGE, device=device)
    found = model(expected["input_ids"])
    assert_close(found.logits[:, :, -1], expected["logits"], rtol=1e-4, atol=1e-4)
    assert found.gate_logits is found.signals.gate_logits is None
    assert model.generate(expected["input_ids"], 10).tokens.equal(expected["greedy"])


def test_it_is_saved_as_it_came(tmp_path):
    LoopedDecoder.from_pretrained(NANBEIGE).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == CONFIG
    saved, first = (load_file(folder / "model.safetensors") for folder in (tmp_path, NANBEIGE))
    assert_close(saved, first, rtol=0, atol=0)


@torch.no_grad()
def test_without_the_norm_between_rounds_it_is_one_deep_stack(tmp_path):
    model, ids = load(tmp_path, skip_loop_final_norm=True), torch.randint(64, (2, 7))
    deep = LoopedDecoder(replace(model.config, layers=4, rounds=1, skip_loop_final_norm=False))
    deep.double().load_state_dict(model.state_dict(), strict=False)
    for layer in (2, 3):
        deep.model.layers[layer].load_state_dict(model.model.layers[layer - 2].state_dict())
    found = model(ids)
    assert_close(found.logits[:, :, 1], deep(ids).logits[:, :, 0])
    assert_close(found.logits, model.lm_head(found.states))
    assert model.generate(ids, 6).tokens.equal(deep.generate(ids, 6).tokens)
    normed = load(tmp_path)(ids).logits
    assert_close(found.logits[:, :, 0], normed[:, :, 0])
    assert (found.logits - normed).abs().max() > 0.01


def test_the_loss_weights_override_the_loops(tmp_path):
    model = load(tmp_path, num_loops=1, loop_loss_weights=[0.1, 0.2])
    assert model.config.rounds == 3 and load(tmp_path, loop_loss_weights=[]).config.rounds == 2
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["num_loops"], saved["loop_loss_weights"]) == (1, [0.1, 0.2])
    LoopedDecoder(replace(model.config, rounds=5)).save_pretrained(tmp_path)
    assert LoopedDecoder.from_pretrained(tmp_path).config.rounds == 5


SWITCHES = [
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_depth_attention",
    "enable_hyper_connection",
    "enable_mhc",
    "qk_layernorm",
]


@pytest.mark.parametrize(
    "name, value",
    [
        *((name, True) for name in SWITCHES),
        ("emb_neighbor_num", 4),
        ("model_type", None),
        ("num_loops", None),
        ("num_loops", 0),
        ("loop_loss_weights", 0.5),
        ("skip_loop_final_norm", "false"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        load(tmp_path, **{name: value})


@pytest.mark.filterwarnings("error")
def test_settings_that_are_switched_off(tmp_path):
    idle = {"emb_neighbor_num": None, "kv_channels": 8, "num_residual_streams": 4}
    assert load(tmp_path, **dict.fromkeys(SWITCHES, False), **idle).config == load(tmp_path).config


@pytest.mark.parametrize(
    "policy",
    [policies.CdfThreshold(0.5), policies.AnyOf(policies.EntropyBelow(1), policies.Sampled())],
    ids=["alone", "combined"],
)
def test_a_policy_that_needs_a_gate(tmp_path, policy):
    model, ids = load(tmp_path), torch.randint(64, (1, 3))
    for call in (lambda: model(ids, policy=policy), lambda: model.generate(ids, 2, policy=policy)):
        with pytest.raises(ValueError, match="needs an exit gate, and this LoopedDecoder has none"):
            call()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("skips_norm", [False, True])
@torch.no_grad()
def test_other_policies_choose_alike_when_generating(tmp_path, rule, skips_norm):
    model = load(tmp_path, num_loops=4, skip_loop_final_norm=skips_norm)
    ids = torch.randint(64, (3, 4))
    middle = model(ids).signals.entropy.median().item()
    for policy, depths in ((policies.EntropyBelow(middle), 2), (policies.FixedDepth(2), 1)):
        made = model.generate(ids, 6, policy=policy, cache_rule=rule, prefill="policy")
        found = model(made.tokens[:, :-1], policy=policy, cache_rule=rule)
        chosen = found.signals.answer.gather(2, found.index[..., None])[..., 0]
        assert made.index.equal(found.index[:, 3:]) and made.tokens[:, 4:].equal(chosen[:, 3:])
        assert made.index.unique().numel() >= depths
