"""The adaptive loop with continuous batching: a finished row's slot goes to the next input."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastexit._core.autocast import without_gradients
from fastexit._core.limits import as_size
from fastexit.runtime.arguments import Shapes, as_count, as_rounds, as_sizes, fitting_size
from fastexit.runtime.buckets import Buckets, Input
from fastexit.runtime.layout import Layout, check_like, check_rows, join_rows
from fastexit.runtime.masked import refuse_export
from fastexit.runtime.ranks import Ranks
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
    buckets = Buckets(iter(inputs), as_count("lookahead", lookahead, 0))
    Rounds(step, policy, mix)  # A wrong argument raises here, and not at the first result.
    max_rounds = as_rounds("max_rounds", max_rounds)

    @without_gradients()
    def in_order() -> Iterator[AdaptiveResult]:
        done: dict[int, AdaptiveResult] = {}
        next_number, synced_step = 0, _StepWithRanks(step)
        for bucket in buckets:
            stream = _Stream(Rounds(synced_step, policy, mix), buckets, bucket, batch_size, sizes)
            for number, result in stream.run(max_rounds):
                done[number] = result
                while next_number in done:
                    yield done.pop(next_number)
                    next_number += 1
            if synced_step.ranks.groups:
                synced_step.idle_arguments = stream.empty_batch()
        synced_step.wait_for_others()

    return in_order()


class _StepWithRanks:
    """Once `step` has called a sharded module, an all-reduce precedes each call of it."""

    idle_arguments: tuple[Any, Tensor]

    def __init__(self, step: Step) -> None:
        self._step, self.ranks = step, Ranks(step)

    def __call__(self, state: Any, round_index: Tensor) -> Any:
        self.ranks.any(True, round_index.device)
        with self.ranks:
            return self._step(state, round_index)

    def wait_for_others(self) -> None:
        while self.ranks.groups and self.ranks.any(False, self.idle_arguments[1].device):
            with self.ranks:
                self._step(*self.idle_arguments)


class _Stream:
    """Runs one bucket. Rows are numbered as they arrive, and keep that order in the batch.

    The schedule is kept in lists on the host. The outputs of finished rows wait in a buffer until
    their whole input is done. No row stays longer than `max_rounds`, so the buffer does not grow
    with the stream.
    """

    def __init__(
        self,
        rounds: Rounds,
        buckets: Buckets,
        inputs: Iterator[Input],
        batch_size: int,
        sizes: list[int],
    ) -> None:
        self._rounds, self._inputs = rounds, inputs
        self._state_layout, self._device = buckets.layout, buckets.device
        self._batch_size, self._sizes = batch_size, sizes
        self._memory_layout: Layout | None = None
        self._latest: list[Tensor] = []  # The last input that was read, and its memory.
        self._ends: deque[int] = deque()  # The number after each waiting input's last row.
        self._numbers: deque[int] = deque()  # Each one's position in the whole stream.
        self._admitted = self._yielded = self._buffered = 0
        self._buffer: list[Tensor] = []
        # By the number of a finished row: its position in the buffer, and its exit index.
        self._positions: dict[int, int] = {}
        self._exits: dict[int, int] = {}

    def run(self, max_rounds: int) -> Iterator[tuple[int, AdaptiveResult]]:
        rounds, last = self._rounds, max_rounds - 1
        first = join_rows(self._take(self._batch_size) or [self._latest])
        assert self._memory_layout is not None
        rounds.set_layouts(self._state_layout, self._memory_layout)
        # The number and the round index of each live row. Idle rows come after them.
        live, depths = list(range(self._admitted)), [0] * self._admitted
        sources = self._indices(self._padded(live))
        rounds.replace([x.index_select(0, sources) for x in first])
        del first
        while self._ends:
            round_index = self._indices(self._padded(depths))
            size, is_last = round_index.shape[0], last in depths[:1] and round_index == last
            stop = rounds.run(size, round_index, is_last)
            assert stop is not None
            stops = stop.tolist()[: len(live)]
            if live and True not in stops:
                depths = [depth + 1 for depth in depths]
                continue
            done = [slot for slot, stopped in enumerate(stops) if stopped]
            kept = [slot for slot, stopped in enumerate(stops) if not stopped]
            outputs = rounds.checked_outputs(size, self._device, rounds.mixture + self._latest)
            self._store(outputs, done, live, depths)
            arrived = self._refill(outputs, kept)
            del outputs  # Or the old batch would outlive the next round.
            live = [*(live[slot] for slot in kept), *arrived]
            depths = [depths[slot] + 1 for slot in kept] + [0] * len(arrived)
            yield from self._release(live[0] if live else self._admitted)

    def empty_batch(self) -> tuple[Any, Tensor]:
        """A state and a round index without rows."""
        layout = self._state_layout
        return layout.build([x[:0] for x in self._latest[: layout.count]]), self._indices([])

    def _indices(self, values: list[int]) -> Tensor:
        if not values:
            return torch.empty(0, dtype=torch.int64, device=self._device)
        # `torch.tensor` takes three times as long.
        return torch.frombuffer(array("q", values), dtype=torch.int64).to(self._device)

    def _padded(self, values: list[int]) -> list[int]:
        """An idle row is a copy of the first."""
        if not (self._sizes and values):
            return values
        return values + values[:1] * (fitting_size(self._sizes, len(values)) - len(values))

    def _refill(self, outputs: list[Tensor], kept: list[int]) -> range:
        """Makes the next batch from the `kept` slots and new rows. Returns the latter's numbers."""
        rounds, start, size = self._rounds, self._admitted, outputs[0].shape[0]
        memory = rounds.memory_tensors()
        check_rows("the policy's memory", memory, size, self._device)
        check_like("the policy's memory", memory, self._latest[self._state_layout.count :])
        batch, pieces = outputs + memory, self._take(self._batch_size - len(kept))
        for piece in pieces if rounds.mixture else ():
            piece[:0] = [x.new_zeros(piece[0].shape[0], *x.shape[1:]) for x in rounds.mixture]
        if count := self._admitted - start:
            batch = join_rows([batch, *pieces])
        sources = self._indices(self._padded([*kept, *range(size, size + count)]))
        rounds.replace([x.index_select(0, sources) for x in batch])
        return range(start, self._admitted)

    def _take(self, rows: int) -> list[list[Tensor]]:
        """Admits up to `rows` new rows, and returns their states and memories in pieces."""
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
            piece = [tensor[first : first + taken] for tensor in self._latest]
            # The iterator may write its next input over this one.
            pieces.append([tensor.clone() for tensor in piece] if rows else piece)
        return pieces

    def _read_input(self) -> bool:
        for number, rows, tensors in self._inputs:
            memory = self._rounds.policy.start(rows, self._device)
            if self._memory_layout is None:
                self._memory_layout = Layout("the policy's memory", memory)
            remembered = self._memory_layout.tensors(memory)
            check_rows("the policy's memory", remembered, rows, self._device)
            self._numbers.append(number)
            self._latest = tensors + remembered
            self._ends.append(self._admitted + rows)
            return True
        return False

    def _store(
        self, outputs: list[Tensor], done: list[int], live: list[int], depths: list[int]
    ) -> None:
        """Appends the rows in the slots `done` to the buffer."""
        if not self._buffer or self._buffered + len(done) > self._buffer[0].shape[0]:
            self._make_room(outputs)
        start, slots = self._buffered, self._indices(done)
        self._buffered += len(done)
        for x, buffer in zip(outputs, self._buffer, strict=True):
            torch.index_select(x, 0, slots, out=buffer[start : self._buffered])
        for position, slot in enumerate(done, start):
            self._positions[live[slot]], self._exits[live[slot]] = position, depths[slot]

    def _make_room(self, outputs: list[Tensor]) -> None:
        """Moves the rows that still wait to the start of a new buffer."""
        old, capacity = self._buffer, 2 * (self._admitted - self._yielded)
        with _writable_in_any_mode():
            self._buffer = [like.new_empty(capacity, *like.shape[1:]) for like in outputs]
        waiting, self._buffered = self._indices([*self._positions.values()]), len(self._positions)
        for x, buffer in zip(old, self._buffer, strict=False):
            torch.index_select(x, 0, waiting, out=buffer[: self._buffered])
        self._positions = {number: position for position, number in enumerate(self._positions)}

    def _release(self, oldest_live: int) -> Iterator[tuple[int, AdaptiveResult]]:
        while self._ends and self._ends[0] <= oldest_live:
            own = range(self._yielded, self._ends.popleft())
            positions = self._indices([*map(self._positions.pop, own)])
            index = self._indices([*map(self._exits.pop, own)])
            outputs = [buffer.index_select(0, positions) for buffer in self._buffer]
            self._yielded = own.stop
            yield self._numbers.popleft(), self._rounds.result(outputs, index)
