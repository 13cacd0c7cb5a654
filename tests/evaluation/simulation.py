"""How often intervals cover, and guarantees hold, on draws from populations of known figures.

`python -m tests.evaluation.simulation` prints the figures behind docs/policies.md.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import fastexit as fx
import torch
from fastexit import policies as p

ROUNDS, LOSS_BOUND, SPOILED = 4, 12.0, 0.1
PAIR = p.ScoreAtLeast(0.5), p.FixedDepth(ROUNDS)


@dataclass(frozen=True)
class Source:
    """Documents of tokens. A token that leaves early may be harmed: wrong, with a higher loss."""

    tokens: int = 1
    uneven: bool = False
    """Lengths are log-normal, and longer documents are harmed more."""
    leaving: float = 0.5
    """The share of tokens that `PAIR`'s first policy lets leave early."""
    wrong: float = 0.3
    harmed: float = 0.2
    spread: float = 0.0
    """The log-normal spread of a document's own rates and losses."""
    failing: float = 0.0
    """The share of documents in which every token leaves, and is harmed."""


SOURCES = {
    "rows": Source(),
    "rows, rare events": Source(leaving=0.012, wrong=0.002, harmed=0.5),
    "documents": Source(50, spread=0.5),
    "documents of uneven length": Source(50, uneven=True, spread=0.5),
    "documents, rare events": Source(50, leaving=0.002, wrong=0.001, spread=1),
    "documents that fail together": Source(50, leaving=0, wrong=0, failing=0.08),
    "those, among ordinary errors": Source(50, spread=0.2, harmed=0.02, failing=0.03),
}


@cache
def population(source):
    """A recording, and each document's first row and length."""
    generator, documents = torch.Generator().manual_seed(0), 4000 if source.tokens > 1 else 100_000

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    def normal():
        return torch.randn(documents, generator=generator)

    length = normal() * source.uneven
    sizes = (source.tokens * length.exp()).ceil().long()
    own = (source.spread * (normal() + length / 2)).exp().repeat_interleave(sizes)
    fails, rows = (uniform(documents) < source.failing).repeat_interleave(sizes), len(own)
    leaves = (uniform(rows) < source.leaving * own) | fails
    is_early = torch.arange(ROUNDS) < ROUNDS - 1
    score = (uniform(rows, ROUNDS) + leaves[:, None]) / 2
    score[:, :2] *= uniform(rows, 2) < 0.5
    harmed = ((uniform(rows) < source.harmed * own * score[:, 2]) | fails)[:, None] & is_early
    correct = (uniform(rows) >= source.wrong * own)[:, None] & ~harmed
    loss = -uniform(rows, 1).log() * own[:, None] - 2 * uniform(rows, ROUNDS).log() * harmed
    whole = fx.Recording(fx.Signals(score=score), correct, loss=loss.clamp(max=LOSS_BOUND))
    return whole, sizes.cumsum(0) - sizes, sizes


def samples(source, draws, trials, clustered=True):
    whole, starts, sizes = population(source)
    generator = torch.Generator().manual_seed(1)
    for _ in range(trials):
        chosen = torch.randint(len(sizes), (draws,), generator=generator)
        cluster, own = torch.repeat_interleave(sizes[chosen]), sizes[chosen]
        rows = torch.arange(len(cluster)) + (starts[chosen] - own.cumsum(0) + own)[cluster]
        cluster = cluster if clustered and source.tokens > 1 else None
        yield fx.Recording(
            whole.signals[rows], whole.correct[rows], None, whole.loss[rows], cluster
        )


def coverage(source, draws, trials, clustered=True):
    """The share of trials in which each 95% interval holds the population's figure."""
    truth, covered = fx.compare(*PAIR, population(source)[0]), Counter()
    for sample in samples(source, draws, trials, clustered):
        found = fx.compare(*PAIR, sample)
        for whole, part in ((truth, found), (truth.policy, found.policy)):
            for name, (low, high) in part.intervals.items():
                covered[name] += low <= getattr(whole, name) <= high
    return {name: count / trials for name, count in covered.items()}


def run(rows, policy):
    """As under copy_exit, exits do harm that the full-depth recording does not show."""
    if policy is None:
        return replace(rows, cache_rule="copy_exit")
    index = policy.decide(rows.signals)
    spoiled = ((index < ROUNDS - 1) & (rows.signals.score[:, -1] * 1000 % 1 < SPOILED))[:, None]
    labels = {
        "correct": rows.correct & ~spoiled,
        "loss": (rows.loss + spoiled).clamp(max=LOSS_BOUND),
    }
    return replace(rows, **labels, cache_rule="copy_exit", rounds_run=index + 1, policy=policy)


