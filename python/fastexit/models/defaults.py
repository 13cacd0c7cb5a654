"""The keys under which a checkpoint stores end tokens, exit policy, cache rule and objective."""

import json
from collections.abc import Mapping, Sequence
from math import isnan
from typing import Any

from fastexit._core.checks import as_float, as_int
from fastexit.models.config import Config
from fastexit.policies import CdfThreshold, FixedDepth, Policy, json_format

END = "eos_token_id"
STEP, THRESHOLD = "early_exit_step", "early_exit_threshold"
OBJECTIVE, CACHE_RULE, POLICY = "fastexit_objective", "fastexit_cache_rule", "fastexit_policy"
OWN_KEYS = (OBJECTIVE, CACHE_RULE, POLICY)


def end_tokens(given: object) -> list[int]:
    if given is None:
        return []
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    return [as_int(END, token) for token in (given if is_list else [given])]  # type: ignore[attr-defined]


def exit_policy(settings: Mapping[str, Any], config: Config) -> Policy | None:
    """Reads the exit as Ouro's code does: a step is zero-based, and overrides a threshold."""
    step, threshold = settings.get(STEP), settings.get(THRESHOLD)
    if step is not None and 0 <= as_int(STEP, step) < config.rounds:
        return FixedDepth(step + 1)
    if threshold is None:
        return None
    if isnan(threshold := as_float(THRESHOLD, threshold)):
        raise ValueError(f"{THRESHOLD} must be a number, got nan")
    if threshold >= 1:
        return None
    if not config.has_gate:
        raise ValueError(f"{THRESHOLD} needs an exit gate, and the model has none")
    return CdfThreshold(threshold) if threshold > 0 else FixedDepth(1)


def read_policy(saved: object) -> Policy:
    try:
        policy: Policy = json_format.from_json(json.dumps(saved).encode())
    except ValueError as error:
        raise ValueError(f"{POLICY}: {error}") from None
    return policy


def write_policy(settings: dict[str, Any], policy: Policy | None, config: Config) -> None:
    """Uses Ouro's keys if they can express the policy, so that other programs follow it too."""
    if exit_policy(settings, config) == policy:
        return
    for key in (STEP, THRESHOLD):
        settings.pop(key, None)
    if policy is None:
        return
    try:
        saved = json.loads(json_format.to_json(policy))
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot save default_policy: {error}") from None
    theirs: dict[str, Any] = {}
    if isinstance(policy, FixedDepth):
        theirs = {STEP: policy.rounds - 1}
    elif isinstance(policy, CdfThreshold) and config.has_gate:
        theirs = {THRESHOLD: policy.threshold}
    settings |= theirs if exit_policy(theirs, config) == policy else {POLICY: saved}
