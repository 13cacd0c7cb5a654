"""The CPU kernels of a decoding pass."""

import pytest
import torch
from fastexit import _native
from fastexit.ops.decode import cached_attention, decode_linear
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


SHAPES = pytest.mark.parametrize(
    "count, width, features",
    [(11, 1, 1), (11, 101, 7), (135, 512, 6), (11, 9000, 65), (11, 64, 1000)],
    ids=["least", "remainders", "chunks of rows", "strips and threads", "panels"],
)


def unaligned(rows, width, dtype):
    return torch.randn(rows * width + 1).to(dtype)[1:].view(rows, width)


def assert_same_bits_in_any_batch(found, rows, *rest):
    for count in (1, 2, 3, 4, 5):
        assert decode_linear(rows[-count:], *rest).equal(found[-count:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@SHAPES
def test_matmul(instruction_set, dtype, count, width, features):
    rows, weight = unaligned(count, width, dtype), unaligned(features, width, dtype)
    exact, bias = rows.double() @ weight.double().T, torch.randn(features).to(dtype)
    assert_rounds_to(decode_linear(rows, weight), exact)
    found = decode_linear(rows, weight, bias)
    assert_rounds_to(found, exact + bias)
    assert_same_bits_in_any_batch(found, rows, weight, bias)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@SHAPES
def test_int8_matmul(instruction_set, dtype, count, width, features):
    sizes = torch.logspace(-2, 2, count)[:, None]  # One scale for all rows would lose the small.
    rows, bias = (torch.randn(count, width) * sizes).to(dtype), torch.randn(features).to(dtype) / 99
    codes = torch.randint(-128, 128, (features, width), dtype=torch.int8)
    scales = (1 + torch.rand(features)) / 128 / width**0.5
    found = decode_linear(rows, codes, bias, scales)
    exact = reference.decode_linear(rows.float(), codes, bias, scales)
    assert_close(found / sizes, exact / sizes, rtol=torch.finfo(dtype).eps, atol=3e-4)
    assert_same_bits_in_any_batch(found, rows, codes, bias, scales)


def test_int8_matmul_at_the_extremes(instruction_set):
    rows = torch.tensor([1, -1, 0, 1e30, 1e-20, 1, 1])[:, None].repeat(1, 20000)
    rows[5, 3], rows[6, -1] = torch.inf, torch.nan
    codes = torch.tensor([[-128], [127]], dtype=torch.int8).repeat(1, 20000)
    exact = rows[:, :1] * codes[:, 0] * 20000
    exact[5:] = torch.nan
    found = decode_linear(rows, codes, None, torch.ones(2))
    assert_close(found, exact, rtol=1e-6, atol=0, equal_nan=True)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match=r"rows must have shape \[any, 3\], got \[1, 2\]"):
        decode_linear(torch.ones(1, 2), torch.ones(4, 3))
    call = cached_call(torch.float32)
    with pytest.raises(ValueError, match=r"slots must have shape \[12\], got \[11\]"):
        cached_attention(*call[:5], call[5][1:], *call[6:])


def cached_call(dtype, group=1, dim=8, value_dim=8, length=9, window=0):
    """A prompt's last rows on one line, two rows on others, and one that sees nothing.

    Every slot that no row sees holds NaN, as do those that the call has yet to store.
    """
    prompt = list(range(max(length - 35, 0), length))
    positions = torch.tensor([*prompt, length // 2, 0, length - 1])
    lines = torch.tensor([2] * len(prompt) + [0, 1, 3])
    table = torch.randperm(4 * (length + 2), dtype=torch.int32).view(4, -1)[:, :length]
    keys, values = (torch.randn(4 * (length + 2), 3, n).to(dtype) for n in (dim, value_dim))
    table[3], table[0, 1::3] = -1, -1
    slots = table[lines, positions].long()
    slots[-2] = -1  # It reads what is there.
    is_read = torch.zeros(len(keys), dtype=torch.bool)
    for line, position in zip(lines, positions, strict=True):
        is_read[seen_slots(table, line, position, window)] = True
    is_read[slots[slots >= 0]] = False
    keys[~is_read], values[~is_read] = torch.nan, torch.nan
    shapes = (3 * group, dim), (3, dim), (3, value_dim)
    rows = [torch.randn(len(lines), *shape).to(dtype) for shape in shapes]
    return [*rows, keys, values, slots, table, lines, positions, dim**-0.5, window]


def seen_slots(table, line, position, window):
    seen = table[line, : position + 1][-window:]
    return seen[seen >= 0].long()


def attend_row_by_row(
    query, key, value, keys, values, slots, table, lines, positions, scale, window
):
    stored = (slots[slots >= 0],)
    keys, values = (
        keys.index_put(stored, key[slots >= 0]),
        values.index_put(stored, value[slots >= 0]),
    )
    results, group = [], query.shape[1] // key.shape[1]
    for own, line, position in zip(query.double(), lines, positions, strict=True):
        seen = seen_slots(table, line, position, window)
        k, v = (x[seen].double().repeat_interleave(group, 1) for x in (keys, values))
        weights = (torch.einsum("hd,thd->ht", own, k) * scale).softmax(1)
        results.append(torch.einsum("ht,thd->hd", weights, v))
    return torch.stack(results), keys, values


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 1, 1, 0),
        (3, 54, 21, 19, 0),
        (1, 128, 64, 70, 0),
        (2, 32, 32, 70, 11),
        (33, 8, 8, 3, 0),
    ],
    ids=["least", "remainders", "threads", "window", "large group"],
)
def test_cached_attention(instruction_set, dtype, shape):
    call = cached_call(dtype, *shape)
    exact, *pools = attend_row_by_row(*call)
    found = cached_attention(*call)
    assert_rounds_to(found, exact)
    assert_close(call[3:5], pools, rtol=0, atol=0, equal_nan=True)
    for row in (0, len(found) // 2, len(found) - 4):  # A row has the same bits in any batch.
        alone = [x[row : row + 1] if k in (0, 1, 2, 5, 7, 8) else x for k, x in enumerate(call)]
        assert cached_attention(*alone)[0].equal(found[row])


@pytest.mark.parametrize("window", [0, 3])
@pytest.mark.parametrize("stores", [True, False])
def test_the_reference_and_its_gradients(window, stores):
    call = cached_call(torch.float64, 2, 6, 4, 9, window)
    if not stores:
        cached_attention(*call)
        call[5] = torch.full_like(call[5], -1)
        call[6][1, 0], call[3][0], call[4][0] = 0, 1.0, 2.0  # Slot 0 is rewritten, and read.
    leaves = [x.requires_grad_() for x in call[:5]]
    exact, *pools = attend_row_by_row(*call)
    call[3:5] = call[3].clone(), call[4].clone()
    found = reference.cached_attention(*call)
    assert_close([found, *call[3:5]], [exact, *pools], equal_nan=True)
    grad = torch.randn_like(exact)
    assert_close(*(torch.autograd.grad(x, leaves, grad) for x in (found, exact)))


def test_a_nan_reaches_only_the_rows_that_see_it(instruction_set):
    call = cached_call(torch.float32)
    call[1][5, 0, 0] = call[2][7, 1, 2] = torch.nan
    expected = torch.zeros(12, 3, 8, dtype=torch.bool)
    expected[5:9, 0] = expected[7:9, 1, 2] = True
    assert cached_attention(*call).isnan().equal(expected)


@pytest.mark.parametrize("which, value", [(5, 44), (6, 44), (7, -1), (7, 4), (8, 9)])
def test_an_index_out_of_range_is_refused_before_any_write(instruction_set, which, value):
    call = cached_call(torch.float32)
    call[which][(0,) * call[which].dim()] = value
    before = call[3].clone()
    with pytest.raises(ValueError, match="must be below 44, and lines and positions must lie"):
        cached_attention(*call)
    assert_close(call[3], before, equal_nan=True)
