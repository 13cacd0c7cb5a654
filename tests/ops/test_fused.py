"""The kernels that a pass calls directly, beside the plain torch that runs elsewhere."""

import pytest
import torch
from fastexit import _native
from fastexit.engine.sampling import NO_TOKEN, Sampling, noise_key
from fastexit.ops import decode, fused
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests.conftest import activate

pytestmark = pytest.mark.kernel
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    with activate(request.param):
        yield


@torch.no_grad()
def in_a_pass(function, *call, launches=1):
    before = sum(_native.launches().values())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused.thread, "passes", 1)
        result = function(*call)
    assert sum(_native.launches().values()) - before == launches
    return result


def norm(x, weight):
    return fused.rms_norm(x, weight.shape, weight, 0.1)


@DTYPES
@pytest.mark.parametrize("tokens, width", [(1, 2), (3, 118), (90, 256)])
def test_row_functions(instruction_set, dtype, tokens, width):
    x, other = (4 * torch.randn(tokens, 3, 2 * width)).to(dtype).chunk(2, 2)  # Not contiguous.
    cos, sin = torch.randn(2, tokens, 1, width).to(dtype)
    calls = {norm: (x, cos[0, 0]), fused.rotate: (x, cos, sin), fused.swiglu: (x, other)}
    for function, call in calls.items():
        found, exact = in_a_pass(function, *call), function(*(one.double() for one in call))
        assert found.dtype is dtype
        assert_close(found.double(), exact, rtol=max(torch.finfo(dtype).eps, 1e-6), atol=1e-5)


def test_swiglu_at_the_extremes(instruction_set):
    gate = torch.tensor([-1e30, -200, 0, 200, 1e30, torch.inf, -torch.inf, torch.nan])
    call = gate, torch.ones(8)
    assert_close(in_a_pass(fused.swiglu, *call), fused.swiglu(*call), equal_nan=True)


def under_a_dispatch_mode(gate, up):
    with FlopCounterMode(display=False):
        return fused.swiglu(gate, up)


def test_what_no_kernel_takes_is_left_to_torch():
    x = torch.randn(2, 3, 4)
    calls = [
        (fused.swiglu, x, x[:1]),
        (fused.swiglu, x, x.bfloat16()),
        (fused.swiglu, x.double(), x.double()),
        (fused.swiglu, x[:0], x[:0]),
        (fused.swiglu, x[0, 0, 0], x[0, 0, 0]),
        (torch.vmap(fused.swiglu), x, x),
        (torch.enable_grad()(fused.swiglu), x, x),
        (under_a_dispatch_mode, x, x),
        (fused.rotate, x, x, x),
        (fused.rotate, x[..., :3], x[:, :1, :3], x[:, :1, :3]),
        (norm, x, x[0]),
    ]
    for function, *call in calls:
        assert in_a_pass(function, *call, launches=0).equal(function(*call))


def attention_call():
    shapes = (3, 4, 8), (3, 2, 8), (3, 2, 6), (9, 2, 8), (9, 2, 6)
    table = torch.tensor([[4, 2, 7, 0], [8, 1, 3, 0]], dtype=torch.int32)[:, :3]
    slots, lines, positions = torch.tensor([[2, 7, 3], [0, 0, 1], [1, 2, 2]])
    return [*map(torch.randn, shapes), slots, table, lines, positions, 0.3, 2]


def test_attention_is_that_of_the_op(monkeypatch):
    call = attention_call()
    expected = decode.cached_attention(*call[:3], call[3].clone(), call[4].clone(), *call[5:])
    monkeypatch.delattr(decode, "cached_attention")
    assert in_a_pass(fused.cached_attention, *call).equal(expected)


@pytest.mark.parametrize("which", range(9))
def test_the_op_explains_what_is_wrong_with_attention(which):
    for spoil in (lambda x: x[:1], lambda x: x.to(torch.int16)):
        call = attention_call()
        call[which] = spoil(call[which])
        with pytest.raises((ValueError, TypeError), match="must"):
            in_a_pass(fused.cached_attention, *call)


@DTYPES
@pytest.mark.parametrize("width, temperature", [(1, 1), (37, 0.7), (1000, 2), (50, 1e-60)])
def test_sampling_takes_the_tokens_that_torch_takes(instruction_set, dtype, width, temperature):
    logits = (3 * torch.randn(200, width)).to(dtype)
    logits[:, 1::3] = logits[0] = -torch.inf
    logits[1, -1], logits[2, 0] = torch.nan, torch.inf
    call = logits, [noise_key(5, position) for position in range(200)]
    choose = Sampling(temperature, None, 1.0).choose
    found = in_a_pass(choose, *call)
    assert found.equal(choose(*call)) and (found == NO_TOKEN).tolist() == [True] * 3 + [False] * 197
