"""Programs and files from a release keep working."""

import json

import fastexit as fx
import pytest
import torch
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests import signatures
from tests.models.by_hand import trained_model
from tests.released import CONFIG, EVERY_LIVE_POLICY, RELEASED, answers


def stored(name):
    return json.loads((RELEASED / name).read_text("utf-8"))


def test_every_released_call_still_fits():
    now, released = signatures.describe(), stored("signatures.json")
    for method in ("forward", "trajectory"):  # None means True without labels=, which came later.
        old = released[f"fastexit.models.LoopedDecoder.{method}"]
        old[old.index("logits=True")] = "logits=None"
    broken = {
        name: (old, now.get(name, "is gone"))
        for name, old in released.items()
        if name not in now or not signatures.still_takes(old, now[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    "new, fits",
    [
        (lambda a, b=1, *, c, d=2: 0, True),
        (lambda a, b=1, e=3, *, d=2, c, f=4: 0, True),
        (lambda a=None, b=1, *, c=None, d=2, **more: 0, True),
        (lambda a, e=3, b=1, *, c, d=2: 0, False),
        (lambda a, b=1, *, c, d=2, e: 0, False),
        (lambda a, *, b=1, c, d=2: 0, False),
        (lambda x, b=1, *, c, d=2: 0, False),
        (lambda a, b=10, *, c, d=2: 0, False),
        (lambda a, b=1, *, c, d: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_a_signature_may_only_gain_keywords_and_trailing_defaults(new, fits):
    old = signatures.parameters(lambda a, b=1, *, c, d=2: 0)
    assert signatures.still_takes(old, signatures.parameters(new)) == fits


def test_the_policy_opens_whole():
    assert fx.policies.load(RELEASED / "policy.json") == EVERY_LIVE_POLICY


def test_the_recording_opens_whole():
    path = RELEASED / "recording.safetensors"
    rows, tensors = fx.Recording.load(path, cache_rule="copy_exit"), load_file(path)
    found = {name: (vars(rows.signals) | vars(rows))[name] for name in tensors}
    assert_close(found, tensors, rtol=0, atol=0, equal_nan=True)
    assert len(tensors) == 12 and rows.cache_rule == "copy_exit"


def test_the_checkpoint_opens_whole():
    model = LoopedDecoder.from_pretrained(RELEASED / "checkpoint")
    weights = load_file(RELEASED / "checkpoint" / "model.safetensors")
    assert model.config == CONFIG and model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(dict(model.named_parameters()), weights, rtol=0, atol=0)


def test_the_files_mean_what_they_meant():
    found, wanted = (
        {name: torch.tensor(values, dtype=torch.float64) for name, values in each.items()}
        for each in (answers(RELEASED), stored("answers.json"))
    )
    assert_close(found, wanted, rtol=1e-9, atol=1e-12)


class Schedule:
    """A list takes an int, or the round of a single row."""

    needs = ("confidence",)

    def start(self, rows, device=None):
        return ()

    def step(self, memory, signals, round_index):
        return memory, signals.confidence > [0.9, 0.6, 0.4, 0][round_index]


def test_a_policy_written_for_one_sequence_generates():
    made = trained_model().generate(torch.tensor([list(b"The value of a ")]), 8, policy=Schedule())
    assert made.index.tolist() == [[3, 2, 3, 2, 2, 1, 1, 1]]


class Settled:
    """Its memory is not a tensor until the first step."""

    needs = ("entropy",)

    def start(self, rows, device=None):
        return None

    def step(self, memory, signals, round_index):
        before = torch.inf if memory is None else memory
        return signals.entropy, (signals.entropy - before).abs() < 0.1


class Surest(fx.policies.CdfThreshold):
    def decide(self, signals):
        return signals.gate_logits.argmax(-1)


@pytest.mark.parametrize("speculate", [None, True])
@pytest.mark.parametrize("policy", [Schedule(), Settled(), fx.policies.AnyOf(Surest(0.5))])
def test_where_every_round_runs_a_policy_needs_only_to_decide(policy, speculate):
    model, ids = trained_model(), torch.tensor([list(b"The value of a "), list(b"When a class is")])
    made = model.generate(ids, 8, policy=policy, cache_rule="full", speculate=speculate)
    run = model.trajectory(made.tokens, policy=policy)
    assert made.index.equal(run.index[:, -9:-1])
    answers = run.signals.answer[:, -9:-1].gather(2, made.index[..., None])
    assert made.tokens[:, -8:].equal(answers[..., 0])


def test_a_map_over_a_generation_meets_only_tensors():
    config = fx.models.DecoderConfig(
        vocab_size=20, hidden_size=8, mlp_size=8, layers=1, heads=2, rounds=2
    )
    made = fx.models.LoopedDecoder(config).generate(torch.tensor([[1, 2]]), 3)
    moved = tree_map(lambda x: x.int(), made)
    assert moved.tokens.equal(made.tokens.int()) and moved.passes == made.passes > 0
