"""The fused head's 16-bit matmuls, on devices that have them and on those that do not."""

import pytest
import torch
from fastexit.losses import linear_expected_loss
from fastexit.ops import head_chunks
from torch.utils._python_dispatch import TorchDispatchMode

from tests.heads import assert_near, both_passes, make_head, plain_loss, widened


class OnACard(torch.Tensor):
    is_cuda, is_cpu = True, False


class Matmuls(TorchDispatchMode):
    """Records the dtypes of each one's factors and result."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "mm" not in function.__name__:
            return function(*args, **kwargs or {})
        self.dtypes.add((args[1].dtype, args[0].dtype))
        return args[0]


@pytest.mark.parametrize(
    "capability, dtype, factors",
    [
        ((7, 5), torch.bfloat16, torch.float32),  # torch would raise for a float32 result.
        ((7, 5), torch.float16, torch.float16),
        ((8, 0), torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_a_card_is_asked_only_for_matmuls_that_it_has(monkeypatch, capability, dtype, factors):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    total, factor = (torch.ones(4, 4, dtype=x).as_subclass(OnACard) for x in (torch.float32, dtype))
    with Matmuls() as matmuls:
        head_chunks._add_matmul(total, factor, factor)
    assert matmuls.dtypes == {(factors, torch.float32)}


@pytest.mark.parametrize("has_matmul", [False, True])
def test_both_routes_of_a_cpu_agree_with_torch(monkeypatch, has_matmul):
    monkeypatch.setattr(head_chunks, "HAS_BFLOAT16_MATMUL", has_matmul)
    monkeypatch.setattr(head_chunks, "_TILE_ROWS", 32)
    head = make_head(dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = both_passes(linear_expected_loss, head)
    assert_near(found, both_passes(plain_loss, widened(head)), 0.02)
    events = profile.profiler.kineto_results.events()
    factors = {x.dtypes()[1] for x in events if x.name().startswith(("aten::mm", "aten::addmm"))}
    assert factors == {"c10::BFloat16" if has_matmul else "float"}
