"""The cache's rules on values that can be averaged by eye: all keys are zero."""

from functools import partial

import fastexit as fx
import pytest
import torch
from torch.utils.checkpoint import checkpoint


def make(rule, device="cpu", **changes):
    shape = {"rounds": 2, "layers": 1, "batch": 3, "max_tokens": 3, "heads": 1, "head_dim": 1}
    return fx.KVCache(rule, **shape | changes, device=device)


def read(cache, round_index, rows, positions, values, device="cpu"):
    attend = cache.attention(round_index, torch.tensor(rows), torch.tensor(positions))
    values = torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
    zeros = torch.zeros_like(values)
    return attend(0, zeros, zeros, values).flatten().tolist()


@pytest.mark.parametrize(
    "rule, expected", [("full", 20), ("copy_exit", 20), ("skip", 20), ("share_first", 2)]
)
def test_rounds_do_not_overwrite_each_other(device, rule, expected):
    cache = make(rule, device)
    read(cache, 0, [0], [0], [1], device)
    read(cache, 1, [0], [0], [10], device)
    assert read(cache, 0, [0], [1], [3], device) == [2]
    assert read(cache, 1, [0], [1], [30], device) == [expected]


@pytest.mark.parametrize("rule, expected", [("copy_exit", 6), ("skip", 2), ("share_first", 7)])
def test_a_gap(device, rule, expected):
    cache = make(rule, device)
    assert read(cache, 0, [1, 1], [0, 1], [10, 4], device) == [10, 7]
    assert read(cache, 1, [1], [1], [2], device) == [expected]


def test_full_refuses_a_gap():
    cache = make("full")
    read(cache, 0, [0, 0], [0, 1], [10, 4])
    with pytest.raises(ValueError, match="must have run every round"):
        read(cache, 1, [0], [1], [2])


def test_sequences_at_different_rounds_and_positions(device):
    cache = make("copy_exit", device)
    read(cache, 0, [0, 2, 2], [0, 0, 1], [1, 10, 20], device)
    found = read(cache, torch.tensor([0, 0, 1]), [0, 0, 2], [1, 2, 1], [3, 5, 40], device)
    assert found == pytest.approx([2, 3, 25])


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(
    "rule, expected", [("copy_exit", [3, 25]), ("skip", [3, 40]), ("share_first", [3, 15])]
)
def test_one_token_of_each_sequence(with_gradients, rule, expected):
    cache = make(rule)
    with torch.set_grad_enabled(with_gradients):
        read(cache, 0, [0, 0, 2, 2], [0, 1, 0, 1], [1, 3, 10, 20])
        assert read(cache, torch.tensor([0, 1]), [0, 2], [2, 1], [5, 40]) == pytest.approx(expected)


def test_a_cleared_row_starts_afresh(device):
    cache = make("skip", device)
    read(cache, 1, [0, 1], [0, 0], [torch.nan, 8], device)
    cache.clear(torch.tensor([0]))
    assert read(cache, 1, [0, 1], [1, 1], [2, 2], device) == [2, 5]


@pytest.mark.parametrize("rule, expected", [("copy_exit", 4), ("skip", 2)])
@pytest.mark.parametrize("together", [False, True])
def test_a_position_that_is_written_again_forgets_its_old_token(device, together, rule, expected):
    cache = make(rule, device)
    read(cache, 0, [0], [0], [1], device)
    read(cache, 1, [0], [0], [100], device)
    for positions in [[0, 1]] if together else [[0], [1]]:
        read(cache, 0, [0] * len(positions), positions, [6] * len(positions), device)
    assert read(cache, 1, [0], [1], [2], device) == [expected]


def test_share_first_holds_one_round():
    assert (
        make("share_first", rounds=4).nbytes * 4 == make("skip", rounds=4).nbytes == 2 * 4 * 9 * 4
    )


