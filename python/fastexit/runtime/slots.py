"""Halting inside training, as in HRM and TRM (arXiv 2506.21734 and 2510.04871)."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.checks import as_float, check_device, check_generator, check_group, check_values
from fastexit._core.gates import check_gate_values
from fastexit.losses.halting import parse_halt_gate
from fastexit.runtime.arguments import as_count, as_rounds
from fastexit.runtime.layout import Layout, check_like, check_rows, count_rows, join_rows
from fastexit.runtime.ranks import any_rank


class TrainingSlots:
    """A batch whose rows run one round for each optimizer step, and are replaced when they halt.

    Iterating gives `(rows, round_index)`: a pytree like the examples, and an int64 tensor [rows].
    Run one round on it, update the weights, and call `advance`. Every example is used once. When
    they run out the batch shrinks, and the loop ends once the last has halted. After a finished
    loop, the next iterates over `examples` again.

    A loop that was left early resumes where it was, with the same batch if `advance` did not follow
    it. A batch is repeated only once: asking for it a third time is a `RuntimeError`.

    Args:
        examples: Pytrees of tensors with rows first, in batches of any size. Each holds all that
            differs by row: the start state, the inputs and the labels.
        max_rounds: A row halts after so many rounds, whatever its gate says.
        exploration: In each step, with this chance, a row may not halt before it has run a number
            of rounds that is sampled uniformly from 2 to `max_rounds`. The model then also trains
            on later rounds.
        generator: The source of those random numbers.
        group: Once torch.distributed is initialized, the ranks of this group (by default, of the
            world) take equally many steps. One that has run out gets batches of zero rows. Its
            gradients are then zero, though torch's mean of no losses reads NaN.

    >>> slots = TrainingSlots([torch.tensor([1.0, 4.0, 2.0])], batch_size=2, exploration=0)
    >>> for rows, round_index in slots:
    ...     print(rows.tolist(), round_index.tolist())
    ...     halted = slots.advance(rows / 2, logits=1.5 - rows)
    [1.0, 4.0] [0, 0]
    [2.0, 2.0] [0, 1]
    [1.0, 1.0] [1, 2]
    """

    def __init__(
        self,
        examples: Iterable[Any],
        batch_size: int,
        max_rounds: int = 16,
        exploration: float = 0.1,
        generator: torch.Generator | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        is_one_batch = type(examples) is tuple and all(isinstance(x, Tensor) for x in examples)
        if (
            is_one_batch
            or isinstance(examples, (Tensor, dict))
            or not isinstance(examples, Iterable)
        ):
            raise TypeError(
                "examples must be an iterable of batches, such as [batch] or a DataLoader, "
                f"got a {type(examples).__name__}"
            )
        if not 0 <= as_float("exploration", exploration) <= 1:
            raise ValueError(f"exploration must be in [0, 1], got {exploration}")
        check_generator(generator)
        check_group(group)
        self._examples, self._batch_size = examples, as_count("batch_size", batch_size)
        self._max_rounds, self._exploration = as_rounds("max_rounds", max_rounds), exploration
        self._generator, self._group = generator, group
        self._reader: _Reader | None = None  # None between two passes over the examples.
        self._rows: list[Tensor] = []
        self._depths: list[int] = []  # How many rounds each row has run.
        self._times_yielded = 0  # Of the current batch. `advance` resets it.
        self._has_ended = False

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        is_distributed = dist.is_available() and dist.is_initialized()
        group = self._group or (dist.group.WORLD if is_distributed else None)
        if self._reader is None:
            if self._has_ended and isinstance(self._examples, Iterator):
                raise RuntimeError(
                    "examples is an iterator, and is used up. For several epochs, give a list or a "
                    "DataLoader"
                )
            reader = _Reader(iter(self._examples))
            pieces = reader.take(self._batch_size)
            if not _all_have_examples(bool(pieces), group):
                return
            self._reader, self._rows = reader, join_rows(pieces)
            self._depths = [0] * self._rows[0].shape[0]
        layout, device = self._reader.layout, self._rows[0].device
        while any_rank([group] if group else [], bool(self._depths), device):
            if self._times_yielded > 1:  # As when each step calls `next(iter(slots))`.
                self._refuse_repeat()
            self._times_yielded += 1
            yield layout.build(self._rows), torch.tensor(self._depths, device=device).long()
            if self._times_yielded:
                self._refuse_repeat()
        self._reader, self._rows, self._has_ended = None, [], True

    def _refuse_repeat(self) -> NoReturn:
        self._times_yielded = 1  # So that a corrected loop can resume.
        raise RuntimeError(
            "call slots.advance(new_rows, logits=halt_logits) once in each step of the loop: "
            "the last step did not"
        )

    def advance(
        self, new_rows: Any, *, probs: Tensor | None = None, logits: Tensor | None = None
    ) -> Tensor:
        """Keeps `new_rows`, detached, and gives the slot of each row that halts to a new example.

        A row halts when its halt logit, [rows], is above 0, or its probability above 0.5. Returns
        which rows did, as a bool tensor [rows]. This is the step's one host sync. A NaN gate is a
        `ValueError`, since the row would keep its slot, and spoil every step, until `max_rounds`.
        """
        if self._reader is None or not self._times_yielded:
            raise RuntimeError("call advance once for each batch that iterating gives, after it")
        rows, gate = self._checked(new_rows), parse_halt_gate(probs, logits)
        size, device = len(self._depths), rows[0].device
        if gate.values.shape != (size, 1):
            raise ValueError(
                f"{gate.name} must have one value for each row, shape [{size}], "
                f"got {list(gate.values.shape[:-1])}"
            )
        check_device(gate.name, gate.values, device)
        gate = gate._replace(values=gate.values.detach().cpu())
        check_gate_values(gate)
        values = gate.values[:, 0]
        check_values(f"{gate.name} must not be NaN", values, torch.isnan, ". Check for an overflow")
        stops = (values > (0 if gate.logits else 0.5)).tolist()
        depths = [depth + 1 for depth in self._depths]
        halted = [
            depth >= self._max_rounds or (stop and depth >= least)
            for depth, stop, least in zip(depths, stops, self._sample_min_rounds(size), strict=True)
        ]
        self._refill(self._reader, rows, depths, halted)
        self._times_yielded = 0
        return torch.tensor(halted, dtype=torch.bool, device=device)

    def _checked(self, new_rows: Any) -> list[Tensor]:
        assert self._reader is not None
        rows = [x.detach() for x in self._reader.layout.tensors(_as_tuple(new_rows))]
        check_rows("new_rows", rows, len(self._depths), self._rows[0].device)
        # Under autocast a round may return a narrower float, which widens without loss.
        for position, (new, old) in enumerate(zip(rows, self._rows, strict=True)):
            if new.is_floating_point() and torch.promote_types(new.dtype, old.dtype) is old.dtype:
                rows[position] = new.to(old.dtype)
        check_like("new_rows", rows, self._rows)
        return rows

    def _sample_min_rounds(self, size: int) -> list[int]:
        if not self._exploration or self._max_rounds == 1:
            return [1] * size
        generator = self._generator
        device = "cpu" if generator is None else generator.device
        explores = torch.rand(size, generator=generator, device=device) < self._exploration
        least = torch.randint(2, self._max_rounds + 1, (size,), generator=generator, device=device)
        return (least * explores).tolist()

    def _refill(
        self, reader: "_Reader", rows: list[Tensor], depths: list[int], halted: list[bool]
    ) -> None:
        if any(halted):
            size, rows = len(halted), join_rows([rows, *reader.take(sum(halted))])
            fresh = iter(range(size, rows[0].shape[0]))
            order = [next(fresh, -1) if halts else slot for slot, halts in enumerate(halted)]
            order = [source for source in order if source >= 0]
            sources = torch.tensor(order, dtype=torch.int64, device=rows[0].device)
            rows = [x.index_select(0, sources) for x in rows]
            depths = [depths[source] if source < size else 0 for source in order]
        self._rows, self._depths = rows, depths


def _as_tuple(batch: Any) -> Any:
    """A DataLoader gives a list where a training loop writes a tuple."""
    return tuple(batch) if type(batch) is list else batch


class _Reader:
    """Hands out the rows of batches of any size, and reads no further than it must."""

    layout: Layout

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._left: list[Tensor] = []  # What remains of the latest batch.

    def take(self, rows: int) -> list[list[Tensor]]:
        """Up to so many rows, in pieces."""
        pieces = []
        while rows and ((self._left and self._left[0].shape[0]) or self._read()):
            # Copies, since the iterator may write its next batch over this one.
            pieces.append([x[:rows].clone() for x in self._left])
            self._left = [x[rows:] for x in self._left]
            rows -= pieces[-1][0].shape[0]
        return pieces

    def _read(self) -> bool:
        name = "each batch of examples"
        for batch in map(_as_tuple, self._batches):
            if not self._left:
                self.layout = Layout("each batch of examples, and new_rows,", batch)
            tensors = self.layout.tensors(batch)
            rows, _ = count_rows(name, tensors)
            check_rows(name, tensors, rows, (self._left or tensors)[0].device)
            check_like(name, tensors, self._left)
            if any(x.requires_grad for x in tensors):
                raise ValueError(
                    "examples must not require gradients, since they outlive an optimizer step. "
                    "Embed the inputs, and set a learned start state, inside the loop"
                )
            self._left = tensors
            return True
        return False


def _all_have_examples(has_own: bool, group: "dist.ProcessGroup | None") -> bool:
    """False if no rank has any. A rank without one batch could not make batches of zero rows."""
    found = [has_own]
    if group is not None:
        found *= group.size()
        dist.all_gather_object(found, has_own, group)
    if any(found) and not all(found):
        raise ValueError(
            f"examples must give every rank at least one batch, which may have zero rows, but rank "
            f"{found.index(False)} of the group got none"
        )
    return all(found)
