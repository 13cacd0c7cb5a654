"""The rows that a call scores: masked, flattened, and with their unrun rounds known."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.checks import check_values
from fastexit._core.signals import Signals, recorded_like
from fastexit.evaluation import clusters, unrun
from fastexit.evaluation.names import Names
from fastexit.evaluation.recording import Recording, counted_rows, policy_name
from fastexit.policies import FixedDepth, Policy

Group = Any  # A torch.distributed.ProcessGroup, or None. Some builds of torch lack the class.
# The cache rules under which a token's exit changes nothing that later tokens read.
INDEPENDENT_RULES = ("full", "share_first")


@dataclass(frozen=True, eq=False)
class Rows:
    """A `Recording`'s fields, each [rows, rounds] or [rows]."""

    signals: Signals
    correct: Tensor | None
    loss: Tensor | None
    cluster: Tensor | None
    by: Tensor | Names | None
    choices: Tensor | None
    cache_rule: str | None
    policy: Policy | str | None
    rounds_run: Tensor | None
    """On the CPU. None when every row ran every round."""
    is_inferred: bool

    @property
    def shape(self) -> torch.Size:
        return recorded_like(self.signals).shape

    @property
    def exits_interact(self) -> bool:
        """Whether one row's exit changes other rows' trajectories."""
        return self.cache_rule not in (None, *INDEPENDENT_RULES)

    @property
    def known_depth(self) -> int:
        """Up to this depth, a row that ran a round shows what a fixed depth would give.

        Masked rows, such as a prompt's tokens, may have left earlier than any that counts. So where
        the policy is known, only the rounds that it always runs are trusted.
        """
        if self.exits_interact and self.policy is not None:
            if isinstance(self.policy, str):
                return 1
            return self.policy.depths[0] if self.policy.is_live else self.shape[1]
        if self.exits_interact and self.rounds_run is not None:
            return int(self.rounds_run.min())
        return self.shape[1]

    def ran(self) -> Tensor:
        """[rows, rounds], on the CPU."""
        if self.rounds_run is None:
            return torch.ones((), dtype=torch.bool, device="cpu").expand(self.shape)
        return torch.arange(self.shape[1], device="cpu") < self.rounds_run[:, None]

    def without(self, labels: Iterable[str]) -> "Rows":
        nothing: dict[str, Any] = dict.fromkeys(labels)
        return replace(self, **nothing)

    def check_full_depth(self, reader: str) -> None:
        if self.rounds_run is not None:
            raise unrun.refusal(reader, self.rounds_run < self.shape[1], self.is_inferred)

    def check_depth(self, reader: str, depth: int) -> None:
        if depth > self.shape[1]:
            raise ValueError(
                f"{reader} runs at least {depth} rounds, but the recording has {self.shape[1]}: "
                f"record with max_rounds={depth}"
            )

    def check_every_setting(self, reader: str, kind: type[Policy]) -> None:
        """Raises unless these rows can score every policy of the class `kind`."""
        self.check_full_depth(reader)
        if self.exits_interact and (kind is not FixedDepth or self.known_depth < self.shape[1]):
            raise self.refusal(f"each {kind.__name__} that {reader} tries")

    def refusal(self, wanted: str) -> ValueError:
        made = "at full depth" if self.rounds_run is None else "with other exits"
        made = made if self.policy is None else f"with {policy_name(self.policy)}"
        return ValueError(
            f"under the cache rule {self.cache_rule!r} an exit changes later tokens, so a "
            f"recording made {made} cannot score {wanted}. Record with the policy that you score, "
            "as in model.record(ids, policy=policy). To calibrate, pass a function that does: "
            "calibrate(kind, lambda policy: model.record(ids, policy=policy), ...)"
        )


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


def as_rows(signals: Signals | Recording, mask: Tensor | None, group: Group, **labels: Any) -> Rows:
    """The counted rows of a call that was given either a recording or its parts."""
    given = _as_recording(signals, mask, {name: x for name, x in labels.items() if x is not None})
    flat = counted_rows(given)
    rounds_run, is_inferred = flat.rounds_run, flat.rounds_run is None
    if is_inferred:
        rounds_run = unrun.infer_rounds_run(flat.signals, flat.cache_rule)
    if rounds_run is not None:
        is_full_depth = (rounds_run == recorded_like(flat.signals).shape[1]).all()
        rounds_run = None if is_full_depth else rounds_run.cpu()
    cluster = flat.cluster
    if group is not None and cluster is not None and clusters.is_local(cluster):
        cluster = cluster * dist.get_world_size(group) + dist.get_rank(group)
    kept = {name: getattr(flat, name) for name in ("correct", "loss", "by", "choices", "policy")}
    rows = Rows(
        flat.signals,
        **kept,
        cluster=cluster,
        cache_rule=flat.cache_rule,
        rounds_run=rounds_run,
        is_inferred=is_inferred,
    )
    if given.loss is not None and rows.loss is not None and not rows.loss.sum().isfinite():
        _check_loss(given.loss, given.mask, rows.ran())
    return rows


def _check_loss(loss: Tensor, mask: Tensor | None, ran: Tensor) -> None:
    """Checks the tensor as the user gave it, so that the error shows a position in that one."""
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
