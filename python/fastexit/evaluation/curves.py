"""The exact curve of accuracy, or loss, against rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import result_dtype
from fastexit._core.limits import as_size
from fastexit._core.signals import Signals, present
from fastexit.evaluation import sorted_keys
from fastexit.evaluation.recording import Recording
from fastexit.evaluation.reports import shown, table
from fastexit.evaluation.rows import Group, Rows, as_rows
from fastexit.evaluation.shards import Extent, from_every_rank, from_every_shard
from fastexit.evaluation.thresholds import ThresholdRule, make_policy, rule_for
from fastexit.policies import FixedDepth, Policy

PRINTED_POINTS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`. Each tensor is on the CPU, with one value a point of the curve.

    It prints as a table. Figures are None when their labels, `correct` or `loss`, were not given.
    """

    kind: type[Policy]
    thresholds: Tensor
    """The policy's setting: int64 for `FixedDepth` and `Patience`, otherwise float64."""
    accuracy: Tensor | None
    mean_rounds: Tensor
    harm: Tensor | None
    """The share of rows that are right at full depth, and wrong here."""
    rows: int
    final_accuracy: float | None
    oracle_accuracy: float | None
    cache_rule: str | None
    min_rounds: int
    loss: Tensor | None = None
    final_loss: float | None = None
    oracle_loss: float | None = None

    def __len__(self) -> int:
        return len(self.thresholds)

    def policy(self, point: int) -> Policy:
        """The policy that gives exactly this point's figures."""
        policy = make_policy(self.kind, self.thresholds[point].item(), self.min_rounds)
        return policy.for_rule(self.cache_rule)

    def __repr__(self) -> str:
        points: Sequence[int] = range(len(self))
        title = f"{self.kind.__name__} on {self.rows:,} rows"
        title += "" if self.cache_rule is None else f", under cache rule {self.cache_rule!r} only"
        if len(self) > PRINTED_POINTS:
            points = self._spread(PRINTED_POINTS)
            title += f": {len(points)} of {len(self):,} points"
        names = [x for x in ("mean_rounds", "accuracy", "loss") if getattr(self, x) is not None]
        lines = [["point", "setting", *(name.replace("_", " ") for name in names)]]
        for k in points:
            figures = (shown(name, getattr(self, name)[k].item()) for name in names)
            lines.append([str(k), f"{self.thresholds[k].item():.6g}", *figures])
        for label, prefix in ("full depth", "final"), ("oracle", "oracle"):
            figures = (shown(name, getattr(self, f"{prefix}_{name}")) for name in names[1:])
            lines.append([label, "", "", *figures])
        return f"{title}\n{table(lines)}"

    def _spread(self, count: int) -> list[int]:
        """Up to `count` points, evenly spaced in mean rounds."""
        least, most = self.mean_rounds.aminmax()
        targets = torch.linspace(least, most, count, dtype=torch.float64, device="cpu")
        return sorted({int((self.mean_rounds - x).abs().argmin()) for x in targets})


class SweptRows(NamedTuple):
    """A sweep, with this rank's rows and the limits that the tests of a guarantee need."""

    sweep: Sweep
    rows: Rows
    rule: ThresholdRule
    limits: Tensor


def _candidates(rule: ThresholdRule, shards: Sequence[Tensor]) -> Tensor:
    """One setting for each outcome that a setting can have, most cautious first.

    Each lies halfway between two keys, so that a rerun's last bits do not change its decisions.
    """
    keys = (
        shards[0]
        if len(shards) == 1
        else sorted_keys.sort(torch.cat(list(shards))).unique_consecutive()
    )
    cautious, eager = rule.ends()
    low, high = keys[:-1], keys[1:]
    middle = low / 2 + high / 2
    halfway = rule.settings(torch.where(middle < high, middle, low))
    # Where settings are coarser than keys, the midpoint may round out of its gap. Use the low end.
    reached = rule.limits(halfway, keys.dtype)
    inner = torch.where((reached >= low) & (reached < high), halfway, rule.settings(low))
    # A setting just past 0 would be subnormal, and a process that flushes those would read it as 0.
    tiny = torch.finfo(keys.dtype).tiny
    last = rule.settings(keys[-1:].masked_fill(keys[-1:].abs() < tiny, tiny))
    settings = torch.cat([inner.new_tensor([cautious]), inner, last, inner.new_tensor([eager])])
    settings = settings.clamp_(min(cautious, eager), max(cautious, eager))
    outcome = sorted_keys.count_within(keys, rule.limits(settings, keys.dtype))
    is_new = outcome.diff(prepend=outcome.new_tensor([-1])) != 0
    return torch.from_numpy(settings.numpy()[is_new.numpy()])


def _as_settings(thresholds: Any, rule: ThresholdRule, make: Callable[[float], Policy]) -> Tensor:
    if isinstance(thresholds, Sequence):  # A range takes no memory until it is read.
        as_size("the number of thresholds", len(thresholds), least=0)
    settings = torch.as_tensor(thresholds, dtype=torch.float64, device="cpu").detach().clone()
    if settings.dim() != 1 or not len(settings):
        raise ValueError(
            f"thresholds must list at least one value, shape [n], got {list(settings.shape)}"
        )
    if rule.is_count and (settings.frac() != 0).any():
        raise ValueError(f"thresholds must be whole numbers here, got {thresholds!r:.60}")
    for extreme in settings.aminmax():  # The policy knows its own range.
        make(int(extreme) if rule.is_count else float(extreme))
    return settings


