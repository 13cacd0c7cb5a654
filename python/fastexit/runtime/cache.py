"""A key-value cache for looped models whose tokens leave at different rounds."""

from math import prod
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import INTEGER_DTYPES, as_int, as_tensor, check_choice, check_dtype
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import MAX_CACHE_BYTES, MAX_LAYERS, as_size
from fastexit.runtime.arguments import check_float_dtype
from fastexit.runtime.token_grid import DenseGrid, TokenGrid, attend_to_nothing, attention, upload

CacheRule = Literal["full", "copy_exit", "skip", "share_first"]
CACHE_RULES: tuple[str, ...] = get_args(CacheRule)
REENTRANT_CHECKPOINTING = (
    "reentrant checkpointing would lose the gradients of the keys and values that later rounds or "
    "tokens read. Checkpoint with use_reentrant=False"
)

# From this many bytes of keys a sequence, one attention call each costs a CPU less than gathering.
_GATHER_LIMIT = 192 * 1024
# Up to this many values, Python's lists are quicker than tensor ops.
_FEW = 128
# A mask covers so many queries at a time, so that its memory is linear in the length.
_MASK_ROWS = 256


class KVCache:
    """Preallocated keys and values, with a slot for each round and layer.

    `rule` says what round r of a later token sees of a token that left before r:

    - "full": its true round-r entry. Every token must run every round.
    - "copy_exit": its entry from the last round that it ran.
    - "skip": nothing. The other tokens keep their positions.
    - "share_first": the first round's entry, as for every token in every round. This holds one
      round of memory.

    There is no call to say that a token has left: just leave it out of later rounds.

    >>> cache = KVCache("copy_exit", rounds=2, layers=1, batch=1, max_tokens=2, heads=1, head_dim=1)
    >>> def read(round_index, position, value):
    ...     attend = cache.attention(round_index, torch.tensor([0]), torch.tensor([position]))
    ...     zero = torch.zeros(1, 1, 1)
    ...     return attend(0, zero, zero, zero + value).item()
    >>> read(0, 0, 10.0)  # The first token leaves after this round.
    10.0
    >>> read(0, 1, 4.0), read(1, 1, 2.0)
    (7.0, 6.0)
    """

    def __init__(
        self,
        rule: CacheRule,
        *,
        rounds: int,
        layers: int,
        batch: int,
        max_tokens: int,
        heads: int,
        head_dim: int,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """`heads` counts those of the keys and values; queries may have a multiple of it."""
        check_choice("rule", rule, CACHE_RULES)
        check_float_dtype(dtype)
        self.rule = rule
        self.rounds = as_size("rounds", rounds, MAX_ROUNDS)
        self.batch = as_size("batch", batch, least=0)
        self.max_tokens = as_size("max_tokens", max_tokens, least=0)
        slots = 1 if rule == "share_first" else self.rounds
        heads, head_dim = as_size("heads", heads), as_size("head_dim", head_dim)
        layers = as_size("layers", layers, MAX_LAYERS)
        shape = self.batch, slots, heads, self.max_tokens, head_dim
        size = 2 * layers * prod(shape) * (dtype or torch.get_default_dtype()).itemsize
        if size > MAX_CACHE_BYTES:
            raise ValueError(
                f"a cache may take at most {MAX_CACHE_BYTES} bytes, got {size}: {layers} layers of "
                f"keys and values of [batch, rounds, heads, max_tokens, head_dim] = {list(shape)}"
            )
        # Zeros, as attention multiplies a masked entry by zero and NaN would survive that.
        self._layers = [
            [torch.zeros(shape, dtype=dtype, device=device) for _ in ("keys", "values")]
            for _ in range(layers)
        ]
        # On the host, so that planning a round never waits for the device.
        self._filled_shape = batch, slots, max_tokens
        self._filled_bytes = bytearray(batch * slots * max_tokens + 1)  # torch views no empty one.
        self._head_offsets = torch.arange(heads, device="cpu") * max_tokens
        self._layers_without_grad: set[int] = set()

    @property
    def _filled(self) -> Tensor:
        return torch.frombuffer(self._filled_bytes, dtype=torch.bool)[:-1].view(self._filled_shape)

    @property
    def nbytes(self) -> int:
        return sum(entries.nbytes for layer in self._layers for entries in layer)

    def clear(self, rows: Tensor) -> None:
        """Forgets these sequences, so that new ones can take their rows."""
        rows = _on_host("rows", rows, None, self.batch, "batch")
        self._filled[rows] = False
        for layer in self._layers:
            for entries in layer:
                entries[rows] = 0

    def attention(
        self, round_index: int | Tensor, rows: Tensor, positions: Tensor
    ) -> "CachedAttention":
        """Plans one round of some tokens. Call the result once in each layer.

        Args:
            round_index: An int, or one for each token; tokens of one sequence must agree.
            rows: Each token's sequence, [tokens], in rising order.
            positions: Each token's position in its sequence, [tokens], rising within a sequence.

        The plan is made on the host. CPU tensors are welcome with any cache, and save a sync.
        """
        rows = _on_host("rows", rows, None, self.batch, "batch")
        positions = _on_host("positions", positions, len(rows), self.max_tokens, "max_tokens")
        is_later_round = False
        if not isinstance(round_index, Tensor):
            is_later_round = as_int("round_index", round_index) > 0
            round_index = torch.full_like(rows, round_index)
        rounds = _on_host("round_index", round_index, len(rows), self.rounds, "rounds")
        plan = CachedAttention(self, rounds, rows, positions)
        # A rank with no token left must use the same sharded weights as the others.
        plan.needs_entries &= not (is_later_round and self.rule == "share_first")
        return plan


def _on_host(name: str, values: Tensor, count: int | None, limit: int, limit_name: str) -> Tensor:
    check_dtype(name, as_tensor(name, values), INTEGER_DTYPES)
    if values.dim() != 1 or count not in (None, values.shape[0]):
        expected = "tokens" if count is None else count
        raise ValueError(f"{name} must have shape [{expected}], got {list(values.shape)}")
    values = values.to("cpu", torch.int64)
    for value in values.tolist() if values.shape[0] <= _FEW else map(int, values.aminmax()):
        if not 0 <= value < limit:
            raise ValueError(
                f"{name} must be in [0, {limit}), as the cache has {limit_name}={limit}, "
                f"got {value}"
            )
    return values


class CachedAttention:
    """One round of some tokens against a `KVCache`, which makes it."""

    needs_entries: bool
    """False after the first round under "share_first", where key and value may be None."""

    def __init__(self, cache: KVCache, rounds: Tensor, rows: Tensor, positions: Tensor) -> None:
        self._cache, self._tokens = cache, rows.shape[0]
        self._keys = cache._layers[0][0]
        self._device = self._keys.device
        self.needs_entries, self._sees_only_itself = True, False
        self._grid: TokenGrid
        if not self._tokens:
            return
        sequences = rows.tolist() if self._tokens <= min(cache.batch, _FEW) else None
        if sequences and sequences == sorted(set(sequences)):
            self._plan_decoding(rounds.tolist(), sequences, positions)
        else:
            self._plan_tokens(rounds, rows, positions)

    def _plan_decoding(self, rounds: list[int], rows: list[int], positions: Tensor) -> None:
        """One token each of a few sequences, where tensor ops would cost as much as a layer."""
        cache, places = self._cache, positions.tolist()
        _, slot_count, heads, max_tokens, _ = self._keys.shape
        writers, targets = [], []
        for token, (now, row, position) in enumerate(zip(rounds, rows, places, strict=True)):
            end = slot_count if cache.rule == "copy_exit" else min(now + 1, slot_count)
            for plane in range(row * slot_count + now, row * slot_count + end):
                cache._filled_bytes[plane * max_tokens + position] = True
                writers.append(token)
                targets.append(plane * heads * max_tokens + position)
            # The position may have held another token, which ran more rounds than this one will.
            for plane in range(row * slot_count + end, (row + 1) * slot_count):
                cache._filled_bytes[plane * max_tokens + position] = False
        self._grid = DenseGrid(self._tokens, 1)
        self._plan_writes(writers, torch.tensor(targets, dtype=torch.int64, device="cpu"))
        slots = [0] * len(rows) if cache.rule == "share_first" else rounds
        self._plan_reads(rows, slots, [position + 1 for position in places], positions)

    def _plan_tokens(self, rounds: Tensor, rows: Tensor, positions: Tensor) -> None:
        cache = self._cache
        _, slot_count, heads, max_tokens, _ = self._keys.shape
        if ((rows * max_tokens + positions).diff() <= 0).any():
            raise ValueError("tokens must be sorted by row and then by position, each once")
        if ((rows.diff() == 0) & (rounds.diff() != 0)).any():
            raise ValueError("round_index must be the same for the tokens of one sequence")
        writes = torch.ge if cache.rule == "copy_exit" else torch.eq
        every_slot = torch.arange(slot_count, device="cpu")
        writers, slots = writes(every_slot, rounds[:, None]).nonzero().unbind(1)
        filled = cache._filled
        filled[rows, :, positions] &= every_slot <= rounds[:, None]  # As when decoding.
        filled[rows[writers], slots, positions[writers]] = True
        planes = rows[writers] * slot_count + slots
        self._plan_writes(writers, planes * heads * max_tokens + positions[writers])

        self._grid = grid = TokenGrid(rows, self._device)
        read = rounds[grid.starts] * (cache.rule != "share_first")
        lengths = positions[grid.starts + grid.counts - 1] + 1
        is_whole = torch.equal(lengths, grid.counts)
        if cache.rule == "skip" and not is_whole:
            earlier = torch.arange(max_tokens, device="cpu") < lengths[:, None]
            is_whole = torch.equal((filled[grid.rows, read] & earlier).sum(1), grid.counts)
        writes_all = cache.rule != "share_first" or len(writers) == self._tokens
        self._sees_only_itself = is_whole and writes_all
        if not self._sees_only_itself:
            self._plan_reads(
                grid.rows.tolist(), read.tolist(), lengths.tolist(), positions, is_whole
            )

    def _plan_writes(self, writers: list[int] | Tensor, targets: Tensor) -> None:
        """Under copy_exit an entry goes to the later slots too, until their rounds replace it."""
        self.needs_entries, self._writers = len(writers) > 0, None
        if self.needs_entries:
            targets = (targets[:, None] + self._cache._head_offsets).view(-1)
            self._targets = upload(targets, self._device)
            if len(writers) != self._tokens:
                self._writers = upload(torch.as_tensor(writers, device="cpu"), self._device)

    def _plan_reads(
        self,
        rows: list[int],
        slots: list[int],
        lengths: list[int],
        positions: Tensor,
        is_whole: bool = False,
    ) -> None:
        """The lists have an item for each sequence. `is_whole`: every position has a query."""
        cache, keys = self._cache, self._keys
        _, slot_count, heads, max_tokens, head_dim = keys.shape
        sequences = list(zip(rows, slots, lengths, strict=True))
        planes = [row * slot_count + slot for row, slot, _ in sequences]
        has_gaps = any(
            cache._filled_bytes.find(False, plane * max_tokens, plane * max_tokens + length) >= 0
            for plane, length in zip(planes, lengths, strict=True)
        )
        if has_gaps and cache.rule in ("full", "share_first"):
            ran = "every round" if cache.rule == "full" else "the first round"
            raise ValueError(
                f"under {cache.rule!r} every earlier position must have run {ran}, and one has "
                "not. Leave padding out of the positions, or use 'copy_exit' or 'skip'"
            )

        self._length = length = max(lengths)
        self._each = self._mask = self._own = self._gaps = None
        self._is_causal = is_whole
        self._planes: slice | Tensor
        if rows[-1] - rows[0] + 1 == len(rows) and min(slots) == max(slots):
            self._planes = slice(planes[0], planes[-1] + 1, slot_count)  # A view.
        elif (
            keys.is_cpu
            and self._grid.longest == 1
            and heads * length * head_dim * keys.itemsize >= _GATHER_LIMIT
        ):
            self._each = sequences
        else:
            self._planes = upload(torch.tensor(planes, device="cpu"), self._device)
        is_ragged = not self._each and min(lengths) < length
        if is_whole or not (has_gaps or self._grid.longest > 1 or is_ragged):
            return
        if has_gaps:
            self._gaps = ~upload(cache._filled[rows, slots, :length], self._device)[:, None, None]
        # A copy, since the caller's own may be pinned, and may change during the upload.
        own = self._grid.spread(upload(positions.clone(), self._device)[:, None, None])
        if self._grid.longest == 1:
            self._mask = self._mask_for(own, length)
        else:
            self._own, grid = own, self._grid
            reach = positions.new_zeros(grid.longest)
            reach.scatter_reduce_(0, grid.ranks, positions + 1, "amax")
            # How many keys the queries up to each column can see.
            self._reach = reach.cummax(0).values.tolist()

    def _mask_for(self, own: Tensor, length: int) -> Tensor:
        """Additive, since attention would make one from a boolean mask in every layer."""
        unseen = torch.arange(length, device=self._device) > own
        if self._gaps is not None:
            unseen |= self._gaps[..., :length]
        return self._keys.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Tensor:
        """Stores the keys and values, and returns what the queries read, scaled by 1/√head_dim.

        Each is [tokens, heads, head_dim]. Apply rotary positions first.
        """
        layers = self._cache._layers
        if not 0 <= as_int("layer", layer) < len(layers):
            raise ValueError(f"layer must be in [0, {len(layers)}), got {layer}")
        keys, values = layers[layer]
        self._check(query, key, value, keys)
        if not self._tokens:
            return attend_to_nothing(query, key, value)
        if self.needs_entries:
            assert key is not None and value is not None
            self._write(keys, key)
            self._write(values, value)
            if self._sees_only_itself:
                return self._grid.attend_causally(query, key, value)
        self._refuse_reentrant_checkpointing(layer)
        query = self._grid.spread(query)
        if self._each is None:
            entries = _as_they_are(self._take(keys), self._take(values))
            if self._own is not None:
                return self._grid.pack(self._read_in_blocks(query, *entries, self._own))
            return self._grid.pack(attention(query, *entries, self._mask, self._is_causal))
        parts = []
        for k, (row, slot, length) in enumerate(self._each):
            own = slice(row, row + 1), slot, slice(None), slice(length)
            mask = None if self._mask is None else self._mask[k : k + 1, ..., :length]
            parts.append(attention(query[k : k + 1], *_as_they_are(keys[own], values[own]), mask))
        return self._grid.pack(torch.cat(parts))

    def _read_in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, own: Tensor) -> Tensor:
        def read(columns: slice) -> Tensor:
            length = self._reach[columns.stop - 1]
            mask = self._mask_for(own[:, :, columns], length)
            return attention(query[:, :, columns], keys[:, :, :length], values[:, :, :length], mask)

        count, step = query.shape[2], max(_MASK_ROWS * keys.shape[1] // query.shape[1], 1)
        blocks = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        if len(blocks) == 1:
            return read(blocks[0])
        # Longest first, so that each mask fits in the memory that the one before gave back. The
        # backward pass makes them again, since together they are the whole square.
        parts = [
            checkpoint(read, block, use_reentrant=False) if torch.is_grad_enabled() else read(block)
            for block in reversed(blocks)
        ]
        with without_autocast(query):
            return torch.cat(parts[::-1], 2)

    def _refuse_reentrant_checkpointing(self, layer: int) -> None:
        """It runs a layer without gradients, and then with them during the backward pass."""
        without_grad = self._cache._layers_without_grad
        if not torch.is_grad_enabled():
            without_grad.add(layer)
        elif layer in without_grad:
            if ModuleTracker().is_bw:
                raise RuntimeError(REENTRANT_CHECKPOINTING)
            without_grad.remove(layer)

    def _check(self, query: Tensor, key: Tensor | None, value: Tensor | None, keys: Tensor) -> None:
        expected = tokens, heads, head_dim = self._tokens, keys.shape[2], keys.shape[4]
        shape = as_tensor("query", query).shape
        if len(shape) != 3 or shape[::2] != (tokens, head_dim) or shape[1] % heads:
            raise ValueError(
                f"query must have shape [{tokens}, a multiple of {heads}, {head_dim}], "
                f"got {list(query.shape)}"
            )
        if self.needs_entries:
            for name, entry in (("key", key), ("value", value)):
                if (shape := as_tensor(name, entry).shape) != expected:
                    raise ValueError(f"{name} must have shape {list(expected)}, got {list(shape)}")

    def _take(self, stored: Tensor) -> Tensor:
        planes = stored.flatten(0, 1)[:, :, : self._length]
        if isinstance(self._planes, slice):
            return planes[self._planes]
        return planes.index_select(0, self._planes)

    def _write(self, stored: Tensor, entries: Tensor) -> None:
        if self._writers is not None:
            entries = entries.index_select(0, self._writers)
        entries = entries.flatten(0, 1).to(stored.dtype)
        stored.view(-1, stored.shape[-1]).index_copy_(0, self._targets, entries)


def _as_they_are(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The cache will have changed by the backward pass."""
    return (keys.clone(), values.clone()) if torch.is_grad_enabled() else (keys, values)
