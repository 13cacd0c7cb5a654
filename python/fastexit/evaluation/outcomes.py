"""A policy's outcome in each row. Columns are named for the fields of a report."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastexit.evaluation.exits import exit_chances
from fastexit.evaluation.rows import Rows
from fastexit.evaluation.totals import EXTREME_DECAY, Columns
from fastexit.policies import Policy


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


def _of_guessing(answer: Tensor, choices: Tensor, accuracy: Tensor) -> Columns:
    """What the oracle would find if a row's different answers were random guesses."""
    different = 1 + (answer.long().sort(-1).values.diff() != 0).sum(-1).double()
    if (different > choices).any():
        row = int((different > choices).nonzero()[0])
        raise ValueError(
            f"choices must count every possible answer, but counted row {row} has "
            f"{different[row]:.0f} different answers and choices={int(choices[row])}"
        )
    others = (different - 1) / (choices - 1).clamp(min=1)
    return {
        "chance_oracle_accuracy": different / choices,
        "chance_oracle_gap": (1 - accuracy.double()) * others,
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
    """The number of rows whose rounds differ at all."""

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
        """How far two policies' losses may differ in one row.

        While few rows vary, `widest` underestimates that, so a share of the whole range is used.
        """
        return max(self.widest, (self.most - self.least) * EXTREME_DECAY**self.varying)


def outcomes(policy: Policy | None, rows: Rows) -> Columns:
    """A column is meaningless where it reads a round that the column "unknown" marks."""
    exits, (count, rounds) = exit_chances(policy, rows), rows.shape
    number = torch.arange(1, rounds + 1, dtype=torch.int32, device="cpu")
    columns = {
        "rows": torch.ones(count, dtype=torch.bool, device="cpu"),
        "mean_rounds": (exits * number).sum(-1),
        "exit_histogram": exits,
        "unknown": ~rows.ran() | (number > rows.known_depth),
        "incomplete": ~rows.ran()[:, -1],
    }
    if policy is not None and not policy.is_live:
        columns["mean_rounds"].fill_(rounds)
    if rows.correct is not None:
        columns |= _of_answers(exits, rows.correct.cpu(), number)
    if rows.choices is not None and rows.signals.answer is not None:
        choices = rows.choices.cpu().where(rows.ran()[:, -1], rounds)  # A -1 is not an answer.
        columns |= _of_guessing(rows.signals.answer.cpu(), choices, columns["accuracy"])
    if rows.loss is not None:
        loss = known_loss(rows)
        columns["loss"], columns["round_loss"] = (exits * loss).sum(-1), loss
        columns["final_loss"], columns["oracle_loss"] = loss[:, -1], loss.amin(-1)
    return columns
