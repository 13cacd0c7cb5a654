"""`stream_adaptive` against `run_adaptive` on each input."""

from functools import partial
from itertools import islice, repeat

import fastexit as fx
import pytest
import torch
from fastexit import policies
from torch.testing import assert_close

from tests.runtime.toy import POLICIES, ROUNDS, Toy, countdown, make_state

BELOW_ONE = policies.EntropyBelow(1)


def hidden(state):
    return state["hidden"]


@pytest.mark.parametrize("shapes", ["compact", "masked", [2, 4]], ids=str)
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_equals_run_adaptive(device, policy, shapes):
    model = Toy().to(device)
    inputs = [make_state(rows, device) for rows in (0, 3, 1, 30, 0, 0, 2, 9, 1, 0)]
    mix = hidden if isinstance(policy, policies.Act) else None
    runs = list(fx.stream_adaptive(model, inputs, policy, ROUNDS, mix, batch_size=8, shapes=shapes))
    assert model.sizes == sorted(model.sizes, reverse=True) and model.sizes[0] == 8
    if shapes == "compact":
        assert sum(model.sizes) == sum(int((run.index + 1).sum()) for run in runs)
    else:
        assert set(model.sizes) <= ({8} if shapes == "masked" else {2, 4, 8})
    for run, state in zip(runs, inputs, strict=True):
        expected = fx.run_adaptive(model, state, policy, ROUNDS, mix)
        assert_close(vars(run), vars(expected), atol=1e-6, rtol=1e-6)
        assert not hidden(run.state).requires_grad


def test_rows_are_at_their_own_rounds(device):
    def step(state, round_index):
        seen.append(round_index.tolist())
        return countdown(state, round_index)

    seen, inputs = [], torch.tensor([2, 0, 0, 1], device=device).split(1)
    runs = fx.stream_adaptive(step, inputs, BELOW_ONE, 3, batch_size=2)
    assert [run.index.item() for run in runs] == [2, 0, 0, 1]
    assert seen == [[0, 0], [1, 0], [2, 0], [1]]


@pytest.mark.parametrize("shapes", ["compact", "masked"])
@pytest.mark.parametrize("form", ["plain", "strided", "negated"])
def test_random_streams(device, form, shapes):
    forms = {
        "plain": torch.clone,
        "strided": lambda x: x.repeat_interleave(2)[::2],
        "negated": lambda x: torch._neg_view(-x),
    }
    for _ in range(5):
        batch_size, rounds = torch.randint(1, 7, (2,)).tolist()
        exits = [
            torch.randint(7, (rows,), device=device) for rows in torch.randint(6, (8,)).tolist()
        ]
        inputs = map(forms[form], exits)
        runs = fx.stream_adaptive(
            countdown, inputs, BELOW_ONE, rounds, batch_size=batch_size, shapes=shapes
        )
        for run, wanted in zip(runs, exits, strict=True):
            assert run.state.equal(wanted) and run.index.equal(wanted.clamp(max=rounds - 1))


def test_a_step_may_change_its_round_index():
    def step(state, round_index):
        round_index += 1
        return countdown(state, round_index)

    (run,) = fx.stream_adaptive(step, [torch.tensor([1, 2, 5])], BELOW_ONE, 6, batch_size=2)
    assert run.index.tolist() == [0, 1, 4]


def test_idle_rows_stay_within_max_rounds():
    def step(state, round_index):
        assert round_index.min() >= 0 and round_index.max() < 3
        return countdown(state, round_index)

    inputs = [torch.tensor([9, 1, 0, 9, 9])]
    (run,) = fx.stream_adaptive(step, inputs, BELOW_ONE, 3, batch_size=3, shapes="masked")
    assert run.index.tolist() == [2, 1, 0, 2, 2]


@pytest.mark.parametrize("sizes", [[], [0, 0], [2]])
@pytest.mark.parametrize("shapes", ["compact", "masked"])
def test_fewer_rows_than_a_batch(sizes, shapes):
    inputs = [torch.arange(size) for size in sizes]
    runs = fx.stream_adaptive(countdown, inputs, BELOW_ONE, 3, batch_size=4, shapes=shapes)
    assert [run.index.tolist() for run in runs] == [x.tolist() for x in inputs]


def test_an_endless_stream_is_read_as_needed_in_bounded_memory():
    read = []
    inputs = (read.append(1) or x for x in repeat(torch.tensor([0, 3, 1])))
    runs = fx.stream_adaptive(countdown, inputs, BELOW_ONE, 4, batch_size=4)
    with torch.profiler.profile(profile_memory=True) as profile:
        for run in islice(runs, 400):
            assert run.index.tolist() == [0, 3, 1] and torch.is_grad_enabled()
    assert len(read) < 405
    # The rows that went through take 9,600 bytes.
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 3000


def test_an_iterator_that_reuses_its_buffer():
    def inputs():
        buffer = torch.zeros(2, dtype=torch.int64)
        for index in (2, 0, 1, 3, 0):
            yield buffer.fill_(index)

    runs = fx.stream_adaptive(countdown, inputs(), BELOW_ONE, 4, batch_size=5)
    assert [run.state.tolist() for run in runs] == [[k, k] for k in (2, 0, 1, 3, 0)]


class Custom:
    """Decides as BELOW_ONE does, into one buffer."""

    needs = frozenset({"entropy"})

    def __init__(self, start=lambda rows: (), update=lambda memory: memory):
        self._start, self._update, self._stop = start, update, torch.empty(2, dtype=torch.bool)

    def start(self, rows, device=None):
        return self._start(rows)

    def step(self, memory, signals, round_index):
        stop = self._stop[: len(signals.entropy)]
        return self._update(memory), torch.lt(signals.entropy, 1, out=stop)


