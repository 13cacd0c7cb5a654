"""The CPU kernels of a decoding pass."""

import pytest
import torch
from fastexit import _native
from fastexit.ops.decode import decode_attention, decode_linear
from fastexit.reference import decode as reference
from torch.testing import assert_close

from tests.conftest import activate

pytestmark = pytest.mark.kernel
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    with activate(request.param):
        yield


def assert_rounds_to(found, exact):
    step = max(torch.finfo(found.dtype).eps, 1e-5 if found.dtype is torch.float32 else 1e-13)
    assert_close(found.double(), exact, rtol=step, atol=step * exact.abs().mean().item())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "width, features",
    [(1, 1), (37, 7), (512, 6), (4300, 65)],
    ids=["least", "remainders", "one strip", "strips and threads"],
)
def test_product(instruction_set, dtype, width, features):
    # One past an aligned address.
    rows, weight = (torch.randn(n * width + 1).to(dtype)[1:].view(n, width) for n in (11, features))
    found = decode_linear(rows, weight)
    assert_rounds_to(found, rows.double() @ weight.double().T)
    for count in (1, 2, 4, 5):  # A row has the same bits in any batch.
        assert decode_linear(rows[-count:], weight).equal(found[-count:])


def attention_call(dtype, group, head_dim, length):
    """Three rows in planes of their own, each of which writes its last position."""
    query, key, value = (torch.randn(3, n, head_dim).to(dtype) for n in (2 * group, 2, 2))
    keys, values = torch.randn(2, 2, 3, 2, length + 1, head_dim).to(dtype)
    planes, ends = torch.tensor([4, 0, 2]), torch.tensor([length - 1, 0, length // 2])
    targets = (planes[:, None, None] * 2 + torch.arange(2)) * (length + 1) + ends[:, None, None]
    places = torch.arange(length)
    is_hidden = (places > ends[:, None]) | ((places % 3 == 1) & (places < ends[:, None]))
    mask = torch.zeros(3, length, dtype=dtype).masked_fill(is_hidden, -torch.inf)
    return [query, key, value, keys, values, targets, planes, mask]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "group, head_dim, length",
    [(1, 2, 1), (3, 22, 19), (2, 128, 70)],
    ids=["least", "remainders", "threads"],
)
def test_attention(instruction_set, dtype, group, head_dim, length):
    call = attention_call(dtype, group, head_dim, length)
    exact = [x.to(torch.float64, copy=True) if x.is_floating_point() else x for x in call]
    assert_rounds_to(decode_attention(*call), reference.decode_attention(*exact))
    assert call[3].double().equal(exact[3]) and call[4].double().equal(exact[4])


def test_a_nan_shows_where_it_is_read_and_nowhere_else(instruction_set):
    call = attention_call(torch.float32, 1, 8, 9)
    for entries in call[3:5]:
        entries[..., 7, :] = torch.nan  # Hidden from every row.
    call[3][1, 1, 0, 0] = torch.nan
    found = decode_attention(*call).isnan()
    assert found[0, 0].all() and found.sum() == 8


@pytest.mark.parametrize("which, value", [(5, -1), (5, 120), (6, 6)])
def test_nothing_outside_the_cache_is_touched(instruction_set, which, value):
    call = attention_call(torch.float32, 1, 8, 9)
    call[which].view(-1)[-1] = value
    with pytest.raises(ValueError, match="must lie in the cache"):
        decode_attention(*call)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match=r"rows must have shape \[any, 3\], got \[1, 2\]"):
        decode_linear(torch.ones(1, 2), torch.ones(4, 3))
    call = attention_call(torch.float32, 1, 8, 9)
    with pytest.raises(ValueError, match="mask must cover 1 to 10 tokens, got 11"):
        decode_attention(*call[:-1], torch.zeros(3, 11))
