"""Every round of every token of a batch, for training and evaluation."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.results import pytree
from fastexit._core.signals import Signals, present
from fastexit.looped.loop import Loop
from fastexit.looped.observer import READOUT_SIGNALS, STATE_SIGNALS, Observer
from fastexit.looped.rules import RULES
from fastexit.looped.stages import Model, State, tensors_of
from fastexit.looped.unroll import Layout, Recomputation, Unroll
from fastexit.policies.base import Policy, check_stop
from fastexit.runtime.loop import run_adaptive
from fastexit.runtime.packing import PackedTokens, keep_where


@pytree
@dataclass(frozen=True, eq=False)
class Trajectory:
    """The result of calling a `LoopedModel`.

    A round that a token did not run is NaN, or -1 in `signals.answer`. Padding is zero.
    """

    states: Tensor
    """[batch, tokens, rounds, hidden], as the output head takes them. With `labels` and no gate,
    a coda that attends runs for the last round alone, unless `logits=True`."""
    logits: Tensor | None
    """[batch, tokens, rounds, vocabulary]"""
    gate_logits: Tensor | None
    """[batch, tokens, rounds], or None from a model without a gate."""
    signals: Signals
    """Each field [batch, tokens, rounds]. Those of the readout come with `logits`."""
    index: Tensor
    """[batch, tokens]: where the policy exits, or the last round without one. Padding is -1."""
    loss: Tensor | None = None
    """With `labels`: the objective, as a mean over the tokens that have a label to predict."""
    round_losses: Tensor | None = None
    """With `labels`: each round's cross-entropy, [batch, tokens, rounds], without gradient. It is 0
    where a token has no label to predict. Without a gate, only a token's last round is read."""

    def __getitem__(self, index: int | slice | str) -> Any:
        """The loss, then any of logits, round_losses and gate_logits; or a field by name.

        transformers' Trainer takes the first as the loss, and the others as predictions.
        """
        if isinstance(index, str):
            return getattr(self, index)
        if index == 0 and self.loss is None:
            raise ValueError(
                "item 0 is the loss, and the model was given no labels. With transformers' "
                "Trainer, use a collator that makes them, and no label smoothing"
            )
        predictions = self.logits, self.round_losses, self.gate_logits
        return (self.loss, *(x for x in predictions if x is not None))[index]

    # Forbids the unpacking that `__getitem__` would allow, since its items vary with the call.
    __iter__ = None


