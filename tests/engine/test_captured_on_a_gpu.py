"""Real CUDA graphs give the tokens that uncaptured passes give."""

import pytest
from fastexit import _native, policies

from tests.gpu_check.passes import assert_capturing_changes_nothing
from tests.models.families import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [{"speculate": False}, {"speculate": True, "policy": policies.EntropyBelow(3.0)}],
    ids=["full depth", "drafts and exits"],
)
def test_a_captured_pass_matches_an_uncaptured_one(family, settings):
    before = _native.launches()["cuda"]
    assert_capturing_changes_nothing(FAMILIES[family]("cuda"), "cuda", **settings)
    assert _native.launches()["cuda"] > before, "attention ran on the reference"
