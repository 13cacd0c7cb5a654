"""The adaptive loop's partition and moves, against their reference."""

from contextlib import nullcontext

import pytest
import torch
from fastexit.reference import retire_rows as reference

retire_rows, refill_rows = torch.ops.fastexit.retire_rows, torch.ops.fastexit.refill_rows

# One for each width of copy: 1, 2, 4, 8 and 16 bytes, a wide odd row, and a row of nothing.
KINDS = [
    (torch.bool, (3,)),
    (torch.bfloat16, ()),
    (torch.float32, ()),
    (torch.int64, ()),
    (torch.float32, (2, 4)),
    (torch.uint8, (301,)),
    (torch.float32, (0,)),
]


def make(rows, device, kinds=KINDS):
    return [torch.randint(100, (rows, *shape), device=device).to(dtype) for dtype, shape in kinds]


def assert_matches_reference(live, results, stop, size_for, idle=0.0):
    rows, device = live[0].shape[0], live[0].device
    slots = torch.randperm(rows + 5, device=device)
    slots[torch.rand(rows + 5, device=device) < idle] = -1
    size = size_for(0 if stop is None else int(((slots[:rows] >= 0) & ~stop).sum()))
    outcomes = []
    for move in (retire_rows, reference.retire_rows):
        finished = [x.new_zeros(rows + 5, *x.shape[1:]) for x in live[:results]]
        own, index = slots.clone(), torch.full_like(slots, -7)
        kept = move(live, finished, own, stop, size, index, 3)
        outcomes.append([kept, finished, own[: rows if size < 0 else size], index])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


SIZES = {"tight": lambda kept: kept, "padded": lambda kept: kept + 3, "in place": lambda kept: -1}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rows, share", [(1, 1.0), (33, 0.0), (70, 0.4), (70, None)])
def test_matches_reference(backend, rows, share, size):
    stop = None if share is None else torch.rand(rows, device=backend.device) < share
    assert_matches_reference(make(rows, backend.device), 5, stop, SIZES[size], idle=0.2)


def test_more_rows_than_a_block_and_more_bytes_than_a_thread(backend):
    live = make(1100, backend.device, [(torch.float32, (64,))])
    assert_matches_reference(live, 1, torch.rand(1100, device=backend.device) < 0.3, SIZES["tight"])


@pytest.mark.parametrize("rows, size", [*((4700, size) for size in SIZES), (132_000, "padded")])
def test_a_partition_across_blocks(backend, rows, size):
    """Past 4,096 rows CUDA takes several blocks, and past 131,072 each takes several turns."""
    live = make(rows, backend.device, [(torch.float32, ())])
    stop = torch.rand(rows, device=backend.device) < 0.3
    assert_matches_reference(live, 1, stop, SIZES[size], idle=0.1)


def test_more_tensors_than_a_launch(backend):
    live = make(5, backend.device, KINDS * 5)
    assert_matches_reference(live, 34, torch.rand(5, device=backend.device) < 0.5, SIZES["tight"])


def test_views(backend):
    base = torch.randn(13, 8, device=backend.device)
    live = [base[1:], base.flatten()[1:97].view(12, 8), base[:12, ::2], base[0].expand(12, 8)]
    live += [torch._neg_view(base[:12]), torch.complex(base, base)[:12].conj()]
    stop = (torch.rand(24, device=backend.device) < 0.5)[::2]
    assert_matches_reference(live, 6, stop, SIZES["tight"])


def test_a_slot_past_the_results(backend):
    """The CPU refuses it. A CUDA kernel cannot, and leaves the row idle."""
    live, finished = [backend.tensor([5.0, 6.0, 7.0])], [backend.tensor([0.0, 0.0])]
    retire_rows(live, finished, backend.tensor([-1, 0, -1]), None, -1, None, 0)
    with nullcontext() if backend.is_cuda_kernel else pytest.raises(ValueError, match="below"):
        retire_rows(live, finished, backend.tensor([2, 1, 2**40]), None, -1, None, 0)
    assert finished[0].tolist() == [6, 6 * backend.is_cuda_kernel]


