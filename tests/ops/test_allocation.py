"""The quick allocator, which the `backend` fixture's NaN-filled outputs turn off."""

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


def test_deterministic_mode_still_fills_outputs(device):
    torch.use_deterministic_algorithms(True)
    try:
        empty = allocation.empty_beside(torch.ones(1, device=device))
        assert empty((2, 3), (1, 2), torch.float32).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_only_so_many_shapes_are_remembered(device):
    asked = []

    def allocate(like, variant):
        asked.append(variant)
        return [torch.empty_like(like)]

    quick, like = allocation.remembering(allocate), torch.ones(1, device=device)
    for variant in (0, 0, *range(1, 2000), 0):
        quick(like, variant)
    assert asked == [*range(2000), 0]


@torch.no_grad()
def test_the_loop_moves_rows_into_it(device):
    gates, policy = torch.randn(70, 6, device=device), fx.policies.CdfThreshold(0.8)
    state = gates, torch.randn(70, 1, 3, device=device), torch.ones(70, 0, 2, device=device)
    run = fx.run_adaptive(lambda s, k: (s, fx.Signals(gate_logits=s[0][:, k])), state, policy, 6)
    assert_close(run.state, state, rtol=0, atol=0)
    assert run.index.equal(fx.threshold_exit(logits=gates, threshold=0.8))
