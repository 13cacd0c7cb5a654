"""Rounds over packed tokens that all start together: a prompt, or a batch to train on."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.signals import Signals
from fastexit.models.config import DecoderConfig
from fastexit.models.layers import Rotary, Stack, rotary
from fastexit.models.observer import Observer
from fastexit.runtime.cache import CacheRule, KVCache
from fastexit.runtime.loop import run_adaptive
from fastexit.runtime.token_grid import TokenGrid

# (which tokens ran or None for all, their states, their signals, their logits) -> None
Record = Callable[[Tensor | None, Tensor, Signals, Tensor | None], None]
LoopState = tuple[Tensor, Tensor, Tensor | None]


def new_cache(
    config: DecoderConfig, rule: CacheRule, rounds: int, batch: int, max_tokens: int, like: Tensor
) -> KVCache:
    kind = like.device.type
    autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocasts &= like.dtype is not torch.float64  # Autocast leaves that one alone.
    return KVCache(
        rule,
        rounds=rounds,
        layers=config.layers,
        batch=batch,
        max_tokens=max_tokens,
        heads=config.kv_heads,
        head_dim=config.head_dim,
        dtype=torch.get_autocast_dtype(kind) if autocasts else like.dtype,
        device=like.device,
    )


class _Uncached:
    """With every token in every round, a round's own keys and values are all that it reads."""

    needs_entries = True

    def __init__(self, grid: TokenGrid) -> None:
        self._grid = grid

    def __call__(
        self, layer: int, query: Tensor, key: Tensor | None, value: Tensor | None
    ) -> Tensor:
        assert key is not None and value is not None
        return self._grid.attend_causally(query, key, value)


class Pass:
    def __init__(
        self,
        stack: Stack,
        config: DecoderConfig,
        embedded: Tensor,
        rows: Tensor,
        positions: Tensor,
        memory: KVCache | TokenGrid,
    ) -> None:
        self._stack, self._embedded, self._memory = stack, embedded, memory
        self._rotary = rotary(config, positions, embedded)
        if isinstance(memory, KVCache):
            self._rows, self._positions = rows.cpu(), positions.cpu()

    def _run_round(self, hidden: Tensor, round_index: int, tokens: Tensor | None = None) -> Tensor:
        if isinstance(self._memory, TokenGrid):
            return self._stack.run_round(hidden, self._rotary, _Uncached(self._memory))
        rows, positions, turns = self._rows, self._positions, self._rotary
        if tokens is not None:
            turns, tokens = Rotary(turns.cos[tokens], turns.signed_sin[tokens]), tokens.cpu()
            rows, positions = rows[tokens], positions[tokens]
        attend = self._memory.attention(round_index, rows, positions)
        return self._stack.run_round(hidden, turns, attend)

    def every_round(self, rounds: int, watched: Tensor | None = None) -> list[Tensor]:
        """Runs every token to the end. Returns the `watched` ones' states after each round."""
        hidden, states = self._embedded, []
        for round_index in range(rounds):
            hidden = self._run_round(hidden, round_index)
            states.append(hidden if watched is None else hidden[watched])
        return states

    def until_exit(
        self,
        rounds: int,
        policy: object,
        observe: Observer,
        record: Record | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs each token until `policy` stops it. Returns the exits' states and indices."""

        def step(state: LoopState, round_index: int) -> tuple[LoopState, Signals]:
            previous, tokens, logits = state
            hidden = self._run_round(previous, round_index, tokens)
            signals, logits = observe(hidden, previous, logits, round_index == 0)
            if record is not None:
                record(tokens, hidden, signals, logits)
            kept = logits.detach() if logits is not None and observe.compares_logits else None
            return (hidden, tokens, kept), signals

        tokens = torch.arange(len(self._embedded), device=self._embedded.device)
        run = run_adaptive(step, (self._embedded, tokens, None), policy, rounds, group=group)
        return run.state[0], run.index


def observe_all(states: list[Tensor], observe: Observer, record: Record) -> None:
    """Records the signals of tokens that have run every round."""
    logits = None
    for round_index, state in enumerate(states):
        signals, logits = observe(state, states[max(round_index - 1, 0)], logits, round_index == 0)
        record(None, state, signals, logits)