def _fixed_sums(right: Tensor | None, loss: Tensor | None) -> dict[str, float]:
    """The sums at full depth and for the oracle, which no setting changes."""
    sums: dict[str, float] = {}
    if right is not None:
        sums["final_accuracy"] = int(right[-1].count_nonzero())
        sums["oracle_accuracy"] = int(right.view(torch.uint8).amax(0).count_nonzero())
    if loss is not None:
        sums["final_loss"] = float(loss[:, -1].cpu().sum(dtype=torch.float64))
        sums["oracle_loss"] = float(loss.amin(-1).cpu().sum(dtype=torch.float64))
    return sums


def _widened(loss: Tensor) -> Tensor:
    """NumPy has no bfloat16."""
    return loss.to(result_dtype(loss.dtype)) if loss.is_floating_point() else loss


def sweep_rows(
    kind: type[Policy], read: Callable[[], Rows], thresholds: Any, min_rounds: int, group: Group
) -> SweptRows:
    """Assumes that no exit changes another row. The caller checks that the cache rule agrees."""
    rows: Rows
    rule: ThresholdRule
    dtype: torch.dtype
    count: Callable[[Tensor], sorted_keys.Sums]

    def on_this_shard() -> tuple[Extent, tuple[dict[str, float], Tensor]]:
        nonlocal rows, rule, dtype, count
        rows = read()
        rule = rule_for(kind, min_rounds, rows.signals)
        # Reading no rows gives the dtype, and names a missing signal on an empty shard too.
        dtype = rule.keys(rows.signals[:0]).dtype
        rows.check_full_depth("a sweep")
        rows.check_depth(f"a policy with min_rounds={min_rounds}", min_rounds)
        right = None if rows.correct is None else sorted_keys.rounds_first(rows.correct)
        loss = None if rows.loss is None else _widened(rows.loss)
        fields = ", ".join(
            x for x in present(rows.signals) if x.startswith(tuple(rule.probe.needs))
        )
        request = f"{kind.__name__} from round {min_rounds} on [{fields}] in {dtype}"
        if thresholds is None:
            found = sorted_keys.SortedKeys(
                sorted_keys.least_so_far(rule, rows.signals, dtype), right, loss
            )
            count, points = found.sums, found.distinct_keys()
        else:
            count = partial(sorted_keys.sums_by_block, rule, rows, right, loss)
            points = _as_settings(thresholds, rule, lambda x: make_policy(kind, x, min_rounds))
            if kind is FixedDepth:
                rows.check_depth(f"FixedDepth({int(points.max())})", int(points.max()))
            request += f" at thresholds with hash {hash(tuple(points.tolist()))}"
        return Extent.of(rows, request), (_fixed_sums(right, loss), points)

    extent, parts = from_every_shard(group, on_this_shard)
    shards, points = zip(*parts, strict=True)
    fixed = {name: sum(shard[name] for shard in shards) for name in shards[0]}
    settings = _candidates(rule, points) if thresholds is None else points[0]
    limits = rule.limits(settings, dtype)
    sums = sorted_keys.add(from_every_rank(group, partial(count, limits)))
    figures: dict[str, Any] = dict.fromkeys(
        ("accuracy", "harm", "final_accuracy", "oracle_accuracy")
    )
    figures |= {name: total / extent.rows for name, total in fixed.items()}
    if "harmed" in sums:
        right = sums.pop("rescued").sub_(sums["harmed"]).add_(fixed["final_accuracy"])
        figures["accuracy"] = right.double().div_(extent.rows)
        figures["harm"] = sums.pop("harmed").double().div_(extent.rows)
    if "loss" in sums:
        figures["loss"] = sums["loss"].add_(fixed["final_loss"]).div_(extent.rows)
    curve = Sweep(
        kind=kind,
        thresholds=settings.long() if rule.is_count else settings,
        mean_rounds=(extent.rows * extent.rounds - sums["saved"]).double().div_(extent.rows),
        rows=extent.rows,
        cache_rule=extent.cache_rule,
        min_rounds=min_rounds,
        **figures,
    )
    return SweptRows(curve, rows, rule, limits)


def sweep(
    kind: type[Policy],
    signals: Signals | Recording,
    correct: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    loss: Tensor | None = None,
    thresholds: Sequence[float] | Tensor | None = None,
    min_rounds: int = 1,
    group: Group = None,
) -> Sweep:
    """The accuracy, loss and mean rounds of the policy class `kind`, at every setting.

    By default the settings come from the data: one for each distinct outcome, most cautious first.
    `thresholds` gives your own, in any order. The other arguments are `evaluate`'s. Every row
    must have run every round. Where an exit changes later tokens, only `FixedDepth` can be swept.

    >>> from fastexit.policies import CdfThreshold
    >>> signals = Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> curve = sweep(CdfThreshold, signals, torch.tensor([False, True, True, False]))
    >>> curve.mean_rounds.tolist(), curve.accuracy.tolist()
    ([4.0, 3.0, 2.0, 1.0], [0.0, 1.0, 1.0, 0.0])
    """
    swept = sweep_rows(
        kind,
        partial(as_rows, signals, mask, group, correct=correct, loss=loss),
        thresholds,
        min_rounds,
        group,
    )
    from_every_rank(group, partial(swept.rows.check_every_setting, "a sweep", kind))
    return swept.sweep
