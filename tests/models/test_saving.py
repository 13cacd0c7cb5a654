"""What `save_pretrained` accepts loads as the same function. What it refuses touches no file."""

import json
import os
import shutil
from dataclasses import FrozenInstanceError, replace

import fastexit as fx
import pytest
import torch
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.models.folders import CONFIG, WEIGHTS, shard, write
from tests.ranks import run_on_ranks

IDS = torch.tensor([[3, 60, 7, 21]])
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
pytestmark = pytest.mark.filterwarnings("error:.*does not know")


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def tiny(**changes):
    first = LoopedDecoder.from_pretrained(TINY)
    model = LoopedDecoder(replace(first.config, **changes))
    model.load_state_dict(first.state_dict(), strict=False)
    return model


def reloaded(model, folder):
    model.save_pretrained(folder)
    loaded = LoopedDecoder.from_pretrained(folder)
    assert_close(loaded(IDS).logits, model(IDS).logits, rtol=0, atol=0)
    return loaded


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_unknown_setting_is_named_and_kept(tmp_path):
    write(tmp_path, {"residual_scale": 0.5, "num_loops": 2, "unset": None, "pad_token_id": 1})
    with pytest.warns(UserWarning, match=r"does not know: num_loops, residual_scale. ") as caught:
        LoopedDecoder.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert caught[0].filename == __file__
    assert settings_in(tmp_path / "again") == settings_in(tmp_path)


def test_every_setting_is_kept(tmp_path):
    more = {
        "eos_token_id": [0, 2],
        "auto_map": {"AutoConfig": "configuration_ouro.OuroConfig"},
        "_name_or_path": "modèle",
        "transformers_version": "4.55.0",
    }
    reloaded(LoopedDecoder.from_pretrained(write(tmp_path, more)), tmp_path / "again")
    assert settings_in(tmp_path / "again") == CONFIG | more


def test_a_kept_setting_follows_the_model(tmp_path):
    more = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "dtype": "float32"}
    config = LoopedDecoder.from_pretrained(write(tmp_path, more)).config
    model = LoopedDecoder(replace(config, layers=3, rope_theta=50.0)).double()
    assert reloaded(model, tmp_path).config == model.config
    saved = settings_in(tmp_path)
    assert len(saved["layer_types"]) == 3 and saved["dtype"] == saved["torch_dtype"] == "float64"


def test_only_the_settings_that_change_nothing_can_be_assigned():
    config = tiny().config
    other = replace(config, rounds=2)
    config.eos_token_id = 5
    assert (config.to_dict()["eos_token_id"], other.eos_token_id, other.pad_token_id) == (
        5,
        0,
        None,
    )
    for name in ("rounds", "total_ut_steps"):
        with pytest.raises(FrozenInstanceError, match=name):
            setattr(config, name, 2)


def test_the_objective_is_kept(tmp_path):
    model = tiny()
    prior = fx.losses.geometric_prior(0.3, 4)
    model.objective = {"prior": prior, "prior_weight": torch.tensor(0.5), "round_cost": 0.1}
    assert_close(reloaded(model, tmp_path)(IDS, labels=IDS).loss, model(IDS, labels=IDS).loss)
    longer = LoopedDecoder.from_pretrained(tmp_path, config=replace(model.config, max_positions=99))
    assert_close(longer(IDS, labels=IDS).loss, model(IDS, labels=IDS).loss)


@pytest.mark.parametrize(
    "name, value", [("round_cost", "1"), ("prior", "geometric"), ("prior", [[0.5, 0.5]])], ids=str
)
def test_a_bad_term_of_the_objective_is_named(tmp_path, name, value):
    with pytest.raises(ValueError, match=rf"config.json: .*{name} must"):
        LoopedDecoder.from_pretrained(write(tmp_path, {"fastexit_objective": {name: value}}))


