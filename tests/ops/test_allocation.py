"""The quick allocator."""

import fastexit as fx
import pytest
import torch
from fastexit.ops import allocation
from torch.testing import assert_close

from tests.conftest import HAS_GPU

pytestmark = pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_GPU])


def outputs_of(ops, gates):
    results = (
        ops.halt(logits=gates, threshold=0.8, act_eps=0.01),
        ops.act(logits=gates),
        ops.readout_signals(gates, gates.flip(-1)),
        ops.readout_signals(gates),
        ops.state_change(gates, gates.flip(-1)),
    )
    return [x for result in results for x in vars(result).values() if x is not None]


def test_a_repeated_call_gets_new_memory_in_its_own_layout(device):
    last = torch.randn(5, 5, 5, device=device)
    forms = [last, last.movedim(0, -1), last.double(), last[:2], last[:0], last[0, 0]]
    first, second = ([outputs_of(fx, gates) for gates in forms] for _ in range(2))
    for gates, earlier, later in zip(forms, first, second, strict=True):
        assert_close(later, earlier, rtol=0, atol=0, check_stride=True)
        assert_close(later, outputs_of(fx.reference, gates), rtol=1e-4, atol=1e-5)
    addresses = [x.data_ptr() for outputs in first + second for x in outputs if x.numel()]
    assert len(set(addresses)) == len(addresses)


def test_outputs_follow_inference_mode(device):
    gates = torch.randn(3, 4, device=device)
    for mode in (False, True, False):
        with torch.inference_mode(mode):
            assert {x.is_inference() for x in outputs_of(fx, gates)} == {mode}


def test_only_so_many_shapes_are_remembered(device):
    asked = []

    def describe(like, variant):
        asked.append(variant)
        return like.shape

    quick, like = allocation.by_layout(describe), torch.ones(1, device=device)
    for variant in (0, 0, *range(1, 2000), 0):
        quick(like, variant)
    assert asked == [*range(2000), 0]
