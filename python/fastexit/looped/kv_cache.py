"""The paged cache for a model that runs its own loop, as one with a router does."""

from itertools import pairwise
from math import prod

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from fastexit._core.checks import INTEGER_DTYPES, as_int, as_tensor, check_dtype, check_float_dtype
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import MAX_CACHE_BYTES, MAX_LAYERS, as_size
from fastexit.looped.cache import LONG_RUN, PagedCache, Plan, PromptPlan, as_table, long_runs
from fastexit.looped.context import check_heads
from fastexit.looped.grids import DenseGrid
from fastexit.looped.rules import CacheRule, as_rule
from fastexit.looped.unroll import REENTRANT_CHECKPOINTING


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
        checked = as_rule("rule", rule)
        check_float_dtype(dtype)
        self.rule, self.rounds = rule, as_size("rounds", rounds, MAX_ROUNDS)
        self.batch = as_size("batch", batch, least=0)
        self.max_tokens = as_size("max_tokens", max_tokens, least=0)
        layers, heads = as_size("layers", layers, MAX_LAYERS), as_size("heads", heads)
        like = torch.empty(0, heads, as_size("head_dim", head_dim), dtype=dtype, device=device)
        self._cache = cache = PagedCache(checked, self.rounds, like.device)
        shape = self.batch, cache.lines, heads, self.max_tokens, head_dim
        if (size := 2 * layers * prod(shape) * like.itemsize) > MAX_CACHE_BYTES:
            raise ValueError(
                f"a cache may take at most {MAX_CACHE_BYTES} bytes, got {size}: {layers} layers of "
                f"keys and values of [batch, rounds, heads, max_tokens, head_dim] = {list(shape)}"
            )
        cache.reserve(self.batch, self.max_tokens, self.batch * cache.lines * self.max_tokens)
        for layer in range(layers):
            cache.pool(layer, like, like)
        self._layers_without_grad: set[int] = set()

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._cache.pools.values())

    def clear(self, rows: Tensor) -> None:
        """Forgets these sequences, so that new ones can take their rows."""
        for row in _on_host("rows", rows, None, self.batch, "batch"):
            self._cache.truncate(row, 0)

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
        sequences = _on_host("rows", rows, None, self.batch, "batch")
        listed_positions = _on_host(
            "positions", positions, len(sequences), self.max_tokens, "max_tokens"
        )
        is_later_round = False
        if not isinstance(round_index, Tensor):
            is_later_round = as_int("round_index", round_index) > 0
            round_index = torch.full((len(sequences),), round_index, device="cpu")
        rounds = _on_host("round_index", round_index, len(sequences), self.rounds, "rounds")
        for before, after in pairwise(zip(sequences, listed_positions, rounds, strict=True)):
            if before[:2] >= after[:2]:
                raise ValueError("tokens must be sorted by row and then by position, each once")
            if before[0] == after[0] and before[2] != after[2]:
                raise ValueError("round_index must be the same for the tokens of one sequence")
        plan = CachedAttention(self, sequences, listed_positions, rounds)
        # A rank with no token left must use the same sharded weights as the others.
        plan.needs_entries &= not is_later_round or self._cache.rule.stores_every_round
        return plan


def _on_host(
    name: str, values: Tensor, count: int | None, limit: int, limit_name: str
) -> list[int]:
    check_dtype(name, as_tensor(name, values), INTEGER_DTYPES)
    if values.dim() != 1 or count not in (None, values.shape[0]):
        expected = "tokens" if count is None else count
        raise ValueError(f"{name} must have shape [{expected}], got {list(values.shape)}")
    listed: list[int] = values.tolist()
    for value in (min(listed), max(listed)) if listed else ():
        if not 0 <= value < limit:
            raise ValueError(
                f"{name} must be in [0, {limit}), as the cache has {limit_name}={limit}, "
                f"got {value}"
            )
    return listed


class CachedAttention:
    """One round of some tokens against a `KVCache`, which makes it."""

    needs_entries: bool
    """False after the first round under "share_first", where key and value may be None."""

    def __init__(
        self, owner: KVCache, sequences: list[int], positions: list[int], rounds: list[int]
    ) -> None:
        cache, self._owner, self._tokens = owner._cache, owner, len(sequences)
        slots, lines = cache.assign(sequences, positions, rounds), cache.lines_of(sequences, rounds)
        self.needs_entries = max(slots, default=0) >= 0
        table = cache.table[:, : max(positions, default=0) + 1]
        plan = Plan(cache, table, *as_table([slots, lines, positions], cache.device))
        if not cache.rule.exits_change_others and slots:
            self._refuse_gaps(plan, dict(zip(lines, positions, strict=True)))
        # With gradients, attending a token at a time would keep a copy of the keys for each.
        runs = long_runs(lines, 2 if torch.is_grad_enabled() else LONG_RUN)
        self._plan = PromptPlan(plan, runs, slots, positions) if runs else plan

    def _refuse_gaps(self, plan: Plan, last_positions: dict[int, int]) -> None:
        lines, last = as_table(list(last_positions.items()), plan.cache.device).unbind(1)
        columns = torch.arange(plan.table.shape[1], device=last.device)
        if ((plan.table[lines] < 0) & (columns <= last[:, None])).any():
            rule = plan.cache.rule
            raise ValueError(
                f"under {rule.name!r} every earlier position must have run "
                f"{'every round' if rule.runs_every_round else 'the first round'}, and one has "
                "not. Leave padding out of the positions, or use 'copy_exit' or 'skip'"
            )

    def __call__(
        self, layer: int, query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Tensor:
        """Stores the keys and values, and returns what the queries read, scaled by 1/√head_dim.

        Each is [tokens, heads, head_dim]. Apply rotary positions first.
        """
        pools = self._owner._cache.pools
        if as_int("layer", layer) not in pools:
            raise ValueError(f"layer must be in [0, {len(pools)}), got {layer}")
        shape = self._tokens, *pools[layer][0].shape[1:]
        if not self.needs_entries:
            key = value = as_tensor("query", query).new_zeros(shape)
        key, value = as_tensor("key", key), as_tensor("value", value)
        for name, found in (("key", key.shape), ("value", value.shape)):
            if found != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(found)}")
        check_heads(self._tokens, query, key, value)
        if not self._tokens:
            return DenseGrid(0, 0).attend(query, key, value, 1.0, None)
        self._refuse_reentrant_checkpointing(layer)
        return self._plan(layer, query, key, value, shape[2] ** -0.5, None)

    def _refuse_reentrant_checkpointing(self, layer: int) -> None:
        """It runs a layer without gradients, and then with them during the backward pass."""
        without_grad = self._owner._layers_without_grad
        if not torch.is_grad_enabled():
            without_grad.add(layer)
        elif layer in without_grad:
            if ModuleTracker().is_bw:
                raise RuntimeError(REENTRANT_CHECKPOINTING)
            without_grad.remove(layer)
