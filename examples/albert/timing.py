"""Times whole jobs, from tokens to answers."""

from time import perf_counter

import torch
from fastexit.policies import Policy
from torch import nn
from tqdm.auto import tqdm

from examples.albert.exits import classify
from examples.albert.model import Classifier
from examples.albert.sentences import Sentence, batches


def time_policies(
    model: Classifier, gate: nn.Module, rules: dict[str, Policy], data: list[Sentence], rows: int
) -> dict[str, dict[str, float]]:
    """One pass. The rules take turns on each batch, so that a slow moment hits them all alike."""
    parts = batches(data, rows)
    for policy in rules.values():
        classify(model, gate, policy, parts[0])
    totals = {name: torch.zeros(4, dtype=torch.float64) for name in rules}
    for number, batch in enumerate(tqdm(parts, f"timing batches of {rows}", leave=False)):
        # The first to meet a shape pays for its memory.
        for name in reversed(rules) if number % 2 else rules:
            start = perf_counter()
            answers, rounds = classify(model, gate, rules[name], batch)
            seconds = perf_counter() - start
            right, work = answers == batch.labels, rounds * batch.is_token.sum(1)
            totals[name] += torch.tensor([seconds, right.sum(), rounds.sum(), work.sum()])
    tokens = sum(len(sentence.tokens) for sentence in data)
    per = torch.tensor([1, len(data), len(data), tokens])
    fields = "seconds", "accuracy", "mean_rounds", "rounds_per_token"
    return {
        name: dict(zip(fields, (total / per).tolist(), strict=True))
        for name, total in totals.items()
    }
