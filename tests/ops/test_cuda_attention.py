"""The CUDA kernel of `cached_attention`, on a GPU or under the emulation."""

import pytest
import torch
from fastexit.ops.decode import cached_attention
from torch.testing import assert_close

from tests.conftest import BACKENDS, Backend, activate
from tests.ops.test_decode import DTYPES, assert_rounds_to, attend_row_by_row, cached_call

pytestmark = pytest.mark.kernel
PER_ROW = (0, 1, 2, 5, 7, 8)


@pytest.fixture(params=[name for name in BACKENDS if Backend(name).is_cuda_kernel])
def attend(request):
    """attend(call) runs on the kernel's device, and leaves the call's pools as the kernel did."""
    with activate(request.param) as backend:

        def run(call):
            moved = [x.to(backend.device) if torch.is_tensor(x) else x for x in call]
            found = cached_attention(*moved).cpu()
            call[3:5] = moved[3].cpu(), moved[4].cpu()
            return found

        yield run


def with_rows(call, rows):
    return [x[rows] if k in PER_ROW else x for k, x in enumerate(call)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(1, 2, 1, 1, 0), (2, 54, 21, 11, 0), (1, 128, 133, 150, 0), (1, 32, 32, 70, 11)],
    ids=["least", "remainders", "several turns and slices", "window"],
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