@pytest.mark.parametrize("whole_module", [False, True])
def test_a_head_untied_by_hand(tmp_path, whole_module):
    model = tiny(tie_embeddings=True)
    if whole_module:
        model.lm_head = nn.Linear(32, 64, bias=False)
    else:
        model.lm_head.weight = nn.Parameter(torch.randn(64, 32))
    assert not reloaded(model, tmp_path).config.tie_embeddings


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_a_tie_outlives_the_meta_device_and_loading(tied, assign):
    model = tiny(tie_embeddings=tied).to("meta")
    (model if assign else model.to_empty(device="cpu")).load_state_dict(WEIGHTS, assign=assign)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_close(model.state_dict(), tiny(tie_embeddings=tied).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [EMBEDDING, HEAD])
def test_a_tie_outlives_assigning_one_of_its_names(name):
    model = tiny(tie_embeddings=True)
    nn.Sequential(model).load_state_dict({f"0.{name}": torch.ones(64, 32)}, False, assign=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight == 1).all()


def test_hooks_never_block_a_save(tmp_path):
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny()
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
        module.register_forward_pre_hook(lambda *_: None)
        hooks.add_hook_to_module(module, hooks.ModelHook())
    model.save_pretrained(tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), WEIGHTS, rtol=0, atol=0)


def quantize_with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def quantize_with_torch(model):
    torch.ao.quantization.quantize_dynamic(model, inplace=True)


class OwnPolicy(fx.policies.FixedDepth):
    pass


def test_weights_shared_by_hand(tmp_path):
    model = tiny()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.layers[1].mlp = model.model.layers[0].mlp
    loaded = reloaded(model, tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("order", [[1], [0, 1, 0]], ids=["pruned", "repeated"])
def test_rearranged_layers_decode_as_their_checkpoint_does(tmp_path, order):
    model = tiny().double()
    model.model.layers = nn.ModuleList(model.model.layers[k] for k in order)
    model.config = replace(model.config, layers=len(order))
    assert model.generate(IDS, 8).tokens.equal(reloaded(model, tmp_path).generate(IDS, 8).tokens)


def test_a_wider_weight_is_not_rounded(tmp_path):
    model = tiny().bfloat16()
    model.model.early_exit_gate = gate = nn.Linear(32, 1)
    model.save_pretrained(tmp_path)
    assert LoopedDecoder.from_pretrained(tmp_path).model.early_exit_gate.weight.equal(gate.weight)


@pytest.mark.parametrize("absent", [EMBEDDING, HEAD, None])
def test_a_tied_weight_under_either_name(tmp_path, absent):
    diverged = WEIGHTS[HEAD].index_fill(0, torch.tensor(5), torch.nan)
    weights = {name: None if name == absent else diverged.clone() for name in (EMBEDDING, HEAD)}
    model = LoopedDecoder.from_pretrained(write(tmp_path, {"tie_word_embeddings": True}, weights))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model.lm_head.weight, diverged, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_of_links(tmp_path, link, sharded):
    other, mine = tmp_path / "other", tmp_path / "mine"
    for folder in (other, mine):
        folder.mkdir()
    for path in (shard(other, WEIGHTS) if sharded else write(other)).iterdir():
        link(path, mine / path.name)
        if link is os.symlink:
            path.chmod(0o444)
    before = contents(other)
    reloaded(tiny(layers=1), mine)
    assert contents(other) == before
    assert sorted(os.listdir(mine)) == ["config.json", "model.safetensors"]
    assert all(not path.is_symlink() and path.stat().st_mode & 0o200 for path in mine.iterdir())


def test_old_shards_go_and_other_files_stay(tmp_path):
    (shard(tmp_path, WEIGHTS) / "model-best.safetensors").write_text("mine")
    (tmp_path / "model-00002-of-00002.safetensors").chmod(0o444)
    before = contents(tmp_path)
    with pytest.raises(PermissionError, match=r"00002.safetensors: it is read-only"):
        tiny(layers=1).save_pretrained(tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "model-00002-of-00002.safetensors").chmod(0o644)
    reloaded(tiny(layers=1), tmp_path)
    assert set(contents(tmp_path)) == {"config.json", "model.safetensors", "model-best.safetensors"}


@pytest.mark.parametrize("tied", [False, True])
def test_wrapped_layers(tmp_path, tied):
    model = tiny(tie_embeddings=tied)
    layers = model.model.layers
    model.save_pretrained(tmp_path / "plain")
    layers[0].mlp.up_proj = torch.compile(layers[0].mlp.up_proj)
    layers[0].forward, layers[0].mlp.forward = (
        torch.compile(layers[0].forward),
        layers[0].mlp.forward,
    )
    layers[1], model.lm_head = (
        torch.compile(checkpoint_wrapper(layers[1])),
        torch.compile(model.lm_head),
    )
    torch.compile(model).save_pretrained(tmp_path / "wrapped")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "plain")

    by_hand = {f"module.{name}": x.clone() for name, x in model.state_dict().items()}
    save_file(by_hand, tmp_path / "wrapped" / "model.safetensors")
    assert_close(*(LoopedDecoder.from_pretrained(x).state_dict() for x in tmp_path.iterdir()))


