from math import nan

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from torch.utils._pytree import tree_leaves, tree_map

EXAMPLE = fx.Signals(gate_probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
ROUNDS = 6


class SecondSure:
    """A user's policy with nothing but the protocol."""

    needs = ("confidence",)

    def start(self, rows, device):
        return {"sure": torch.zeros(rows, device=device)}

    def step(self, memory, signals, round_index):
        sure = memory["sure"] + (signals.confidence > 0.5)
        return {"sure": sure}, sure >= 2


class Unwrapped(SecondSure):
    needs = "confidence"


def live_policies(min_rounds):
    kinds = [
        (p.CdfThreshold, 0.7),
        (p.Act, 0.05),
        (p.GateAbove, 0.6),
        (p.EntropyBelow, 0.3),
        (p.ConfidenceAtLeast, 0.7),
        (p.MarginAtLeast, 0.7),
        (p.ScoreAtLeast, 0.7),
        (p.KlBelow, 0.3),
        (p.EntropyChangeBelow, 0.2),
        (p.DistanceBelow, 0.3),
        (p.RelativeChangeBelow, 0.3),
        (p.CosineAtLeast, 0.7),
        (p.Patience, 2),
    ]
    return [kind(setting, min_rounds=min_rounds) for kind, setting in kinds]


COMBINED = [
    p.FixedDepth(3),
    p.FixedDepth(99),
    p.AnyOf(p.CdfThreshold(0.9), p.KlBelow(0.2), p.FixedDepth(5)),
    p.AllOf(p.Patience(1), p.AnyOf(p.EntropyBelow(0.5), SecondSure())),
]
DETERMINISTIC = [*live_policies(1), *live_policies(3), *COMBINED]


def random_signals(shape, device="cpu", dtype=torch.float32):
    def values():
        x = torch.rand(*shape, ROUNDS, device=device)
        return torch.where(torch.rand_like(x) < 0.03, nan, x).to(dtype)

    names = ["confidence", "margin", "entropy", "kl", "distance", "relative_change", "cosine"]
    return fx.Signals(
        gate_logits=values() * 4 - 3,
        answer=torch.randint(2, (*shape, ROUNDS), device=device),
        **{name: values() for name in names},
        score=values(),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "policy", [*DETERMINISTIC, *live_policies(99), p.Sampled(), p.Sampled(min_rounds=3)], ids=repr
)
def test_decide_gives_what_the_loop_gives(policy, dtype, device):
    signals = random_signals((20, 10), device, dtype)
    torch.manual_seed(1)
    index = policy.decide(signals)
    torch.manual_seed(1)
    assert torch.equal(index, p.Policy.decide(policy, signals))
    assert index.shape == (20, 10) and index.dtype == torch.int64
    assert index.min() >= min(getattr(policy, "min_rounds", 1), ROUNDS) - 1


@pytest.mark.parametrize("policy", DETERMINISTIC, ids=repr)
def test_rows_may_be_at_different_rounds_and_change_places(policy, device):
    """Row r joins at time r % 3, and the running rows are shuffled after every round."""
    signals = random_signals((60,), device)
    index, everyone = torch.full((60,), -1, device=device), torch.arange(60, device=device)
    rows, memory = everyone[:0], policy.start(0, device)
    for time in range(ROUNDS + 3):
        new = everyone[everyone % 3 == time]
        rows = torch.cat([rows, new])
        memory = tree_map(lambda a, b: torch.cat([a, b]), memory, policy.start(len(new), device))
        at = time - rows % 3
        before = tree_map(torch.clone, memory)
        after, stop = policy.step(memory, signals[rows, at], at)
        torch.testing.assert_close(tree_leaves(memory), tree_leaves(before), equal_nan=True)
        stop = stop | (at == ROUNDS - 1)
        index[rows[stop]] = at[stop]
        kept = (~stop).nonzero()[:, 0].flip(0)
        rows, memory = rows[kept], tree_map(lambda x, kept=kept: x[kept], after)
    assert torch.equal(index, policy.decide(signals))


@pytest.mark.parametrize(
    ("policy", "field", "values", "index"),
    [
        (p.EntropyBelow(0.5), "entropy", [0.5, nan, 0.25, 0], 2),
        (p.ConfidenceAtLeast(0.9), "confidence", [0.8, 0.9, 1, 1], 1),
        (p.MarginAtLeast(0.5), "margin", [0.1, 0.2, 0.3, 0.4], 3),
        (p.KlBelow(0.1), "kl", [0, 0.2, 0.05, 0], 2),
        (p.DistanceBelow(1), "distance", [nan, 0.5, 2, 2], 1),
        (p.RelativeChangeBelow(0.03), "relative_change", [0, 0.5, 0.02, 0], 2),
        (p.CosineAtLeast(0.999), "cosine", [1, 0.9, 0.999, 1], 2),
        (p.EntropyChangeBelow(0.1), "entropy", [0, 1, 0.5, 0.55, 0], 3),
        (p.GateAbove(), "gate_probs", [0.4, 0.5, 0.6, 0], 2),
        (p.GateAbove(), "gate_logits", [0, 1e-9, 5, 5], 1),
        (p.GateAbove(1), "gate_logits", [0.0, 99, 99, 0], 3),
        (p.Patience(1), "answer", [0, 1, 1, 2], 2),
        (p.Patience(1, min_rounds=3), "answer", [5, 5, 5, 2], 2),
        (p.CdfThreshold(0.5, min_rounds=2), "gate_probs", [0.9, 0.3, 0.3, 0], 2),
        (p.Act(), "gate_probs", [0.2, 0.5, 0.75, 1], 2),
        (p.AllOf(p.EntropyBelow(1), p.FixedDepth(2)), "entropy", [0.0, 2, 0, 0], 2),
        (p.AnyOf(p.EntropyBelow(1), p.FixedDepth(2)), "entropy", [2.0, 2, 0, 0], 1),
        (p.MostConfident(), "confidence", [0.1, nan, 0.7, 0.7], 2),
        (p.MostConfident(min_rounds=2), "confidence", [0.9, 0.5, 0.4], 1),
        (p.MostConfident(), "confidence", [nan, nan], 1),
        (p.MostLikelyExit(), "gate_probs", [0.1, 0.2, 0.1, 0], 3),
        (p.MostLikelyExit(), "gate_probs", [0.1, nan, 0.1, 0], 3),
    ],
    ids=repr,
)
def test_by_hand(policy, field, values, index):
    assert policy.decide(fx.Signals(**{field: torch.tensor(values)})) == index


def test_a_subclass_is_decided_by_its_own_step():
    class Never:
        def step(self, memory, signals, round_index):
            memory, stop = super().step(memory, signals, round_index)
            return memory, torch.zeros_like(stop)

    class Mixed(Never, p.CdfThreshold):
        pass

    class Later(p.CdfThreshold):
        def step(self, memory, signals, round_index):
            memory, stop = super().step(memory, signals, round_index)
            return memory, stop & (round_index >= 2)

    class Renamed(p.CdfThreshold):
        pass

    assert [kind(0.1).decide(EXAMPLE) for kind in (Mixed, Later, Renamed)] == [3, 2, 0]
    assert Renamed.decide is p.CdfThreshold.decide


def test_the_threshold_is_not_rounded_to_the_signal():
    confidence = torch.tensor([0.8984375, 1], dtype=torch.bfloat16)  # bfloat16's nearest to 0.9.
    assert p.ConfidenceAtLeast(0.9).decide(fx.Signals(confidence=confidence)) == 1


def test_the_first_round_may_leave_out_a_change():
    policy = p.KlBelow(0.1)
    memory, stop = policy.step(policy.start(2), fx.Signals(), 0)
    assert stop.tolist() == [False, False]
    with pytest.raises(ValueError, match="KlBelow needs kl, but the signals hold nothing"):
        policy.step(memory, fx.Signals(), 1)


def test_sampling_follows_the_mass_and_its_generator():
    signals = fx.Signals(gate_probs=EXAMPLE.gate_probs.expand(20000, 4))
    first, second = (
        p.Sampled(generator=torch.Generator().manual_seed(3)).decide(signals) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert (first.bincount() / 20000).tolist() == pytest.approx([0.2, 0.4, 0.3, 0.1], abs=0.015)


@pytest.mark.parametrize("policy", [*DETERMINISTIC[:12], *COMBINED, p.Sampled()], ids=repr)
def test_no_rows_and_one_round(policy):
    signals = random_signals((3,))
    assert policy.decide(signals[:0]).shape == (0,)
    assert policy.decide(signals[:, :1]).tolist() == [0, 0, 0]
    assert policy.step(policy.start(0, "cpu"), signals[:0, 1], 1)[1].shape == (0,)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_round_compiles_whole(streaming, device):
    members = [*live_policies(2), p.Sampled(), p.FixedDepth(5)]

    def step_all(memories, signals, index):
        return [m.step(own, signals, index) for m, own in zip(members, memories, strict=True)]

    members.append(p.AllOf(p.AnyOf(*members[:2]), members[3]))
    compiled = torch.compile(step_all, fullgraph=True, dynamic=True, backend="aot_eager")
    signals, memories = random_signals((9,), device), [m.start(9, device) for m in members]
    for k in range(4):
        index = torch.full((9,), k, device=device) if streaming else k
        now = tree_map(torch.clone, signals[:, k])
        found = compiled(memories, now, index)
        expected = step_all(memories, now, index)
        torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), equal_nan=True)
        memories = [memory for memory, _ in found]


