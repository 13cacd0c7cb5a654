"""The rows that a call scores: masked, flattened, and with their unrun rounds known."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_values
from fastexit._core.signals import Signals, recorded_like
from fastexit.evaluation import unrun
from fastexit.evaluation.recording import Recording, counted_rows


@dataclass(frozen=True, eq=False)
class Rows:
    """A `Recording`'s fields, each [rows, rounds] or [rows]."""

    signals: Signals
    correct: Tensor | None
    loss: Tensor | None
    cluster: Tensor | None
    by: Tensor | None
    cache_rule: str | None
    rounds_run: Tensor | None
    """On the CPU. None when every row ran every round."""
    is_inferred: bool

    @property
    def shape(self) -> torch.Size:
        return recorded_like(self.signals).shape

    def ran(self) -> Tensor:
        """[rows, rounds], on the CPU."""
        if self.rounds_run is None:
            return torch.ones((), dtype=torch.bool, device="cpu").expand(self.shape)
        return torch.arange(self.shape[1], device="cpu") < self.rounds_run[:, None]

    def without(self, labels: Iterable[str]) -> "Rows":
        nothing: dict[str, Any] = dict.fromkeys(labels)
        return replace(self, **nothing)

    def check_whole(self, reader: str) -> None:
        if self.rounds_run is not None:
            raise unrun.refusal(reader, self.rounds_run < self.shape[1], self.is_inferred)


def _as_recording(
    signals: Signals | Recording, mask: Tensor | None, labels: dict[str, Any]
) -> Recording:
    if not isinstance(signals, Recording):
        if not labels.keys() & {"correct", "loss"}:
            raise TypeError("give signals and correct or loss=, or a Recording in place of them")
        return Recording(signals, mask=mask, **labels)
    for name in ("correct", "loss"):
        if name in labels and getattr(signals, name) is not None:
            raise TypeError(f"a Recording holds its own {name}, but another was given too")
    if mask is not None and signals.mask is not None:
        mask = replace(signals, mask=mask).mask
        assert mask is not None
        mask = mask & signals.mask
    return replace(signals, mask=signals.mask if mask is None else mask, **labels)


def as_rows(signals: Signals | Recording, mask: Tensor | None, **labels: Tensor | None) -> Rows:
    """The counted rows of a call that was given either a recording or its parts."""
    given = _as_recording(signals, mask, {name: x for name, x in labels.items() if x is not None})
    flat = counted_rows(given)
    rounds_run, is_inferred = flat.rounds_run, flat.rounds_run is None
    if is_inferred:
        rounds_run = unrun.infer_rounds_run(flat.signals, flat.cache_rule)
    if rounds_run is not None:
        is_whole = (rounds_run == recorded_like(flat.signals).shape[1]).all()
        rounds_run = None if is_whole else rounds_run.cpu()
    fields = flat.signals, flat.correct, flat.loss, flat.cluster, flat.by, flat.cache_rule
    rows = Rows(*fields, rounds_run, is_inferred)
    if given.loss is not None and rows.loss is not None and not rows.loss.sum().isfinite():
        _check_loss(given.loss, given.mask, rows.ran())
    return rows


def _check_loss(loss: Tensor, mask: Tensor | None, ran: Tensor) -> None:
    """On the tensor as it was given, so that the error's position is the user's."""
    is_read = torch.zeros(loss.shape, dtype=torch.bool, device=loss.device)
    if mask is None:
        is_read.view(ran.shape).copy_(ran)
    else:
        is_read[mask] = ran.to(loss.device)
    check_values(
        "loss must be finite in every round that ran",
        loss.masked_fill(~is_read, 0),
        lambda values: ~values.isfinite(),
        ". Clamp it, mask that row, or say which rounds ran with Recording(..., rounds_run=)",
    )
