"""A paged cache of keys and values, for tokens that exit at different rounds.

Each round that a token runs takes one slot of a pool. A table has a line for each sequence and
round, which lists the slot that this round reads at each position. So a cache rule only fills in
the table, and copies no keys.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastexit._core.autocast import without_autocast
from fastexit.looped.grids import MASK_ROWS, RaggedGrid, attention, upload
from fastexit.looped.rules import Rule
from fastexit.ops.fused import cached_attention

HIDDEN = -1
LONG_RUN = 48
"""From this many tokens of one sequence and round, a matmul beats attending a token at a time."""

Slots = list[list[int]]
"""Those of a sequence: for each position, one for each round that its token has stored."""


def as_indices(values: Sequence[int], device: torch.device) -> Tensor:
    """Through an array, which takes a fifth of the time of `torch.tensor`."""
    if not values:
        return torch.empty(0, dtype=torch.int64, device=device)
    return upload(torch.frombuffer(array("q", values), dtype=torch.int64), device)


def as_table(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return as_indices(list(chain(*rows)), device).view(len(rows), len(rows[0]))


class PagedCache:
    """It grows as tokens come. Each layer's pool is made when the layer first attends."""

    def __init__(self, rule: Rule, rounds: int, device: torch.device) -> None:
        self.rule, self.device = rule, device
        self.lines = rounds if rule.stores_every_round else 1
        self.pools: dict[int, tuple[Tensor, Tensor]] = {}
        self.table = torch.empty(0, 0, dtype=torch.int32, device=device)
        self.size = 0
        self.moves = 0
        """How often the pools or the table have changed their address."""
        self._sequences: dict[int, Slots] = {}
        self._users: list[int] = []  # Of each slot that has been handed out so far.
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self._users) - len(self._free)

    @property
    def slot_bytes(self) -> int:
        return sum(x.shape[1:].numel() * x.itemsize for pool in self.pools.values() for x in pool)

    def reserve(self, sequences: int, positions: int, slots: int) -> None:
        old, height = self.table, sequences * self.lines
        if height > old.shape[0] or positions > old.shape[1]:
            self.table = old.new_full(
                (_grown(old.shape[0], height), _grown(old.shape[1], positions)), HIDDEN
            )
            self.table[: old.shape[0], : old.shape[1]] = old
            self.moves += 1
        if slots > self.size:
            self.size = _grown(self.size, slots)
            for layer, (keys, values) in self.pools.items():
                self.pools[layer] = self._new_pool(keys), self._new_pool(values)
                for new, stored in zip(self.pools[layer], (keys, values), strict=True):
                    new[: len(stored)] = stored
            self.moves += 1

    def shrink(self) -> None:
        """Gives the pools' memory back, if no slot is in use."""
        if self.size and not self.used:
            self.size, self._users, self._free = 0, [], []
            for layer, (keys, values) in self.pools.items():
                self.pools[layer] = self._new_pool(keys), self._new_pool(values)
            self.moves += 1

    def pool(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.pools:  # Under autocast, the values have the dtype of attention.
            self.pools[layer] = self._new_pool(key.to(value.dtype)), self._new_pool(value)
        return self.pools[layer]

    def _new_pool(self, like: Tensor) -> Tensor:
        return like.new_empty(self.size, *like.shape[1:])

    def assign(self, sequences: list[int], positions: list[int], rounds: list[int]) -> list[int]:
        """A slot for each token's keys and values, or HIDDEN where the rule stores none."""
        if sequences:
            self.reserve(max(sequences) + 1, max(positions) + 1, 0)
        lines, width, carries = self.lines, self.table.shape[1], self.rule.carries_over
        slots: list[int] = []
        cells: list[int] = []
        entries: list[int] = []
        for sequence, position, now in zip(sequences, positions, rounds, strict=True):
            if now >= lines:
                slots.append(HIDDEN)
                continue
            owned = self._sequences.setdefault(sequence, [])
            while len(owned) <= position:
                owned.append([])
            own, first = owned[position], sequence * lines * width + position
            changes_one_line = len(own) == now and not carries
            slots.append(slot := self._take(own, now))
            if changes_one_line:
                cells.append(first + now * width)
                entries.append(slot)
            else:
                cells += range(first, first + lines * width, width)
                entries += self._column(own)
        self.reserve(0, 0, len(self._users))
        self._write(cells, entries)
        return slots

    def _take(self, own: list[int], round_index: int) -> int:
        """The position may have held another token, which ran more rounds than this one will."""
        if len(own) > round_index:
            self.release([own[round_index + 1 :]])
            del own[round_index + 1 :]
            if own[-1] != HIDDEN and self._users[own[-1]] == 1:
                return own[-1]
            self.release([[own.pop()]])
        elif len(own) < round_index:
            skipped = self._column(own)[len(own) : round_index]
            self._share([skipped])
            own += skipped
        if self._free:
            own.append(self._free.pop())
        else:
            own.append(len(self._users))
            self._users.append(0)
        self._users[own[-1]] = 1
        return own[-1]

    def _column(self, own: list[int]) -> list[int]:
        """The slot that each round reads of a token."""
        later = own[-1] if own and self.rule.carries_over else HIDDEN
        return own + [later] * (self.lines - len(own))

    def _write(self, cells: list[int], entries: list[int]) -> None:
        if cells:
            index, slots = as_table([cells, entries], self.device)
            self.table.view(-1).index_copy_(0, index, slots.int())

    def _share(self, slots: Iterable[list[int]]) -> None:
        for own in slots:
            for slot in own:
                if slot != HIDDEN:
                    self._users[slot] += 1

    def release(self, slots: Iterable[list[int]]) -> None:
        for own in slots:
            for slot in own:
                if slot != HIDDEN:
                    self._users[slot] -= 1
                    if not self._users[slot]:
                        self._free.append(slot)

    def truncate(self, sequence: int, length: int) -> None:
        owned = self._sequences.get(sequence, [])
        if len(owned) > length:
            first = sequence * self.lines
            self.table[first : first + self.lines, length : len(owned)] = HIDDEN
            self.release(owned[length:])
            del owned[length:]

    def copy_out(self, sequence: int, length: int) -> Slots:
        """Keeps the slots of a sequence's first tokens, until they are given to `release`."""
        kept = [list(own) for own in self._sequences.get(sequence, [])[:length]]
        self._share(kept)
        return kept

    def copy_in(self, sequence: int, slots: Slots) -> None:
        """Starts an empty sequence with tokens that `copy_out` kept."""
        self._sequences[sequence] = [list(own) for own in slots]
        self._share(slots)
        self.reserve(sequence + 1, len(slots), 0)
        lines, width = (
            range(sequence * self.lines, (sequence + 1) * self.lines),
            self.table.shape[1],
        )
        cells = [line * width + position for position in range(len(slots)) for line in lines]
        self._write(cells, [slot for own in slots for slot in self._column(own)])

    def lines_of(self, sequences: list[int], rounds: list[int]) -> list[int]:
        lines, last = self.lines, self.lines - 1
        return [one * lines + min(now, last) for one, now in zip(sequences, rounds, strict=True)]


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else max(needed, size + size // 2)


@dataclass
class Plan:
    """One call's tokens against a cache. It reads no value, so it can be compiled or captured."""

    cache: PagedCache
    table: Tensor
    slots: Tensor
    lines: Tensor
    positions: Tensor

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Stores the keys and values, and returns what the queries read."""
        keys, values = self.cache.pool(layer, key, value)
        if not query.dtype is key.dtype is value.dtype is keys.dtype:
            query, key, value = (x.to(keys.dtype) for x in (query, key, value))
        indices = self.slots, self.table, self.lines, self.positions
        read: Tensor = cached_attention(
            query, key, value, keys, values, *indices, scale, window or 0
        )
        return read


class PromptPlan:
    """A plan with long runs of tokens that read one line, as the chunks of a prompt do."""

    def __init__(
        self, plan: Plan, runs: list[range], slots: list[int], positions: list[int]
    ) -> None:
        self._plan, self._positions, device = plan, positions, plan.cache.device
        # A run from the first position reads nothing but itself, so such runs go together.
        whole = [
            x for x in runs if positions[x[-1]] == len(x) - 1 and min(slots[x.start : x.stop]) >= 0
        ]
        self._partial = [run for run in runs if run not in whole]
        in_runs = {k for run in runs for k in run}
        parts = [[k for k in range(len(slots)) if k not in in_runs], [k for x in whole for k in x]]
        self._single, self._whole = (as_indices(part, device) for part in parts)
        self._writers = as_indices([k for k in sorted(in_runs) if slots[k] != HIDDEN], device)
        order = [k for part in (*parts, *self._partial) for k in part]
        self._inverse_order = (
            as_indices(order, device).argsort() if order != sorted(order) else None
        )
        owners = as_indices([run.start for run in whole for _ in run], torch.device("cpu"))
        self._grid = RaggedGrid(owners, plan.positions[self._whole])

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        plan, parts = self._plan, []
        keys, values = plan.cache.pool(layer, key, value)
        heads = query, key, value = [x.to(keys.dtype) for x in (query, key, value)]
        for pool, new in ((keys, key), (values, value)):
            pool.index_copy_(0, plan.slots[self._writers], _rows(new, self._writers))
        if len(self._single):
            indices = plan.slots, plan.lines, plan.positions
            own = Plan(plan.cache, plan.table, *(x[self._single] for x in indices))
            q, k, v = (x[self._single] for x in heads)
            parts.append(own(layer, q, k, v, scale, window))
        if len(self._whole):
            q, k, v = (_rows(x, self._whole) for x in heads)
            parts.append(self._grid.attend(q, k, v, scale, window))
        parts += [self._read(run, query, keys, values, scale, window) for run in self._partial]
        with without_autocast(query):
            read = torch.cat([x.to(keys.dtype) for x in parts]) if len(parts) > 1 else parts[0]
        return read if self._inverse_order is None else read.index_select(0, self._inverse_order)

    def _read(
        self,
        run: range,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        plan, positions = self._plan, self._positions
        reach = window or positions[run[-1]] + 1
        first = max(positions[run.start] - reach + 1, 0)
        slots = plan.table[plan.lines[run.start, None], first : positions[run[-1]] + 1][0].long()
        # A mask does not hide NaN, so a hidden position reads a slot that is known to be written.
        is_shown = slots >= 0
        slots = slots.where(is_shown, slots[-1])
        keys, values = (x.index_select(0, slots).transpose(0, 1)[None] for x in (keys, values))
        columns = torch.arange(first, first + len(slots), device=slots.device)

        def read(block: slice) -> Tensor:
            seen = slice(positions[block.stop - 1] + 1 - first)
            behind = plan.positions[block, None] - columns[seen]
            mask = ((behind >= 0) & (behind < reach) & is_shown[seen])[None, None]
            own = query[block].transpose(0, 1)[None]
            return attention(own, keys[:, :, seen], values[:, :, seen], mask, scale)[0].transpose(
                0, 1
            )

        step = max(MASK_ROWS * keys.shape[1] // query.shape[1], 1)
        blocks = [slice(start, min(start + step, run.stop)) for start in run[::step]]
        # Longest first, so that each mask fits in the memory that the one before gave back. The
        # backward pass makes them again, since together they are the whole square.
        again = torch.is_grad_enabled() and len(blocks) > 1
        parts = [
            checkpoint(read, x, use_reentrant=False) if again else read(x) for x in blocks[::-1]
        ]
        with without_autocast(query):
            return torch.cat(parts[::-1])


def _rows(values: Tensor, rising: Tensor) -> Tensor:
    return values if len(rising) == len(values) else values.index_select(0, rising)


def long_runs(lines: list[int], least: int = LONG_RUN) -> list[range]:
    """The stretches of at least so many tokens that read one line."""
    runs, start = [], 0
    for _, members in groupby(lines if len(lines) >= least else ()):
        if (count := len(list(members))) >= least:
            runs.append(range(start, start + count))
        start += count
    return runs
