"""An absurd size is refused by its name and limit, before any time or memory goes into it."""

import json

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.models import DecoderConfig, LoopedDecoder
from safetensors.torch import save_file

ABSURD, AXIS = 10**9, 2**24
DECODER = {"vocab_size": 8, "hidden_size": 4, "mlp_size": 4, "layers": 1, "heads": 2, "rounds": 2}
CACHE = {"rounds": 2, "layers": 1, "batch": 1, "max_tokens": 1, "heads": 1, "head_dim": 1}
LIMITS = {"layers": 4096, "rounds": 65536, "max_rounds": 65536}


def refusal(name):
    return pytest.raises(ValueError, match=f"^{name}.* at most {LIMITS.get(name, AXIS)}, got")


@pytest.mark.parametrize("name", [*DECODER, "kv_heads", "head_dim"])
def test_a_decoders_sizes(name):
    with refusal(name):
        DecoderConfig(**DECODER | {name: ABSURD})


def test_a_decoders_weights_in_all():
    with pytest.raises(ValueError, match=f"at most {2**42} weights.*hidden_size={AXIS}"):
        DecoderConfig(**DECODER | {"hidden_size": AXIS})


def test_large_but_real_sizes_are_taken():
    sizes = {"vocab_size": 262144, "hidden_size": 16384, "mlp_size": 53248, "heads": 128}
    assert DecoderConfig(**sizes, layers=1000, rounds=65536, max_positions=10**30).layers == 1000
    sizes = {"rounds": 4, "layers": 48, "batch": 16, "heads": 16, "head_dim": 128}
    assert fx.KVCache("full", **sizes, max_tokens=8192, device="meta").nbytes == 384 * 2**30


@pytest.mark.parametrize("name, limited", [("max_rounds",) * 2, ("max_new_tokens",) * 2])
def test_generating(name, limited):
    model = LoopedDecoder(DecoderConfig(**DECODER, max_positions=10**30))
    with refusal(limited):
        model.generate(torch.ones(1, 1, dtype=torch.int64), **{"max_new_tokens": 1, name: ABSURD})


@pytest.mark.parametrize("name", CACHE)
def test_a_caches_sizes(name):
    with refusal(name):
        fx.KVCache("skip", **CACHE | {name: ABSURD})


def test_a_caches_bytes_in_all():
    with pytest.raises(ValueError, match=f"at most {2**40} bytes, got {16 * 10**12}"):
        fx.KVCache("skip", **CACHE | {"batch": 10**6, "max_tokens": 10**6})


@pytest.mark.parametrize("name", ["hidden_size", "rounds"])
@pytest.mark.parametrize("kind", [fx.ExpertChoiceRouter, fx.TokenChoiceRouter])
def test_a_routers_sizes(kind, name):
    with refusal(name):
        kind(**{"hidden_size": 2, "rounds": 2, name: ABSURD})


def test_the_progressive_losss_rounds():
    with refusal("max_rounds"):
        fx.losses.progressive_loss(pytest.fail, torch.ones(()), torch.abs, max_rounds=ABSURD)


@pytest.mark.parametrize(
    "make", [policies.FixedDepth, policies.Patience, lambda n: policies.Act(min_rounds=n)]
)
def test_a_policys_counts(make):
    with pytest.raises(ValueError, match="must be from 1 to 65536"):
        make(ABSURD)


def test_a_range_of_thresholds():
    rows = fx.Recording(fx.Signals(kl=torch.ones(1, 2)), torch.ones(1, 2))
    with refusal("the number of thresholds"):
        fx.sweep(policies.FixedDepth, rows, thresholds=range(1, ABSURD))


@pytest.mark.parametrize(
    "header, message",
    [
        (json.dumps({"format": "fastexit.recording", "version": 1, "cache_rule": None}), "65536"),
        ("[" * 100_000, "recursion"),
    ],
    ids=["rounds", "nesting"],
)
def test_a_small_file_that_claims_much(tmp_path, header, message):
    tensors = {"kl": torch.ones(0, ABSURD), "correct": torch.ones(0, ABSURD, dtype=torch.bool)}
    save_file(tensors, tmp_path / "run", {"fastexit": header})
    with pytest.raises(ValueError, match=f"cannot load a recording.*{message}"):
        fx.Recording.load(tmp_path / "run")


def test_a_number_past_any_float_in_a_config(tmp_path):
    LoopedDecoder(DecoderConfig(**DECODER)).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_theta": 10**400}))
    with pytest.raises(ValueError, match=r"config\.json: .*too large"):
        LoopedDecoder.from_pretrained(tmp_path)
