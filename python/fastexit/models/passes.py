"""Rounds over packed tokens that all start together: a prompt, or a batch to train on."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.signals import Signals
from fastexit.models.config import DecoderConfig
from fastexit.models.layers import Rotary, Stack, rotary
from fastexit.models.observer import Observer
from fastexit.models.uncached import Uncached
from fastexit.policies.base import Policy
from fastexit.runtime.cache import CacheRule, KVCache
from fastexit.runtime.loop import run_adaptive
from fastexit.runtime.rounds import check_stop

# (indices or mask of the tokens that ran, or None for all; states, signals, logits) -> None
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


class Pass:
    def __init__(
        self,
        stack: Stack,
        config: DecoderConfig,
        embedded: Tensor,
        rows: Tensor,
        positions: Tensor,
        memory: KVCache | Uncached,
    ) -> None:
        self._stack, self._embedded, self._memory = stack, embedded, memory
        self._rotary = rotary(config, positions, embedded)
        if isinstance(memory, KVCache):
            self._rows, self._positions = rows.cpu(), positions.cpu()

    def _run_round(self, hidden: Tensor, round_index: int, tokens: Tensor | None = None) -> Tensor:
        turns = self._rotary
        if tokens is not None and tokens.dtype is not torch.bool:
            turns = Rotary(turns.cos[tokens], turns.signed_sin[tokens])
        if isinstance(self._memory, Uncached):
            return self._memory.run_round(self._stack, hidden, turns, tokens)
        rows, positions = self._rows, self._positions
        if tokens is not None:
            tokens = tokens.cpu()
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
            some = None if len(tokens) == len(self._embedded) else tokens
            hidden = self._run_round(previous, round_index, some)
            signals, logits = observe(hidden, previous, logits, round_index == 0)
            if record is not None:
                record(some, hidden, signals, logits)
            kept = logits.detach() if logits is not None and observe.compares_logits else None
            return (hidden, tokens, kept), signals

        tokens = torch.arange(len(self._embedded), device=self._embedded.device)
        run = run_adaptive(step, (self._embedded, tokens, None), policy, rounds, group=group)
        return run.state[0], run.index

    def masking_exits(
        self, rounds: int, policy: Policy, observe: Observer, record: Record
    ) -> Tensor:
        """The indices of `until_exit` in fixed shapes: a token that has left runs on, unseen."""
        hidden, logits, running = self._embedded, None, None
        memory = policy.start(len(hidden), hidden.device)
        index = torch.zeros(len(hidden), dtype=torch.int64, device=hidden.device)
        for round_index in range(rounds):
            previous, hidden = hidden, self._run_round(hidden, round_index, running)
            signals, logits = observe(hidden, previous, logits, round_index == 0)
            record(running, hidden, signals, logits)
            if round_index + 1 < rounds:
                memory, stop = policy.step(memory, signals, round_index)
                check_stop(stop, len(hidden))
                running = ~stop if running is None else running & ~stop
                index = index + running
        return index


def observe_all(states: list[Tensor], observe: Observer, record: Record) -> None:
    """Records the signals of tokens that have run every round."""
    logits = None
    for round_index, state in enumerate(states):
        signals, logits = observe(state, states[max(round_index - 1, 0)], logits, round_index == 0)
        record(None, state, signals, logits)
