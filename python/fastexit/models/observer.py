"""The signals of one round of the decoder. Only those that are needed are computed."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from fastexit._core.signals import NEED_PREVIOUS_ROUND, Signals
from fastexit.ops.signals import readout_signals, state_change

READOUT_SIGNALS = frozenset({"answer", "confidence", "margin", "entropy", "kl"})
STATE_SIGNALS = frozenset({"distance", "relative_change", "cosine"})
Head = Callable[[Tensor], Tensor]


def _fields(result: object, names: Collection[str]) -> dict[str, Tensor]:
    """Older versions of torch.compile cannot trace `vars`."""
    return {name: x for name in sorted(names) if (x := getattr(result, name)) is not None}


class Observer:
    def __init__(self, gate: Head | None, readout: Head, needs: Collection[str]) -> None:
        self._gate, self.readout = gate, readout
        self._reads_out = not READOUT_SIGNALS.isdisjoint(needs)
        # A policy that needs nothing still takes the shape of the batch from some signal.
        has_no_other = gate is None and not self._reads_out
        self._compares_states = has_no_other or not STATE_SIGNALS.isdisjoint(needs)
        self.compares_logits = "kl" in needs

    def __call__(
        self,
        state: Tensor,
        previous: Tensor,
        previous_logits: Tensor | None,
        is_first: bool | Tensor,
    ) -> tuple[Signals, Tensor | None]:
        """The signals, and the logits if they took any. `is_first` marks tokens in round 1."""
        found = {} if self._gate is None else {"gate_logits": self._gate(state)[:, 0]}
        logits = None
        if self._reads_out:
            logits = self.readout(state)
            readout = readout_signals(logits, previous_logits if self.compares_logits else None)
            found.update(_fields(readout, READOUT_SIGNALS))
            if self.compares_logits and previous_logits is None:
                found["kl"] = torch.full_like(readout.entropy, torch.nan)
        if self._compares_states:
            found.update(_fields(state_change(state, previous), STATE_SIGNALS))
        if is_first is not False:
            for name in sorted(NEED_PREVIOUS_ROUND & found.keys()):
                mask = state.new_ones((), dtype=torch.bool) if is_first is True else is_first
                found[name] = found[name].masked_fill(mask, torch.nan)
        return Signals(**found), logits
