"""The signals of one round of a model. Only those that are needed are computed."""

from collections.abc import Collection

import torch
from torch import Tensor

from fastexit._core.signals import GATE, NEED_PREVIOUS_ROUND, Signals, present
from fastexit.looped.stages import Model, State, tensors_of
from fastexit.ops.signals import readout_signals, state_change
from fastexit.policies.base import Policy

READOUT_SIGNALS = frozenset({"answer", "confidence", "margin", "entropy", "kl"})
STATE_SIGNALS = frozenset({"distance", "relative_change", "cosine"})
# What a policy may need from `exit_signals`: the field that gives it, and its name in an error.
_OWN = {
    **dict.fromkeys((GATE, "gate_logits", "gate_probs"), ("gate_logits", "an exit gate")),
    "score": ("score", "a score"),
}


def _fields(result: object, names: Collection[str]) -> dict[str, Tensor]:
    """Older versions of torch.compile cannot trace `vars`."""
    return {name: x for name in sorted(names) if (x := getattr(result, name)) is not None}


class Observer:
    """Computes the model's own signals, those that `policy` needs, and those in `also`."""

    def __init__(self, model: Model, policy: Policy | None, also: Collection[str] = ()) -> None:
        self._model, self._policy = model, policy
        needs = [*also, *(() if policy is None else policy.needs)]
        self._own_needs = [_OWN[name] for name in sorted(_OWN) if name in needs]
        self._compares_states = not STATE_SIGNALS.isdisjoint(needs)
        self.needs_logits = not READOUT_SIGNALS.isdisjoint(needs)
        self.compares_logits = "kl" in needs

    def __call__(
        self,
        state: State,
        previous: Tensor,
        logits: Tensor | None,
        previous_logits: Tensor | None,
        is_first: bool | Tensor,
    ) -> Signals:
        """`previous` is the looped tensor before this round. `is_first` marks tokens in round 1."""
        looped, found = tensors_of(state)[0], {}
        own = self._own_signals(state, looped.shape[0])
        if logits is not None:
            readout = readout_signals(logits, previous_logits if self.compares_logits else None)
            found.update(_fields(readout, READOUT_SIGNALS))
            if self.compares_logits and previous_logits is None:
                found["kl"] = torch.full_like(readout.entropy, torch.nan)
        # A policy that needs nothing still takes the shape of the batch from some signal.
        if self._compares_states or not (own or found):
            change = state_change(looped.flatten(1), previous.flatten(1).to(looped.dtype))
            found.update(_fields(change, STATE_SIGNALS))
        if is_first is not False:
            for name in [name for name in found if name in NEED_PREVIOUS_ROUND]:
                mask = looped.new_ones((), dtype=torch.bool) if is_first is True else is_first
                found[name] = found[name].masked_fill(mask, torch.nan)
        return Signals(**found, **own)

    def has_gate(self, state: State) -> bool:
        return "gate_logits" in self._own_signals(state, tensors_of(state)[0].shape[0])

    def _own_signals(self, state: State, tokens: int) -> dict[str, Tensor]:
        signals = self._model.exit_signals(state)
        if not isinstance(signals, Signals | None):
            raise TypeError(
                "exit_signals must return fastexit.Signals(gate_logits=..., score=...) or None, "
                f"got {type(signals).__name__}"
            )
        own = {} if signals is None else present(signals)
        for name, values in own.items():
            if name not in ("gate_logits", "score"):
                raise ValueError(f"exit_signals may give gate_logits and score, got {name}")
            if values.shape != (tokens,):
                raise ValueError(
                    f"the {name} of exit_signals must have shape [{tokens}], one value a token, "
                    f"got {list(values.shape)}"
                )
        for name, words in self._own_needs:
            if name not in own:
                raise ValueError(
                    f"{self._policy!r} needs {words}, and this {type(self._model).__name__} has "
                    f"none: its exit_signals gives no {name}. Use a policy on the readout or the "
                    "states, such as EntropyBelow, or none"
                )
        return own
