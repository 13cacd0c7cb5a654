"""The CUDA kernels of a decoding pass, on a GPU or under the emulation."""

import pytest
import torch
from fastexit import _native
from fastexit._core import torch_internals
from fastexit.ops import fused
from fastexit.ops.allocation import REAL_TYPES
from fastexit.ops.decode import cached_attention, decode_linear
from fastexit.reference import decode as reference
from torch.testing import assert_close

from tests.conftest import BACKENDS, Backend, activate
from tests.ops.test_decode import (
    DTYPES,
    assert_rounds_to,
    assert_same_bits_in_any_batch,
    attend_row_by_row,
    cached_call,
)
from tests.ops.test_fused import assert_row_functions_round_right, in_a_pass, norm

pytestmark = pytest.mark.kernel
PER_ROW = (0, 1, 2, 5, 7, 8)


@pytest.fixture(params=[name for name in BACKENDS if Backend(name).is_cuda_kernel])
def card(request, monkeypatch):
    with activate(request.param) as backend:
        if backend.name == "emulated":
            home, empty = torch.device("cpu"), torch_internals.empty_on_cpu
            direct = _native.Direct(REAL_TYPES, fused._DTYPES, home, 0, empty, int)
            monkeypatch.setattr(fused, "_direct_on", lambda _: direct)
        yield backend


@pytest.fixture
def attend(card):
    """attend(call) runs on the kernel's device, and leaves the call's pools as the kernel did."""

    def run(call):
        moved = [x.to(card.device) if torch.is_tensor(x) else x for x in call]
        found = cached_attention(*moved).cpu()
        call[3:5] = moved[3].cpu(), moved[4].cpu()
        return found

    return run


def with_rows(call, rows):
    return [x[rows] if k in PER_ROW else x for k, x in enumerate(call)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 1, 1, 0),
        (2, 54, 21, 11, 0),
        (1, 128, 133, 40, 0),
        (2, 136, 144, 150, 0),
        (1, 32, 32, 70, 11),
    ],
    ids=["least", "remainders", "several turns and slices", "the same in packs", "window"],
)
def test_against_attention_row_by_row(attend, dtype, shape):
    call = cached_call(dtype, *shape)
    if len(call[0]) > 20:  # A few rows are enough, once the cache holds the others.
        call[3:5] = attend_row_by_row(*call)[1:]
        call = with_rows(call, slice(-5, None))
    exact, *pools = attend_row_by_row(*call)
    found = attend(call)
    assert_rounds_to(found, exact)
    assert_close(call[3:5], pools, rtol=0, atol=0, equal_nan=True)
    assert attend(with_rows(call, slice(0, 1)))[0].equal(found[0])


def test_scores_that_are_far_apart(attend):
    call = cached_call(torch.float64, length=90)
    call[3:5] = attend_row_by_row(*call)[1:]
    call = with_rows(call, slice(-5, None))
    call[9] = 500.0
    assert_rounds_to(attend(call), attend_row_by_row(*call)[0])


def test_a_nan_reaches_only_the_rows_that_see_it(attend):
    call = cached_call(torch.float32)
    call[1][5, 0, 0] = call[2][7, 1, 2] = torch.nan
    expected = torch.zeros(12, 3, 8, dtype=torch.bool)
    expected[5:9, 0] = expected[7:9, 1, 2] = True
    assert attend(call).isnan().equal(expected)


def test_hidden_tokens_take_nothing_from_the_first_slot(attend):
    call = cached_call(torch.float32)
    call[3:5] = (torch.cat([torch.full_like(x[:1], torch.nan), x]) for x in call[3:5])
    call[5:7] = (x + (x >= 0) for x in call[5:7])
    assert_rounds_to(attend(call), attend_row_by_row(*call)[0])


@pytest.mark.parametrize("which, value", [(5, 44), (6, 44), (7, -1), (7, 4), (8, 9)])
def test_an_index_out_of_range_makes_its_row_nan(attend, which, value):
    call = cached_call(torch.float32)
    call[which][(0, 0) if which == 6 else 9] = value  # Row 9 alone reads line 0.
    is_nan = attend(call).isnan().flatten(1)
    assert is_nan[9].all() and is_nan.any(1).sum() == 1


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize(
    "count, width, features",
    [(5, 8, 1), (9, 168, 21), (32, 40, 33), (6, 1064, 3)],
    ids=["least", "remainders", "most rows", "several turns"],
)
def test_matmul(card, dtype, count, width, features):
    shapes = (count, width), (features, width), (features,)
    rows, weight, bias = (torch.randn(shape).to(card.device, dtype) for shape in shapes)
    exact = rows.double() @ weight.double().T
    assert_rounds_to(decode_linear(rows, weight), exact)
    found = decode_linear(rows, weight, bias)
    assert_rounds_to(found, exact + bias)
    assert_same_bits_in_any_batch(found, rows, weight, bias)


def test_what_the_matmul_declines_is_left_to_torch(card):
    values = torch.randn(40 * 16).to(card.device, torch.bfloat16)
    weight, shifted = values.view(40, 16), values[4:-12].view(39, 16)
    decode_linear(weight[:32], weight)
    before = card.launches
    others = [(weight[:33], weight), (shifted[:2], weight), (weight[:2], shifted)]
    for call in [*others, [weight[:2, :12]] * 2, [weight[:2].float()] * 2]:
        assert_close(decode_linear(*call), reference.decode_linear(*call))
    assert card.launches == before


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("tokens, width", [(1, 16), (5, 48), (2, 2064)])
def test_row_functions(card, dtype, tokens, width):
    assert_row_functions_round_right(card.device, dtype, tokens, width)


def test_rows_that_are_not_whole_packs_are_left_to_torch(card):
    x = torch.randn(2, 1, 24, device=card.device)
    assert_close(in_a_pass(fused.swiglu, x, x), fused.swiglu(x, x))
    shifted = x.flatten()[1:9]
    calls = [(fused.rotate, x, x, x), (fused.swiglu, shifted, shifted), (norm, *[x[0, 0, :4]] * 2)]
    for function, *call in calls:
        assert in_a_pass(function, *call, launches=0).equal(function(*call))


@pytest.mark.gpu
def test_a_kernel_that_starts_early_reads_what_the_one_before_wrote():
    """Each step's weight is an earlier step's result, in memory that is used again and again."""
    start = torch.randn(32, 2048, device="cuda").bfloat16()
    weight, ones = (torch.randn(2048, 2048, device="cuda") / 45).bfloat16(), start.new_ones(2048)

    def chain(wait):
        x, sums = start, []
        for _ in range(50):
            y = wait(fused.thread.direct.linear(x, weight, None, None, 32))
            x = wait(norm(wait(fused.swiglu(y, x)), ones))
            sums.append(wait(fused.thread.direct.linear(start, x, None, None, 32)))
        return torch.stack(sums)

    with torch.no_grad(), fused.in_a_pass(start.device):
        expected = chain(lambda x: torch.cuda.synchronize() or x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = chain(lambda x: x)
    for _ in range(20):
        graph.replay()
        assert found.equal(expected)
