"""The adaptive loop over a stream of inputs: a finished row's place goes to the next input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.limits import as_size
from fastexit.ops.retire_rows import RowMover
from fastexit.runtime.arguments import Shapes, as_count, as_rounds, as_sizes, fitting_size
from fastexit.runtime.lanes import Input, Lanes
from fastexit.runtime.layout import Layout, check_rows
from fastexit.runtime.masked import refuse_export
from fastexit.runtime.rounds import AdaptiveResult, Mix, Rounds, Step

LOOKAHEAD_BATCHES = 16
# The caller may leave inference mode between two results.
_writable_in_any_mode = partial(torch.inference_mode, False)


def stream_adaptive(
    step: Step,
    inputs: Iterable[Any],
    policy: object,
    max_rounds: int,
    mix: Mix | None = None,
    *,
    batch_size: int,
    shapes: Shapes = "compact",
    lookahead: int | None = None,
) -> Iterator[AdaptiveResult]:
    """Yields what `run_adaptive` gives for each state of `inputs`, in order, without gradients.

    `step` gets `batch_size` rows for as long as the inputs last, whatever their own sizes. The rows
    are at different rounds, so its `round_index` is an int64 tensor [rows]. Each input must have
    the structure, dtypes and row shapes that `step` returns. `shapes` says how the batch shrinks at
    the end: "masked" keeps it at `batch_size`.

    Inputs may differ in their row shapes, as sequences do in length. Those of one shape share a
    batch, and the others wait. `lookahead` is how many rows may be read past a waiting input: by
    default 16 batches. Memory holds up to twice as many.

    >>> from fastexit import Signals, policies
    >>> def halve(x, round_index):
    ...     return x / 2, Signals(entropy=x / 2)
    >>> inputs = [torch.tensor([1.0, 64.0]), torch.tensor([3.0])]
    >>> runs = stream_adaptive(halve, inputs, policies.EntropyBelow(1), 4, batch_size=2)
    >>> [run.index.tolist() for run in runs]
    [[0, 3], [1]]
    """
    refuse_export("stream_adaptive")
    if torch.compiler.is_dynamo_compiling():  # The batch changes with the data in every round.
        results = torch.compiler.disable(stream_adaptive)(
            step,
            inputs,
            policy,
            max_rounds,
            mix,
            batch_size=batch_size,
            shapes=shapes,
            lookahead=lookahead,
        )
        return iter(torch.compiler.disable(partial(next, results, None)), None)
    if isinstance(inputs, (Tensor, dict)) or not isinstance(inputs, Iterable):
        raise TypeError(
            "inputs must be an iterable of states, such as [state] or a DataLoader, "
            f"got a {type(inputs).__name__}"
        )
    batch_size, sizes = as_count("batch_size", batch_size), as_sizes(shapes)
    if sizes and sizes[-1] > batch_size:
        raise ValueError(f"shapes must not exceed batch_size, {batch_size}, got {sizes[-1]}")
    if shapes != "compact":
        sizes.append(as_size("batch_size", batch_size))  # Only then is a batch padded to it.
    if lookahead is None:
        lookahead = LOOKAHEAD_BATCHES * batch_size
    lanes = Lanes(iter(inputs), as_count("lookahead", lookahead, 0))
    Rounds(step, policy, mix)  # A wrong argument raises here, and not at the first result.

    def stream_of(lane: Iterator[Input]) -> _Stream:
        return _Stream(Rounds(step, policy, mix), lanes, lane, batch_size, sizes)

    return _in_order(lanes, stream_of, as_rounds("max_rounds", max_rounds))


@torch.no_grad()
def _in_order(
    lanes: Lanes, stream_of: Callable[[Iterator[Input]], "_Stream"], max_rounds: int
) -> Iterator[AdaptiveResult]:
    done: dict[int, AdaptiveResult] = {}
    due = 0
    for lane in lanes:
        for number, result in stream_of(lane).run(max_rounds):
            done[number] = result
            while due in done:
                yield done.pop(due)
                due += 1


class _Stream:
    """Runs one lane. Rows are numbered as they arrive, and keep that order in the batch.

    Results wait in a window of those numbers until their whole input is done. No row stays longer
    than `max_rounds`, so the window does not grow with the stream.
    """

    def __init__(
        self,
        rounds: Rounds,
        lanes: Lanes,
        inputs: Iterator[Input],
        batch_size: int,
        sizes: list[int],
    ) -> None:
        self._rounds, self._inputs = rounds, inputs
        self._state_layout, self._device = lanes.layout, lanes.device
        self._batch_size, self._sizes = batch_size, sizes
        self._layouts: tuple[Layout, Layout] | None = None
        self._latest: list[Tensor] = []  # The last input that was read, and its memory.
        self._ends: deque[int] = deque()  # The number after each waiting input's last row.
        self._numbers: deque[int] = deque()  # Each one's place in the whole stream.
        self._admitted = self._yielded = self._window_start = 0
        self._window: list[Tensor] = []

    def run(self, max_rounds: int) -> Iterator[tuple[int, AdaptiveResult]]:
        rounds = self._rounds
        inputs, offset = self._take(self._batch_size)
        assert self._layouts is not None
        live = list(range(self._admitted))
        size = self._size_for(len(live))
        with _writable_in_any_mode():
            places = torch.arange(size, device=self._device)
            slots = torch.where(places < len(live), places, -1)
        first = [tensor[offset : offset + len(live)][slots] for tensor in inputs]
        state_layout, memory_layout = self._layouts
        rounds.state = state_layout.build(first[: state_layout.count])
        rounds.memory = memory_layout.build(first[state_layout.count :])
        rounds.settle(state_layout, memory_layout)
        rounds.own_memory()
        round_index = torch.zeros_like(slots)
        # (the round that is their last, the number after them) for rows that came in together.
        deadlines = deque([(max_rounds - 1, self._admitted)])

        for now in count():
            while len(deadlines) > 1 and deadlines[0][1] <= live[0]:
                deadlines.popleft()
            is_last = deadlines[0][0] <= now and round_index == max_rounds - 1
            stop = rounds.run(size, round_index, is_last)
            assert stop is not None
            round_index = round_index + 1
            going = [row for row, stops in zip(live, stop.tolist(), strict=False) if not stops]
            if len(going) < len(live) or not live:
                round_index, arrived = self._refill(stop, round_index, slots, len(going))
                live, size = [*going, *arrived], self._size_for(len(going) + len(arrived))
                if arrived:
                    deadlines.append((now + max_rounds, self._admitted))
                yield from self._release(live[0] if live else self._admitted)
                if not self._ends:
                    return
            if len(live) < size and now + 1 >= max_rounds:  # Idle rows outlast the last round.
                round_index = round_index.clamp(max=max_rounds - 1)

    def _refill(
        self, stop: Tensor, rounds_run: Tensor, slots: Tensor, kept: int
    ) -> tuple[Tensor, range]:
        """Retires the rows that stop and admits others. Returns each row's next round index, and
        the new rows' numbers."""
        assert self._layouts is not None
        rounds, start, rows = self._rounds, self._admitted, stop.shape[0]
        outputs = [rounds_run, *rounds.outputs()]
        self._make_room(outputs, slots)
        stop = stop.clone()  # The iterator may run the same policy, which may reuse its buffer.
        inputs, offset = self._take(self._batch_size - kept)
        arrived = range(start, self._admitted)
        live, size = outputs + rounds.remembered(), self._size_for(kept + len(arrived))
        fresh = inputs, offset, len(arrived), start - self._window_start
        try:
            round_index, *batch = self._mover(live, stop, size, 0, *fresh)
        except ValueError:  # Said again in the caller's terms.
            rounds.check_state(rows, self._device, rounds.mixture + inputs)
            rounds.check_memory(rows, self._device, inputs[self._layouts[0].count :])
            raise
        rounds.replace(batch)
        return round_index, arrived

    def _size_for(self, rows: int) -> int:
        return fitting_size(self._sizes, rows) if self._sizes and rows else rows

    def _take(self, rows: int) -> tuple[list[Tensor], int]:
        """Admits up to `rows` new rows. Returns tensors that hold them, and where they start."""
        pieces: list[list[Tensor]] = []
        while rows:
            left = self._ends[-1] - self._admitted if self._ends else 0
            if not left:
                if not self._read_input():
                    break
                continue
            taken, first = min(rows, left), self._latest[0].shape[0] - left
            self._admitted += taken
            rows -= taken
            if not rows and not pieces:
                return self._latest, first
            piece = [tensor[first : first + taken] for tensor in self._latest]
            # The iterator may write its next input over this one.
            pieces.append([tensor.clone() for tensor in piece] if rows else piece)
        if len(pieces) < 2:
            return pieces[0] if pieces else self._latest, 0
        with without_autocast(pieces[0][0]):
            return [torch.cat(parts) for parts in zip(*pieces, strict=True)], 0

    def _read_input(self) -> bool:
        for number, rows, tensors in self._inputs:
            memory = self._rounds.policy.start(rows, self._device)
            if self._layouts is None:
                self._layouts = self._state_layout, Layout("the policy's memory", memory)
            remembered = self._layouts[1].tensors(memory)
            check_rows("the policy's memory", remembered, rows, self._device)
            self._numbers.append(number)
            self._latest = tensors + remembered
            self._ends.append(self._admitted + rows)
            return True
        return False

    def _make_room(self, outputs: list[Tensor], slots: Tensor) -> None:
        """Moves the window on when it lacks a place for an admitted row."""
        old, shift = self._window, self._yielded - self._window_start
        if old and self._admitted - self._window_start <= old[0].shape[0]:
            return
        self._rounds.check_state(len(outputs[0]), self._device, ())
        capacity = 2 * (self._admitted - self._yielded)
        with _writable_in_any_mode():
            self._window = [like.new_empty(capacity, *like.shape[1:]) for like in old or outputs]
        for new, results in zip(self._window, old, strict=False):
            new[: results.shape[0] - shift] = results[shift:]
        self._mover = RowMover(self._window, slots, None)
        slots -= shift  # Idle rows stay negative.
        self._window_start = self._yielded

    def _release(self, oldest_live: int) -> Iterator[tuple[int, AdaptiveResult]]:
        while self._ends and self._ends[0] <= oldest_live:
            start, self._yielded = self._yielded, self._ends.popleft()
            own = slice(start - self._window_start, self._yielded - self._window_start)
            outputs = [results[own].clone() for results in self._window[1:]]
            yield self._numbers.popleft(), self._rounds.result(outputs, self._window[0][own] - 1)
