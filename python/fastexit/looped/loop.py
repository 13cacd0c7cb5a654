"""The settings of one run. Training, recording and decoding all resolve them here."""

from typing import NamedTuple

from torch import nn

from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import as_size
from fastexit.looped.rules import CacheRule, Rule, as_rule
from fastexit.looped.stages import Model
from fastexit.policies.base import Policy, as_policy


class Loop(NamedTuple):
    policy: Policy | None
    rule: Rule
    rounds: int


def resolve_loop(
    model: Model, policy: object, cache_rule: CacheRule | None, max_rounds: int | None
) -> Loop:
    """What is None comes from the model."""
    if not isinstance(getattr(model, "lm_head", None), nn.Module):
        raise TypeError(
            f"{type(model).__name__} needs a module named lm_head, which maps the result of "
            "run_coda to logits, such as nn.Linear(hidden, vocabulary)"
        )
    rule = as_rule("cache_rule", model.cache_rule if cache_rule is None else cache_rule)
    rounds = as_size("max_rounds", model.rounds if max_rounds is None else max_rounds, MAX_ROUNDS)
    if policy is None:
        return Loop(None, rule, rounds)
    checked = as_policy("policy", policy)
    if (fewest := checked.depths[0]) > rounds:
        raise ValueError(
            f"{checked!r} asks for {fewest} rounds, and the loop has {rounds}: "
            f"pass max_rounds={fewest} to run that many"
        )
    if not checked.is_live and not rule.runs_every_round:
        raise TypeError(
            f"{checked!r} chooses in hindsight and cannot run live, as the cache rule "
            f"{rule.name!r} needs: use cache_rule='full'"
        )
    return Loop(checked, rule, rounds)