@pytest.mark.parametrize("selector", [p.MostConfident(), p.MostLikelyExit()], ids=repr)
def test_hindsight_refuses_to_run_live(selector):
    for attempt in (
        lambda: selector.start(1, "cpu"),
        lambda: selector.step((), EXAMPLE, 0),
        lambda: p.AnyOf(selector),
    ):
        with pytest.raises(TypeError, match="hindsight"):
            attempt()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: p.CdfThreshold(0), r"threshold must be in \(0, 1\], got 0"),
        (lambda: p.ConfidenceAtLeast(90), r"in \[0, 1\], got 90"),
        (lambda: p.EntropyBelow(nan), "got nan"),
        (lambda: p.Act(1), r"eps must be in \[0, 1\)"),
        (lambda: p.FixedDepth(0), "rounds must be from 1"),
        (lambda: p.Patience(1.5), "repeats must be an integer"),
        (lambda: p.Sampled(min_rounds=0), "min_rounds must be from 1"),
        (lambda: p.Sampled(generator=3), "generator must be a torch.Generator"),
        (lambda: p.AnyOf(SecondSure()).decide(EXAMPLE), "SecondSure needs confidence"),
        (lambda: p.AnyOf(Unwrapped()).decide(EXAMPLE), "Unwrapped.needs must be a collection"),
        (lambda: p.Act().step(None, EXAMPLE, 0), "memory must be a tensor"),
        (lambda: p.FixedDepth(2).step((), EXAMPLE, 0), "memory must be a tensor"),
        (lambda: p.GateAbove().step((), EXAMPLE, torch.ones(4).bool()), "round_index must have"),
        (lambda: p.AnyOf(), "at least one policy"),
        (lambda: p.AnyOf(p.Act), r"an instance, Act\(...\)"),
        (lambda: p.AllOf([p.Act()]), "got a list without needs, start, step"),
        (lambda: p.EntropyBelow(1).decide(EXAMPLE), "needs entropy.*hold gate_probs"),
        (lambda: p.Act().decide(EXAMPLE.gate_probs), "must be a fastexit.Signals"),
        (lambda: p.FixedDepth(1).decide(fx.Signals()), "at least one field"),
        (lambda: p.GateAbove().decide(fx.Signals(gate_probs=torch.tensor([2.0]))), "logits"),
        (lambda: p.Patience(1).decide(fx.Signals(answer=torch.ones(3))), "answer must have"),
        (lambda: p.EntropyBelow(1).step((), fx.Signals(entropy=torch.ones(3, 1)), 0), r"\[rows\]"),
        (
            lambda: p.Act().decide(fx.Signals(gate_probs=torch.ones(2), gate_logits=torch.ones(2))),
            "got both",
        ),
        (
            lambda: p.Act().decide(fx.Signals(gate_probs=torch.ones(2), kl=torch.ones(3))),
            r"gate_probs is \[2\] and kl is \[3\]",
        ),
        (lambda: fx.Signals.stack([EXAMPLE, fx.Signals()]), "round 1 has"),
        (lambda: fx.Signals(correct=torch.ones(2)), "correct"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize("kind", [p.AnyOf, p.AllOf])
def test_a_combination_does_not_broadcast_a_signal_with_too_few_rows(kind):
    policy = kind(p.FixedDepth(2), p.EntropyBelow(0.5))
    with pytest.raises(ValueError, match=r"same rows.*\[\[3\], \[1\]\]"):
        policy.step(policy.start(3), fx.Signals(entropy=torch.zeros(1)), 0)


def test_decide_refuses_a_stop_that_is_not_bool():
    class Scored(SecondSure, p.Policy):
        def step(self, memory, signals, round_index):
            return memory, signals.confidence

    with pytest.raises(ValueError, match=r"bool tensor \[3\].*float32"):
        Scored().decide(fx.Signals(confidence=torch.ones(3, 2)))