def save_sharded(rank, folder, tied):
    model, mesh = tiny(tie_embeddings=tied), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model(IDS)  # Leaves the root's weights gathered.
    with pytest.raises(OSError, match="first rank" if rank else "File exists"):
        model.save_pretrained(folder / "a file")
    model.save_pretrained(folder / "sharded")
    return load_file(folder / "sharded" / "model.safetensors")


@pytest.mark.parametrize("tied", [False, True])
def test_under_fsdp(tmp_path, tied):
    tiny(tie_embeddings=tied).save_pretrained(tmp_path / "plain")
    (tmp_path / "a file").touch()
    expected = load_file(tmp_path / "plain" / "model.safetensors")
    assert_close(run_on_ranks(save_sharded, tmp_path, tied), [expected] * 2, rtol=0, atol=0)
    assert contents(tmp_path / "sharded") == contents(tmp_path / "plain")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda m: m.model.layers.pop(1), "lacks weights: model.layers.1"),
        (lambda m: setattr(m, "lm_head", nn.Linear(32, 64)), "no place for: lm_head.bias"),
        (lambda m: setattr(m, "lm_head", nn.Linear(32, 70, False)), r"shape \[64, 32\]"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.lm_head), "lm_head.parametrizations"),
        (lambda m: setattr(m.model, "norm", nn.LayerNorm(32, bias=False)), "is LayerNorm"),
        (lambda m: setattr(m.model.norm, "eps", 0.1), "model.norm: .* eps=0.1"),
        (lambda m: setattr(m, "lm_head", Capped(32, 64, False)), "lm_head: .* is Capped"),
        (lambda m: setattr(m.model.norm, "forward", torch.tanh), "model.norm has been replaced"),
        (lambda m: setattr(m.lm_head, "forward", tiny().lm_head.forward), "has been replaced"),
        (lambda m: m.to("meta"), "has no values"),
        (lambda m: m.to(torch.float8_e5m2), "one of the dtypes"),
        (lambda m: m.config.other_settings.update(hidden_act="gelu"), "hidden_act"),
        (lambda m: m.config.other_settings.update(tags={"a"}), "other_settings"),
        (lambda m: m.objective.update(beta=0.1), "got 'beta'"),
        (quantize_with_torchao, "cannot save model.layers.0.self_attn.q_proj.weight: .*quantiz"),
        (quantize_with_torch, "cannot save model.layers.0.self_attn.q_proj.*quantiz"),
        (lambda m: setattr(m, "default_policy", OwnPolicy(2)), "default_policy: .*OwnPolicy"),
    ],
)
def test_what_would_not_load_back_is_refused_first(tmp_path, change, message):
    change(model := tiny())
    old = shutil.copytree(TINY, tmp_path / "old")
    for folder in (old, tmp_path / "new"):
        with pytest.raises((TypeError, ValueError), match=message):
            model.save_pretrained(folder)
    assert contents(old) == contents(TINY) and os.listdir(tmp_path) == ["old"]


def test_safetensors_takes_the_state_dict_of_a_tied_model(tmp_path):
    model = tiny(tie_embeddings=True)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    saved = load_file(tmp_path / "weights.safetensors")
    assert saved[HEAD].equal(model.lm_head.weight) and saved[EMBEDDING].equal(saved[HEAD])