def test_inputs_that_come_from_a_loop_with_the_same_policy():
    policy, exits = Custom(), torch.tensor([[0, 3], [2, 1], [1, 0], [3, 2]])
    inputs = (fx.run_adaptive(countdown, x, policy, 8).state for x in exits)
    runs = fx.stream_adaptive(countdown, inputs, policy, 8, batch_size=2)
    assert [run.index.tolist() for run in runs] == exits.tolist()


@pytest.mark.parametrize(
    "policy", [Custom(lambda rows: torch.ones(2)), Custom(torch.ones, torch.Tensor.double)]
)
def test_a_wrong_memory_is_named(policy):
    with pytest.raises(ValueError, match="tensor 0 of the policy's memory"):
        list(fx.stream_adaptive(countdown, [torch.arange(5)], policy, 8, batch_size=2))


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_a_mode_that_ends_after_the_first_result(mode):
    inputs = torch.tensor([0, 3, 2, 1, 0, 2, 3, 1, 1]).half().split([1, 2, 2, 2, 2])
    runs = fx.stream_adaptive(countdown, inputs, BELOW_ONE, 65536, batch_size=4, shapes="masked")
    with mode():
        first = next(runs)
    assert [run.index.tolist() for run in (first, *runs)] == [x.tolist() for x in inputs]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"inputs": torch.ones(3)}, TypeError, "iterable of states"),
        ({"inputs": [torch.ones(3), torch.ones(3).double()]}, ValueError, "keep its dtype"),
        ({"inputs": [torch.ones(3), (torch.ones(3),)]}, ValueError, "keep its structure"),
        ({"step": lambda s, k: countdown(s.double(), k)}, ValueError, "keep its dtype"),
        ({"max_rounds": 10**9}, ValueError, "at most 65536"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 10**12, "shapes": "masked"}, ValueError, "batch_size.* most 16777216"),
        ({"batch_size": 10**12, "shapes": [2]}, ValueError, "batch_size.* most 16777216"),
        ({"shapes": [10**12]}, ValueError, "shapes must be at most 16777216"),
        ({"shapes": range(1, 10**12)}, ValueError, "number of sizes.* most 16777216"),
        ({"lookahead": -1}, ValueError, "lookahead"),
        ({"inputs": [torch.ones(3), torch.ones(3, 1)]}, ValueError, "number of axes"),
        ({"shapes": [4]}, ValueError, "not exceed batch_size"),
    ],
)
def test_bad_arguments(change, error, message):
    args = {"step": countdown, "inputs": [torch.ones(3)], "max_rounds": 4, "batch_size": 2}
    with pytest.raises(error, match=message):
        list(fx.stream_adaptive(policy=BELOW_ONE, **args | change))


def sequences(lengths):
    """Each token of a row holds the row's exit index."""
    return [torch.randint(4, (rows, 1)).repeat(1, length) for rows, length in lengths]


@pytest.mark.parametrize("shapes", ["compact", "masked"])
@pytest.mark.parametrize("lookahead", [0, 5, None])
def test_sequences_of_different_lengths(device, shapes, lookahead):
    def step(state, round_index):
        gates = (state[:, 0] == round_index).float()
        return state, fx.Signals(gate_probs=gates)

    def reusing_one_buffer():
        for x in inputs:
            yield buffer[: len(x), : x.shape[1]].copy_(x)

    inputs = sequences((torch.randint(4, (60, 2)) + torch.tensor([0, 1])).tolist())
    buffer, options = torch.zeros(4, 5, device=device), {"shapes": shapes, "lookahead": lookahead}
    runs = fx.stream_adaptive(
        step, reusing_one_buffer(), policies.Act(), 4, torch.clone, batch_size=4, **options
    )
    for run, x in zip(runs, inputs, strict=True):
        assert run.index.tolist() == x[:, 0].tolist()
        assert run.state.cpu().equal(x.float()) and run.mixed.equal(run.state)


def test_lengths_that_take_turns_still_fill_the_batch():
    def step(state, round_index):
        sizes.append(len(state))
        return state, countdown(state[:, 0], round_index)[1]

    sizes, inputs = [], sequences((1, 1 + k % 3) for k in range(300))
    assert len(list(fx.stream_adaptive(step, inputs, BELOW_ONE, 4, batch_size=8))) == 300
    assert sum(sizes) == sum(int(x[0, 0]) + 1 for x in inputs) and sum(sizes) / len(sizes) > 6


@pytest.mark.parametrize("rows", [0, 1])
def test_a_rare_length_waits_no_longer_than_the_lookahead(rows):
    def step(state, round_index):
        return state, countdown(state[:, 0], round_index)[1]

    def inputs():
        for number in range(200):
            read.append(number)
            yield torch.zeros(rows, 1 + (number == 3))

    read = []
    runs = fx.stream_adaptive(step, inputs(), BELOW_ONE, 4, batch_size=2, lookahead=10)
    assert len(list(islice(runs, 4))) == 4 and len(read) <= 3 + 2 * 10


def test_a_huge_batch_size_is_fine_where_nothing_is_padded_to_it():
    (run,) = fx.stream_adaptive(countdown, [torch.arange(3)], BELOW_ONE, 4, batch_size=10**12)
    assert run.index.tolist() == [0, 1, 2]