@pytest.mark.parametrize(
    "round_index, rows, positions, message",
    [
        (2, [0], [0], "rounds=2"),
        (0, [3], [0], "batch=3"),
        (0, [0], [3], "max_tokens=3"),
        (0, [0], [-1], "got -1"),
        (0, [0], [0, 1], r"positions must have shape \[1\]"),
        (0, [1, 0], [0, 0], "sorted"),
        (0, [0, 0], [1, 1], "each once"),
        (torch.tensor([0, 1]), [0, 0], [0, 1], "the same for the tokens of one sequence"),
    ],
)
def test_bad_plans(round_index, rows, positions, message):
    with pytest.raises(ValueError, match=message):
        make("skip").attention(round_index, torch.tensor(rows), torch.tensor(positions))


def test_bad_entries():
    attend = make("skip").attention(0, torch.tensor([0, 1]), torch.tensor([0, 0]))
    good = torch.zeros(2, 1, 1)
    with pytest.raises(ValueError, match="query must have shape"):
        attend(0, good[:1], good, good)
    with pytest.raises(ValueError, match="value must have shape"):
        attend(0, good, good, good[:1])
    with pytest.raises(ValueError, match=r"layer must be in \[0, 1\)"):
        attend(-1, good, good, good)
    with pytest.raises(ValueError, match="rule must be one of"):
        make("shared")
    with pytest.raises(TypeError, match="query must be a tensor"):
        attend(0, None, good, good)
    with pytest.raises(TypeError, match="dtype must be None or one of"):
        make("skip", dtype=torch.int64)


@pytest.mark.parametrize("rule", ["copy_exit", "skip", "share_first"])
@pytest.mark.parametrize("share", [0.6, 1.0])
@pytest.mark.parametrize("stored_before", [0, 50])
def test_more_queries_than_one_mask_covers(device, rule, share, stored_before):
    """Two sequences of 300 and 170 tokens, with grouped keys, of which a share runs round 2."""
    lengths = torch.tensor([300, 170])
    rows, positions = (torch.arange(300) < lengths[:, None]).nonzero().unbind(1)
    goes_on = torch.rand(470) < share
    query = torch.randn(470, 4, 2, dtype=torch.float64, device=device, requires_grad=True)
    entries = torch.randn(2, 2, 470, 2, 2, dtype=torch.float64, device=device, requires_grad=True)
    cache = make(rule, device, max_tokens=300, heads=2, head_dim=2, dtype=torch.float64)
    is_late = positions >= stored_before
    for part in (~is_late, is_late):
        for round_index, own in enumerate([part, part & goes_on]):
            attend = cache.attention(round_index, rows[own], positions[own])
            found = attend(0, query[own], *entries[round_index][:, own])

    is_new = (goes_on & (rule != "share_first")).to(device)[:, None, None]
    key, value = torch.where(is_new, entries[1], entries[0]).repeat_interleave(2, 2)
    seen = (rows[:, None] == rows) & (positions[:, None] >= positions)
    seen &= goes_on | (rule != "skip")
    scores = torch.einsum("qhd,khd->hqk", query[own], key) / 2**0.5
    chances = scores.masked_fill(~seen[own].to(device), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", chances, value)
    torch.testing.assert_close(found, expected)
    grads = [torch.autograd.grad(x.sin().sum(), (query, entries)) for x in (found, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("rule", ["copy_exit", "share_first"])
def test_checkpointed_rounds(rule):
    def gradient(call):
        cache, values = make(rule), torch.tensor([[[1.0]], [[3.0]]], requires_grad=True)

        def run(round_index, positions, x):
            attend = cache.attention(round_index, torch.zeros_like(positions), positions)
            return attend(0, x, x, x)

        first = call(run, 0, torch.tensor([0, 1]), values)
        call(run, 1, torch.tensor([1]), first[1:]).sum().backward()
        return values.grad

    expected = gradient(lambda run, *args: run(*args))
    torch.testing.assert_close(gradient(partial(checkpoint, use_reentrant=False)), expected)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradient(partial(checkpoint, use_reentrant=True))
