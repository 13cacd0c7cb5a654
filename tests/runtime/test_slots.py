"""`TrainingSlots`: halting inside training."""

from collections import Counter
from itertools import islice

import fastexit as fx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.ranks import run_on_ranks


def examples(wanted, sizes):
    """Each has a name, the number of rounds after which its gate opens, and a count of rounds."""
    wanted = torch.as_tensor(wanted)
    whole = torch.arange(len(wanted)), wanted, torch.zeros(len(wanted), device=wanted.device)
    parts = zip(*(x.to(wanted.device).split(sizes) for x in whole), strict=True)
    return [dict(zip(("name", "wanted", "count"), part, strict=True)) for part in parts]


def run(slots, steps=None):
    """The names in each step's batch."""
    seen = []
    for rows, round_index in islice(slots, steps):
        assert round_index.dtype is torch.int64 and rows["count"].equal(round_index.float())
        seen.append(rows["name"].tolist())
        count = rows["count"] + 1
        slots.advance(rows | {"count": count}, logits=count - rows["wanted"] + 0.5)
    return seen


def rounds_run(seen):
    counts = Counter(name for names in seen for name in names)
    return [counts[name] for name in range(len(counts))]


def test_a_new_example_takes_the_slot_of_the_row_that_halted(device):
    wanted = torch.tensor([3, 1, 9, 1, 2], device=device)
    slots = fx.TrainingSlots(examples(wanted, [1, 0, 4]), 3, max_rounds=4, exploration=0)
    assert run(slots) == [[0, 1, 2], [0, 3, 2], [0, 4, 2], [4, 2]]


@pytest.mark.parametrize("seed", range(8))
def test_every_example_runs_once_for_its_own_rounds(seed):
    def reusing_one_buffer():
        buffers = examples([0] * 8, 8)[0]
        for batch in examples(wanted, sizes):
            yield {key: buffers[key][: len(x)].copy_(x) for key, x in batch.items()}

    torch.manual_seed(seed)
    sizes, (batch_size, max_rounds) = torch.randint(8, (9,)).tolist(), torch.randint(1, 9, (2,))
    wanted = torch.randint(1, 9, (sum(sizes),))
    seen = run(fx.TrainingSlots(reusing_one_buffer(), int(batch_size), int(max_rounds), 0))
    assert rounds_run(seen) == wanted.clamp(max=max_rounds).tolist()
    last_arrival = next(k for k, names in enumerate(seen) if len(wanted) - 1 in names)
    assert all(len(names) == batch_size for names in seen[:last_arrival])


def test_exploration_holds_rows_back_by_a_new_draw_in_each_step():
    def depths(exploration, max_rounds=4):
        generator, batches = torch.Generator().manual_seed(0), examples([1] * 6000, 1000)
        return rounds_run(run(fx.TrainingSlots(batches, 2000, max_rounds, exploration, generator)))

    # A row that wants to halt goes on after round r with chance 0.5 * (4 - r) / 3.
    shares = torch.tensor(depths(0.5)).bincount()[1:] / 6000
    assert_close(shares, torch.tensor([1 / 2, 1 / 3, 5 / 36, 1 / 36]), atol=0.02, rtol=0)
    assert depths(0.5) == depths(0.5) and set(depths(1, max_rounds=1)) == {1}


def test_a_loop_resumes_and_then_starts_the_next_epoch():
    slots = fx.TrainingSlots(examples([2, 1, 3, 1], 2), 2, exploration=0)
    whole, first = run(slots), run(slots, 2)
    next(iter(slots))  # As a loop that breaks before it trains.
    assert len(whole) == 4 and first + run(slots) == whole


@pytest.mark.parametrize("batches", [[], examples([], [0, 0])])
def test_no_examples(batches):
    assert run(fx.TrainingSlots(batches, 2)) == []


def test_rows_are_detached_and_widened():
    slots, seen = fx.TrainingSlots([torch.ones(3)], 3, 2, 0), []
    for rows, _ in slots:
        assert rows.dtype is torch.float32 and not rows.requires_grad
        new_rows = rows.requires_grad_().bfloat16() * 2
        seen.append(slots.advance(new_rows, probs=torch.tensor([0.5, 0.0, 0.6])[: len(rows)]))
    assert [halted.tolist() for halted in seen] == [[False, False, True], [True, True]]


def test_advance_must_come_once_a_step():
    slots = fx.TrainingSlots([torch.ones(2)], 2)
    with pytest.raises(RuntimeError, match="once for each batch"):
        slots.advance(torch.ones(2), logits=torch.ones(2))
    with pytest.raises(RuntimeError, match=r"call slots\.advance"):
        list(slots)
    rows, _ = next(iter(slots))
    slots.advance(rows, logits=-rows)
    with pytest.raises(RuntimeError, match="once for each batch"):
        slots.advance(rows, logits=-rows)