class Unrolling:
    """Runs the rounds of packed tokens under a policy, and collects what each one gives."""

    def __init__(
        self,
        model: Model,
        loop: Loop,
        layout: Layout,
        recomputation: Recomputation | None,
        keeps_logits: bool,
    ) -> None:
        self._model, self._loop, self._keeps_logits = model, loop, keeps_logits
        # Without exits, all the rules that store every round give the same result.
        rule = RULES["full"] if loop.policy is None and loop.rule.stores_every_round else loop.rule
        self._unroll, self._tokens = Unroll(model, layout, rule, recomputation), layout.positions
        also = [*STATE_SIGNALS, *(READOUT_SIGNALS if keeps_logits else ())]
        self._observe = Observer(model, loop.policy, also)
        self._fields: dict[str, list[Tensor]] = {}

    def run(
        self, ids: Tensor, group: "dist.ProcessGroup | None" = None, only_loss: bool = False
    ) -> tuple[Trajectory, Tensor | None]:
        """The packed trajectory, and each token's last round, or None if all ran every round.

        With `only_loss`, a coda that attends is left out of the rounds that the loss ignores.
        """
        (policy, rule, rounds), last = self._loop, None
        state = self._unroll.run("prelude", ids)
        if policy is None or rule.runs_every_round:
            self._run_every_round(state, only_loss and policy is None and rule.stores_every_round)
        elif torch.compiler.is_compiling():
            last = self._run_masking_exits(state, policy)
        else:
            last = self._run_until_exits(state, policy, group)
        found = {name: self._stack(name) for name in self._fields}
        states, logits = found.pop("states"), found.pop("logits", None)
        signals, index = Signals(**found), last
        if index is None:
            index = torch.full_like(ids, rounds - 1) if policy is None else policy.decide(signals)
        return Trajectory(states, logits, signals.gate_logits, signals, index), last

    def _run_every_round(self, state: State, may_skip_codas: bool) -> None:
        states, rounds = [state], self._loop.rounds
        for round_index in range(rounds):
            states.append(self._unroll.run("round", states[-1], round_index))
        known: list[Tensor | None] = [None] * rounds
        if may_skip_codas:  # Under this rule no round's coda reads another's, so any may go first.
            known[-1] = hidden = self._unroll.run("coda", states[-1], rounds - 1)
            if self._unroll.layers["coda"] and not self._observe.has_gate(states[-1]):
                known[:-1] = [self._not_run(hidden)] * (rounds - 1)
        logits = None
        for k in range(rounds):
            _, logits = self._read(states[k + 1], states[k], logits, k, None, known[k])

    def _run_until_exits(
        self, first: State, policy: Policy, group: "dist.ProcessGroup | None"
    ) -> Tensor:
        def step(carried: Any, round_index: int) -> tuple[Any, Signals]:
            previous, tokens, logits = carried
            running = None if len(tokens) == len(self._tokens) else tokens
            state = self._unroll.run("round", previous, round_index, running)
            signals, logits = self._read(state, previous, logits, round_index, running)
            return (state, tokens, logits), signals

        tokens = torch.arange(len(self._tokens), device=self._tokens.device)
        return run_adaptive(
            step, (first, tokens, None), policy, self._loop.rounds, group=group
        ).index

    def _run_masking_exits(self, state: State, policy: Policy) -> Tensor:
        """The same exits with fixed shapes: an exited token is still computed, but masked."""
        index, logits, running = torch.zeros_like(self._tokens), None, None
        memory = policy.start(len(index), index.device)
        for round_index in range(self._loop.rounds):
            previous, state = state, self._unroll.run("round", state, round_index, running)
            signals, logits = self._read(state, previous, logits, round_index, running)
            if round_index + 1 < self._loop.rounds:
                memory, stop = policy.step(memory, signals, round_index)
                check_stop(stop, len(index))
                running = ~stop if running is None else running & ~stop
                index = index + running
        return index

    def _read(
        self,
        state: State,
        previous: State,
        previous_logits: Tensor | None,
        round_index: int,
        running: Tensor | None,
        hidden: Tensor | None = None,
    ) -> tuple[Signals, Tensor | None]:
        """Keeps a round's results. Returns its signals, and its logits if the next needs them."""
        if hidden is None:
            hidden = self._unroll.run("coda", state, round_index, running)
        observe = self._observe
        logits = self._model.lm_head(hidden) if observe.needs_logits else None
        signals = observe(state, tensors_of(previous)[0], logits, previous_logits, round_index == 0)
        found = {"states": hidden, **present(signals)}
        if self._keeps_logits and logits is not None:
            found["logits"] = logits
        for name, values in found.items():
            if running is not None and running.dtype is torch.bool:
                values = keep_where(running, values, self._not_run(values))
            elif running is not None:
                with without_autocast(values):
                    values = self._not_run(values).index_put((running,), values)
            self._fields.setdefault(name, []).append(values)
        return signals, logits.detach() if logits is not None and observe.compares_logits else None

    def _not_run(self, like: Tensor) -> Tensor:
        nothing = like.new_full((), torch.nan if like.is_floating_point() else -1)
        return nothing.expand(len(self._tokens), *like.shape[1:])

    def _stack(self, name: str) -> Tensor:
        rounds = self._fields[name]
        not_run = [self._not_run(rounds[0])] * (self._loop.rounds - len(rounds))
        with without_autocast(rounds[0]):
            return torch.stack(rounds + not_run, 1)


def unpacked(packed: Trajectory, tokens: PackedTokens) -> Trajectory:
    with without_autocast(packed.index):
        signals = Signals(**{k: tokens.unpack(x, 0) for k, x in present(packed.signals).items()})
        logits, losses = (
            None if x is None else tokens.unpack(x, 0) for x in (packed.logits, packed.round_losses)
        )
        states, index = tokens.unpack(packed.states, 0), tokens.unpack(packed.index, -1)
    return Trajectory(states, logits, signals.gate_logits, signals, index, packed.loss, losses)