@pytest.mark.parametrize("count, idle", [(0, 2), (3, 0), (3, 2)])
def test_fresh_rows_follow_those_that_go_on(backend, count, idle):
    live, sources = make(9, backend.device) * 2, make(4, backend.device)
    stop, size = backend.tensor([True, False, True] * 3), 3 + count + idle
    for move in (refill_rows, reference.retire_rows):
        slots, finished = torch.arange(9, device=backend.device), [torch.zeros_like(live[0])]
        batch = move(live, finished, slots, stop, size, None, 0, sources, 1, count, 20)
        for found, old, source in zip(batch, live, [None] * len(KINDS) + sources, strict=True):
            new = torch.zeros_like(old[:count]) if source is None else source[1 : 1 + count]
            assert found.equal(torch.cat([old[~stop], new, *[old[:1]] * idle]))
        assert slots[:size].tolist() == [1, 4, 7, *range(20, 20 + count), *[-1] * idle]


@pytest.mark.parametrize(
    "source, size, message",
    [
        (torch.ones(3, 3), 4, "shape of a row"),
        (torch.ones(3, 2).half(), 4, "keep its dtype"),
        (torch.ones(2, 2), 4, r"expected torch.float32 \[3, 2\]"),
        (torch.ones(3, 2), 3, "more rows go on"),
    ],
)
def test_fresh_rows_that_do_not_fit(source, size, message):
    batch = [torch.ones(4, 2)], [torch.ones(4, 2)], torch.arange(4), torch.arange(4) < 2
    with pytest.raises(ValueError, match=message):
        refill_rows(*batch, size, None, 0, [source], 1, 2, 0)


def test_gradients_follow_the_rows():
    live, result, stop = torch.ones(3, requires_grad=True), torch.zeros(3), torch.arange(3) == 1
    (kept,) = retire_rows([live], [result], torch.arange(3), stop, 2, None, 0)
    (2 * result.sum() + 3 * kept.sum()).backward()
    assert live.grad.tolist() == [3, 2, 3]


def test_registration():
    live, stop = make(6, "cpu")[1:5], torch.tensor([True, False] * 3)
    finished = [torch.zeros_like(x) for x in live[:2]]
    args = live, finished, torch.arange(6), stop, 4, torch.zeros(6, dtype=torch.int64), 1
    torch.library.opcheck(retire_rows.default, args, test_utils=("test_schema", "test_faketensor"))


def test_autograd_sees_the_write():
    weight, result = torch.ones(2, requires_grad=True), torch.zeros(2)
    product = (weight * result).sum()
    retire_rows([torch.ones(2)], [result], torch.arange(2), None, -1, None, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


SHARED = torch.ones(5, 2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"live": []}, "at least one tensor"),
        ({"finished": []}, "at least one tensor"),
        ({"live": [torch.ones(())]}, "rows first"),
        ({"live": [torch.ones(4, 2), torch.ones(())]}, "tensor 1"),
        ({"live": [torch.ones(4, 2), torch.ones(3)]}, "tensor 1"),
        ({"live": [torch.ones(4, 3)]}, r"expected torch.float32 \[4, 3\]"),
        ({"live": [torch.ones(4, 2).double()]}, "expected torch.float64"),
        ({"finished": [torch.ones(2, 4).T]}, "contiguous"),
        ({"slots": torch.arange(3)}, "slots"),
        ({"slots": torch.arange(4).int()}, "slots"),
        ({"stop": torch.ones(4)}, "stop"),
        ({"stop": torch.ones(3, dtype=torch.bool)}, "stop"),
        ({"index": torch.arange(3)}, "index"),
        ({"stop": torch.ones(5, dtype=torch.bool)}, r"stop must have shape \[4\]"),
        ({"stop": torch.ones(4, 2, dtype=torch.bool)}, "stop must have one axis"),
        ({"slots": torch.arange(1, 5)}, "below the 4 rows of finished, got 4"),
        ({"slots": torch.arange(4, device="meta")}, "slots must be on cpu"),
        ({"finished": [torch.ones(4, 2, device="meta")]}, "finished must be on cpu"),
        ({"finished": [torch.ones(4, 2), torch.ones(4, 2)]}, "at most 1"),
        ({"live": [SHARED[1:]], "finished": [SHARED[:4]]}, "share no memory"),
        ({"live": [SHARED[:4]], "finished": [SHARED[1:]]}, "share no memory"),
        ({"size": -2}, "at least -1"),
        ({"size": 5}, "slots"),
        ({"size": 2}, "more rows go on"),
    ],
)
def test_bad_arguments(change, message):
    args = {
        "live": [torch.ones(4, 2)],
        "finished": [torch.ones(4, 2)],
        "slots": torch.arange(4),
        "stop": torch.zeros(4, dtype=torch.bool),
        "size": 4,
        "index": None,
        "round_index": 0,
    }
    with pytest.raises(ValueError, match=message):
        retire_rows(*(args | change).values())