def test_a_forgotten_advance_is_noticed_when_each_step_starts_a_new_loop():
    slots = fx.TrainingSlots([torch.ones(2)], 2)
    for step in range(3):
        rows, round_index = next(iter(slots))
        assert round_index.tolist() == [step, step]
        slots.advance(rows, logits=-rows)
    next(iter(slots))
    next(iter(slots))  # As a loop that resumes after a break.
    with pytest.raises(RuntimeError, match=r"call slots\.advance"):
        next(iter(slots))
    assert next(iter(slots))[1].tolist() == [3, 3]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"new_rows": torch.ones(1, 3)}, ValueError, r"new_rows must have shape \[2, ...\]"),
        ({"new_rows": torch.ones(2, 4)}, ValueError, r"new_rows must keep.*\[3\], got.*\[4\]"),
        ({"new_rows": torch.ones(2, 3).double()}, ValueError, "keep its dtype"),
        ({"new_rows": (torch.ones(2, 3),)}, ValueError, "keep its structure"),
        ({"logits": torch.ones(2, 1)}, ValueError, r"logits must.*shape \[2\], got \[2, 1\]"),
        ({"logits": torch.ones(2).bool()}, TypeError, "logits must have one of the dtypes"),
        ({"logits": torch.tensor([1, torch.nan])}, ValueError, r"logits must not be NaN.*at \[1\]"),
        ({"logits": None, "probs": torch.full((2,), torch.nan)}, ValueError, "probs must not be"),
        ({"logits": None}, TypeError, "exactly one of"),
        ({"logits": None, "probs": torch.full((2,), 3.0)}, ValueError, "pass them as logits="),
    ],
)
def test_a_wrong_advance_changes_nothing(change, error, message):
    slots = fx.TrainingSlots([torch.ones(2, 3)], 2, exploration=0)
    for rows, _ in slots:
        right = {"new_rows": rows, "logits": torch.ones(2)}
        with pytest.raises(error, match=message):
            slots.advance(**right | change)
        assert slots.advance(**right).tolist() == [True, True]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"examples": torch.ones(3)}, TypeError, "iterable of batches"),
        ({"examples": [torch.ones(1, 2), torch.ones(1, 3)]}, ValueError, "the shape of a row"),
        ({"examples": [(torch.ones(1), torch.ones(2))]}, ValueError, "one row for each row"),
        ({"examples": [(torch.ones(1), "text")]}, TypeError, "holds a str"),
        ({"examples": [torch.ones(1, requires_grad=True)]}, ValueError, "require gradients"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"max_rounds": 10**9}, ValueError, "at most 65536"),
        ({"exploration": 2}, ValueError, "exploration"),
        ({"generator": 0}, TypeError, "torch.Generator"),
        ({"group": True}, TypeError, "process group"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        next(iter(fx.TrainingSlots(**{"examples": [torch.ones(3)], "batch_size": 2} | change)))


def train_with_ddp(rank, counts):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    optimizer, sizes = torch.optim.Adam(model.parameters()), []
    slots = fx.TrainingSlots([torch.rand(counts[rank], 1) + rank], 2, max_rounds=2, exploration=0)
    for _ in range(2):
        for rows, _ in slots:
            logits = model(rows)[:, 0] - 9
            optimizer.zero_grad()
            (logits.square().mean() + fx.losses.halt_loss(logits > 0, logits=logits)).backward()
            optimizer.step()
            slots.advance(rows, logits=logits)
            sizes.append(len(rows))
    return sizes, [weight.detach() for weight in model.parameters()]


@pytest.mark.parametrize("few, sizes", [(1, [1, 1, 0, 0]), (0, [0, 0, 0, 0])])
def test_ranks_that_run_out_at_different_steps_keep_the_same_weights(few, sizes):
    first, second = run_on_ranks(train_with_ddp, (few, 3))
    assert (first[0], second[0]) == (sizes * 2, [2, 2, 1, 1] * 2)
    assert_close(first[1], second[1], atol=0, rtol=0)


def start_without_a_batch(rank):
    with pytest.raises(ValueError) as raised:
        next(iter(fx.TrainingSlots([torch.ones(1)] * rank, 2)))
    return str(raised.value)


def test_a_rank_without_any_batch_is_named_on_every_rank():
    assert all("rank 0 of the group" in text for text in run_on_ranks(start_without_a_batch))


def test_a_data_loader_serves_every_epoch_and_an_iterator_one():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*torch.ones(2, 5)), 3)

    def epoch(slots):
        return sum(int(slots.advance((x, y), logits=x).sum()) for (x, y), _ in slots)

    slots, once = (fx.TrainingSlots(x, 2, exploration=0) for x in (loader, iter(loader)))
    assert [epoch(slots), epoch(slots), epoch(once)] == [5, 5, 5]
    with pytest.raises(RuntimeError, match="is used up"):
        epoch(once)
    with pytest.raises(TypeError, match="iterable of batches"):
        fx.TrainingSlots((torch.ones(6, 2), torch.ones(6, 2)), 2)