def true_figures(source, thresholds, reruns):
    """The population's accuracy, loss and mean rounds at each threshold."""
    whole = population(source)[0]
    if not reruns:
        curve = fx.sweep(p.ScoreAtLeast, whole, thresholds=thresholds)
        return curve.accuracy, curve.loss, curve.mean_rounds
    figures = []
    for threshold in thresholds:
        ran = run(whole, p.ScoreAtLeast(threshold))
        index = ran.rounds_run[:, None] - 1
        each = ran.correct.gather(1, index), ran.loss.gather(1, index), ran.rounds_run
        figures.append([x.double().mean() for x in each])
    return torch.tensor(figures).T


def guarantee(source, draws, trials, clustered=True, reruns=False, **constraint):
    """The shares of trials in which the limit is broken, and refused, and the mean rounds."""
    thresholds = []
    for sample in samples(source, draws, trials, clustered):
        try:
            rows = partial(run, sample) if reruns else sample
            thresholds.append(fx.calibrate(p.ScoreAtLeast, rows, **constraint).threshold)
        except ValueError as error:
            assert "can guarantee" in str(error)
    if not thresholds:
        return 0.0, 1.0, None
    accuracy, loss, mean_rounds = true_figures(source, thresholds, reruns)
    baseline = fx.evaluate(constraint.get("baseline"), population(source)[0])
    broken = baseline.accuracy - accuracy > constraint.get("max_accuracy_drop", 1)
    broken |= loss - baseline.loss > constraint.get("max_loss_increase", LOSS_BOUND)
    return int(broken.sum()) / trials, 1 - len(thresholds) / trials, float(mean_rounds.mean())


def print_coverage(trials):
    kinds = {
        "shares": lambda name: not any(x in name for x in ("loss", "rounds", "difference")),
        "mean rounds": lambda name: name == "mean_rounds",
        "losses": lambda name: name.endswith("loss"),
        **{f"{x} difference": f"{x}_difference".__eq__ for x in ("accuracy", "rounds", "loss")},
    }
    print("source", "draws", *kinds, sep=" | ")
    for name, source in SOURCES.items():
        for draws in (5, 20, 100, 1000) if source.tokens == 1 else (5, 20, 100):
            found = coverage(source, draws, trials)
            least = (min(found[x] for x in filter(is_kind, found)) for is_kind in kinds.values())
            print(name, draws, *(f"{share:.1%}" for share in least), sep=" | ", flush=True)


LIMITS = {
    "accuracy": {"max_accuracy_drop": 0.02},
    "loss with bounds": {"max_loss_increase": 0.1, "loss_bounds": (0, LOSS_BOUND)},
    "loss": {"max_loss_increase": 0.1},
}


def print_guarantees(trials):
    def show(name, draws, limit, **options):
        # The binomial test spends all of its 5%, so it takes more trials to see that it holds.
        is_tight = (name, limit) == ("rows", "accuracy") and not options
        count = trials * (10 if is_tight else 1)
        found = guarantee(SOURCES[name], draws, count, **LIMITS[limit], **options)
        print(name, draws, limit, options or "", *found, sep=" | ", flush=True)

    print("source | draws | limit | options | broken | refused | mean rounds")
    for name, source in SOURCES.items():
        for draws in (
            () if "rare" in name else (300, 2000) if source.tokens == 1 else (20, 100, 600)
        ):
            for limit in ["loss"] if draws <= 100 else LIMITS:
                show(name, draws, limit)
    for limit in ("accuracy", "loss"):
        for options in ({"confidence": None}, {"baseline": PAIR[0]}, {"reruns": True}):
            show("rows", 2000, limit, **options)


def print_worst_case(trials):
    """Every threshold is just past the limit, so any policy that is returned breaks it."""
    torch.manual_seed(0)
    for limit in ("max_accuracy_drop", "max_loss_increase"):
        broken = 0
        for _ in range(trials):
            score = torch.rand(1000, ROUNDS).index_fill(1, torch.tensor(1), torch.nan)
            correct = torch.rand(1000, ROUNDS) < torch.tensor([0.5, 0.5301, 0.5, 0.5])
            rows = fx.Recording(fx.Signals(score=score), correct, loss=(~correct).float())
            with suppress(ValueError):
                fx.calibrate(p.ScoreAtLeast, rows, baseline=p.FixedDepth(2), **{limit: 0.03})
                broken += 1
        print("every threshold just past the limit", limit, broken / trials, sep=" | ")


if __name__ == "__main__":
    print_coverage(trials=1000)
    print_guarantees(trials=300)
    print_worst_case(trials=500)
