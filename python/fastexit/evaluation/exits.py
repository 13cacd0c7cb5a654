"""Where a policy exits in each recorded row, if the recording can score that policy."""

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_tensor, check_dtype
from fastexit.evaluation import unrun
from fastexit.evaluation.recording import policy_name
from fastexit.evaluation.rows import Rows
from fastexit.ops.halt import exit_mass
from fastexit.policies import Policy, Sampled
from fastexit.policies.base import describe
from fastexit.policies.gates import gate_keywords


def name_of(policy: Policy | None) -> str:
    return "recorded exits" if policy is None else describe(policy)


def fixed_depth(policy: Policy | None, rows: Rows) -> int | None:
    """The rounds that `policy` runs, if it declares the same for every row."""
    if policy is None:
        return None
    fewest, most = policy.depths if policy.is_live else (rows.shape[1], rows.shape[1])
    return fewest if fewest == most else None


def _exit_mass(policy: Sampled, rows: Rows) -> Tensor:
    mass = exit_mass(**gate_keywords(rows.signals, policy.min_rounds, policy)).cpu().double()
    # What is left at a NaN gate exits at the last round.
    unknown = mass[:, -1].isnan()
    mass[unknown, -1] = (1 - mass[unknown, :-1].nansum(-1)).clamp(min=0)
    mass = mass.nan_to_num()
    return mass / mass.sum(-1, keepdim=True)


def _decided(policy: Policy, rows: Rows) -> Tensor:
    count, rounds = rows.shape
    index = policy.decide(rows.signals)
    check_dtype(
        f"the index from {describe(policy)}", as_tensor("decide's index", index), INTEGER_DTYPES
    )
    if index.shape != (count,) or ((index < 0) | (index >= rounds)).any():
        raise ValueError(
            f"{describe(policy)}'s decide must give one index from 0 to {rounds - 1} a row"
        )
    return index.cpu()


def _index(policy: Policy | None, rows: Rows) -> Tensor:
    recorded = rows.ran().sum(-1) - 1
    if policy is None:
        return recorded
    has_run = rows.exits_interact and policy.is_live and policy == rows.policy
    if has_run and (rows.rounds_run is not None or not rows.is_inferred):
        return recorded  # Deciding again could round, or sample, differently.
    index = _decided(policy, rows)
    if rows.rounds_run is not None:
        lacking = index > recorded
        # Its expected score needs every round, unless it repeats the exits that were recorded.
        if type(policy) is Sampled and not index.equal(recorded):
            lacking = rows.rounds_run < rows.shape[1]
        if lacking.any():
            advice = " To score the exits that were recorded, pass None as the policy."
            raise unrun.refusal(name_of(policy), lacking, rows.is_inferred, advice)
    if has_run or not rows.exits_interact:
        return index
    if (depth := fixed_depth(policy, rows)) is not None:
        is_known = depth <= rows.known_depth
    else:
        # If the recording does not hold its policy, accept one that gives the same exits.
        may_have_run = rows.policy is None or policy_name(rows.policy) == describe(policy)
        is_known = may_have_run and index.equal(recorded)
    if not is_known:
        raise rows.refusal(describe(policy))
    return index


def exit_chances(policy: Policy | None, rows: Rows) -> Tensor:
    """Each row's chance of exiting at each round, on the CPU: bools, unless the policy samples."""
    if policy is not None:
        rows.check_depth(describe(policy), policy.depths[0])
        if not policy.is_live:
            rows.check_full_depth(describe(policy))
    if type(policy) is Sampled and rows.rounds_run is None and not rows.exits_interact:
        return _exit_mass(policy, rows)
    return _index(policy, rows)[:, None] == torch.arange(rows.shape[1], device="cpu")
