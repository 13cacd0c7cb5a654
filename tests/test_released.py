"""Files from a release open whole, and policies written as its docs say keep working."""

import json

import fastexit as fx
import pytest
import torch
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.models.by_hand import trained_model
from tests.released import CONFIG, DATA, EVERY_LIVE_POLICY, OBJECTIVE, WITH_SCORE, answers

FIRST, SECOND = DATA / "release-0.1", DATA / "release-9b41fe0"


@pytest.mark.parametrize("folder, policy", [(FIRST, EVERY_LIVE_POLICY), (SECOND, WITH_SCORE)])
def test_the_policy_opens_whole(folder, policy):
    assert fx.policies.load(folder / "policy.json") == policy


@pytest.mark.parametrize("folder, count", [(FIRST, 12), (SECOND, 16)])
def test_the_recording_opens_whole(folder, count):
    path = folder / "recording.safetensors"
    rows, tensors = fx.Recording.load(path, cache_rule="copy_exit"), load_file(path)
    found = {name: (vars(rows.signals) | vars(rows))[name] for name in tensors}
    assert_close(found, tensors, rtol=0, atol=0, equal_nan=True)
    assert len(tensors) == count and rows.cache_rule == "copy_exit"


@pytest.mark.parametrize("folder, objective", [(FIRST, {}), (SECOND, OBJECTIVE)])
def test_the_checkpoint_opens_whole(folder, objective):
    model = LoopedDecoder.from_pretrained(folder / "checkpoint")
    weights = load_file(folder / "checkpoint" / "model.safetensors")
    assert model.config == CONFIG and model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(dict(model.named_parameters()), weights, rtol=0, atol=0)
    assert_close(model.objective, objective, rtol=0, atol=0)


@pytest.mark.parametrize("folder", [FIRST, SECOND])
def test_the_files_mean_what_they_meant(folder):
    stored, now = json.loads((folder / "answers.json").read_text("utf-8")), answers(folder)
    found, wanted = (
        {name: torch.tensor(each[name], dtype=torch.float64) for name in stored}
        for each in (now, stored)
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
