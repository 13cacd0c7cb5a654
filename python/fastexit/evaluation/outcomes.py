"""What a policy comes to in each row. Columns are named for the fields of a report."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_tensor, check_dtype
from fastexit.evaluation import unrun
from fastexit.evaluation.rows import Rows
from fastexit.evaluation.tallies import DOUBT, Columns
from fastexit.ops.halt import exit_mass
from fastexit.policies import Policy, Sampled
from fastexit.policies.base import describe
from fastexit.policies.gates import gate_keywords
from fastexit.policies.hindsight import Hindsight


def name_of(policy: Policy | None) -> str:
    return "recorded exits" if policy is None else describe(policy)


def _exit_mass(policy: Sampled, rows: Rows) -> Tensor:
    mass = exit_mass(**gate_keywords(rows.signals, policy.min_rounds, policy)).cpu().double()
    # What is left at a NaN gate exits at the last round.
    unknown = mass[:, -1].isnan()
    mass[unknown, -1] = (1 - mass[unknown, :-1].nansum(-1)).clamp(min=0)
    mass = mass.nan_to_num()
    return mass / mass.sum(-1, keepdim=True)


def _index(policy: Policy | None, rows: Rows) -> Tensor:
    count, rounds = rows.shape
    if policy is None:
        return rows.ran().sum(-1) - 1
    index = policy.decide(rows.signals)
    check_dtype(
        f"the index from {describe(policy)}", as_tensor("decide's index", index), INTEGER_DTYPES
    )
    if index.shape != (count,) or ((index < 0) | (index >= rounds)).any():
        raise ValueError(
            f"{describe(policy)}'s decide must give one index from 0 to {rounds - 1} a row"
        )
    return index.cpu()


def _exits(policy: Policy | None, rows: Rows) -> Tensor:
    """Each row's chance of exiting at each round."""
    if isinstance(policy, Hindsight):
        rows.check_whole(describe(policy))
    if type(policy) is Sampled and rows.rounds_run is None:
        return _exit_mass(policy, rows)
    index = _index(policy, rows)
    if rows.rounds_run is not None:
        lacking = index >= rows.rounds_run
        # Its expectation reads every round. Only the very draws that made the recording do not.
        if type(policy) is Sampled and not index.equal(rows.rounds_run - 1):
            lacking = rows.rounds_run < rows.shape[1]
        if lacking.any():
            advice = " To score the exits that were recorded, pass None as the policy."
            raise unrun.refusal(name_of(policy), lacking, rows.is_inferred, advice)
    return index[:, None] == torch.arange(rows.shape[1], device="cpu")


def _of_answers(exits: Tensor, correct: Tensor, number: Tensor) -> Columns:
    def over_exits(chosen: Tensor) -> Tensor:
        return (exits & chosen).any(-1) if exits.dtype is torch.bool else (exits * chosen).sum(-1)

    last_right = (correct * number).amax(-1, keepdim=True)
    ever_right = last_right[:, 0] > 0
    return {
        "accuracy": over_exits(correct),
        "oracle_gap": over_exits(~correct & (last_right > 0)),
        "oracle_accuracy": ever_right,
        "final_accuracy": correct[:, -1],
        "right_then_wrong": ever_right & ~correct[:, -1],
        "never_right": ~ever_right,
        "stopped_early": over_exits(~correct & (number < last_right)),
        "round_accuracy": correct,
    }


def known_loss(rows: Rows) -> Tensor:
    """In float64 on the CPU. A round that did not run repeats the first, so it adds no extreme."""
    assert rows.loss is not None
    loss = rows.loss.cpu().double()
    return loss if rows.rounds_run is None else loss.where(rows.ran(), loss[:, :1])


class LossRange(NamedTuple):
    least: float
    most: float
    widest: float
    """The most that two rounds of one row differ by."""
    varying: int
    """The rows in which any do."""

    @staticmethod
    def of(rows: Rows) -> "LossRange":
        if rows.loss is None or not rows.loss.numel():
            return LossRange(inf, -inf, 0.0, 0)
        least, most = known_loss(rows).aminmax(dim=-1)
        widest, varying = float((most - least).max()), int((most > least).sum())
        return LossRange(float(least.min()), float(most.max()), widest, varying)

    @staticmethod
    def join(parts: Sequence["LossRange"]) -> "LossRange":
        least, most, widest, varying = zip(*parts, strict=True)
        return LossRange(min(least), max(most), max(widest), sum(varying))

    def largest_difference(self) -> float:
        """Of two policies in one row. While few rows vary, they say little of how far one can."""
        return max(self.widest, (self.most - self.least) * DOUBT**self.varying)


def outcomes(policy: Policy | None, rows: Rows) -> Columns:
    """Where a round did not run, the columns that read it are meaningless. "unrun" says where."""
    exits, (count, rounds) = _exits(policy, rows), rows.shape
    number = torch.arange(1, rounds + 1, dtype=torch.int32, device="cpu")
    columns = {
        "rows": torch.ones(count, dtype=torch.bool, device="cpu"),
        "mean_rounds": (exits * number).sum(-1),
        "exit_histogram": exits,
        "unrun": ~rows.ran(),
    }
    if isinstance(policy, Hindsight):
        columns["mean_rounds"].fill_(rounds)
    if rows.correct is not None:
        columns |= _of_answers(exits, rows.correct.cpu(), number)
    if rows.loss is not None:
        loss = known_loss(rows)
        columns["loss"], columns["round_loss"] = (exits * loss).sum(-1), loss
        columns["final_loss"], columns["oracle_loss"] = loss[:, -1], loss.amin(-1)
    return columns
