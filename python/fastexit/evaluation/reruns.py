"""Calibrating where an exit changes later tokens, by running the model for each candidate."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from fastexit.evaluation.constraints import Constraint
from fastexit.evaluation.curves import SweptRows
from fastexit.evaluation.guarantees import Excess
from fastexit.evaluation.recording import check_one_cache_rule
from fastexit.evaluation.rows import Group, Rows
from fastexit.evaluation.search import Decision, Outcome, Search, first_within, last_to_pass
from fastexit.evaluation.shards import from_every_rank
from fastexit.policies import Policy

# The shares of the rounds that the candidates would save on the full-depth recording. They are
# dense at first, since exits cost more than that recording suggests and a limit is soon reached.
SAVINGS = (0, 0.02, 0.05, 0.09, 0.14, 0.2, 0.27, 0.35, 0.45, 0.55, 0.7, 0.85, 1)


class Reruns:
    """`read` runs the model with a policy. The full-depth `swept` only gives candidates."""

    def __init__(self, swept: SweptRows, read: Callable[[Policy], Rows], group: Group) -> None:
        self._swept, self._read, self._group = swept, read, group

    def outcome(self, policy: Policy) -> Outcome:
        found: list[Rows] = []
        from_every_rank(self._group, lambda: found.append(self._paired(self._read(policy))))
        return Outcome.of(policy, found[0], self._group)

    def _paired(self, rows: Rows) -> Rows:
        first = self._swept.rows
        check_one_cache_rule([first.cache_rule, rows.cache_rule])
        own, others = ([] if x.cluster is None else x.cluster.tolist() for x in (rows, first))
        if rows.shape != first.shape or own != others:
            raise ValueError(
                "the function must record the same rows and clusters for every policy, but gave "
                f"{list(first.shape)} at full depth, and then others of {list(rows.shape)}"
            )
        return rows

    def _candidates(self, *budgets: float) -> list[int]:
        """From the signals alone, most cautious first."""
        most, least = self._swept.sweep.mean_rounds[[0, -1]].tolist()
        savings = (most - share * (most - least) for share in SAVINGS)
        return first_within(self._swept.sweep, [*savings, *budgets])

    def _with_progress(self, points: list[int]) -> Iterator[int]:
        from tqdm.auto import tqdm

        # With disable=None the bar shows on a terminal, and stays out of logs.
        yield from tqdm(points, "calibrating", leave=False, disable=None, unit="candidate")

    def cheapest(self, search: Search) -> int:
        curve, tried = self._swept.sweep, []

        @cache
        def decision(point: int) -> Decision:
            run = self.outcome(curve.policy(point))
            excesses: dict[str, Excess] = search.of_run(run)
            tried.append(excesses)
            rounds = curve.mean_rounds.new_tensor([run.mean_rounds])
            return next(search.decisions(excesses, search.passes(excesses), [0], rounds))

        points, found = self._candidates(*curve.mean_rounds[search.starts].tolist()), []
        for start in search.starts:
            later = self._with_progress([k for k in points if k >= start])
            found.append(last_to_pass((k, decision(k)) for k in later))
        if not (passed := [point for point in found if point is not None]):
            raise search.refusal(search.shortfall(tried))
        return max(passed)

    def curve(self, constraint: Constraint) -> tuple[list[int], Tensor, Tensor]:
        """The candidates, with the mean rounds and the mean loss that each really has."""
        budget, figures = constraint.max_mean_rounds, []
        points = self._candidates(*([] if budget is None else [budget]))
        for point in self._with_progress(points):
            run = self.outcome(self._swept.sweep.policy(point))
            [loss] = run.losses.values()
            total = sum(from_every_rank(self._group, partial(float, loss.sum())))
            figures.append([run.mean_rounds, total / self._swept.sweep.rows])
        mean_rounds, losses = torch.tensor(figures, dtype=torch.float64, device="cpu").T
        return points, mean_rounds, losses
