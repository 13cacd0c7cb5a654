"""Times each frozen rule as it runs, from token ids to answers."""

from time import perf_counter

import fastexit as fx
from fastexit.policies import Policy
from tqdm.auto import tqdm

from examples.questions.prompts import Encoded

TURN_QUESTIONS = 16


def time_rules(
    model: fx.LoopedModel, rules: dict[str, Policy], questions: Encoded, max_rounds: int
) -> dict[str, dict[str, float]]:
    """Times each question once. The rules take turns, so that noise affects them all alike."""
    count = len(questions.prompts)
    totals = {name: {"questions": count, "seconds": 0.0, "rounds": 0} for name in rules}
    model.choose(questions.prompts[:1], questions.choices[:1], progress=False)
    for turn, first in enumerate(tqdm(range(0, count, TURN_QUESTIONS), "timing", leave=False)):
        prompts, choices, _ = (part[first : first + TURN_QUESTIONS] for part in questions)
        # The first rule to run a shape pays for allocating it, so the order alternates.
        for name in reversed(rules) if turn % 2 else rules:
            start = perf_counter()
            chosen = model.choose(
                prompts, choices, policy=rules[name], max_rounds=max_rounds, progress=False
            )
            totals[name]["rounds"] += int((chosen.index + 1).sum())  # This waits for a GPU.
            totals[name]["seconds"] += perf_counter() - start
    return totals
