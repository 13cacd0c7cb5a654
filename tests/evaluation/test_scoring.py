import json
from math import nan

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from pytest import approx

from tests.evaluation.rows import EXAMPLE, EXAMPLE_CORRECT, hard_rows


def test_the_worked_example(device):
    def score(policy):
        report = fx.evaluate(policy, EXAMPLE.to(device), EXAMPLE_CORRECT.to(device))
        assert (report.oracle_accuracy, report.final_accuracy) == (1, 0)
        assert report.round_accuracy == (0, 1, 1, 0)
        return report.accuracy, report.mean_rounds, report.oracle_gap

    assert score(p.CdfThreshold(0.8)) == (1, 3, 0)
    assert score(p.CdfThreshold(0.95)) == (0, 4, 1)
    assert score(p.Sampled()) == approx((0.7, 2.3, 0.3))
    assert score(p.MostLikelyExit()) == (1, 4, 0)  # It picks round 2, after running all four.


@pytest.mark.parametrize("policy", [p.Act(), p.Sampled(), p.FixedDepth(2), p.MostLikelyExit()])
def test_no_selector_rescues_an_all_wrong_row(policy):
    report = fx.evaluate(policy, EXAMPLE[0], torch.zeros(4))
    assert (report.accuracy, report.oracle_gap, report.never_right) == (0, 0, 1)
    assert report.diagnosis == "training"


def by_hand():
    """EntropyBelow(0.5) exits at indices 0, 2, 1, 1 and 2."""
    entropy = torch.tensor([[0.0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 0, 0], [1, 1, 0]])
    correct = torch.tensor([[0, 0, 1], [1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]])
    return fx.Signals(entropy=entropy), correct


def test_every_figure_by_hand():
    report = fx.evaluate(p.EntropyBelow(0.5), *by_hand(), by=torch.tensor([7, 7, -1, 7, -1]))
    expected = {
        "rows": 5,
        "accuracy": 0.4,
        "mean_rounds": 2.2,
        "oracle_accuracy": 0.8,
        "oracle_gap": 0.4,
        "final_accuracy": 0.4,
        "right_then_wrong": 0.4,
        "never_right": 0.2,
        "stopped_early": 0.2,
        "round_accuracy": [0.4, 0.4, 0.4],
        "exit_histogram": [0.2, 0.4, 0.4],
        "diagnosis": "selection",
        "collapsed_index": None,
    }
    found = json.loads(json.dumps(report.to_dict()))
    assert {name: found[name] for name in expected} == expected
    # A little outside Clopper and Pearson's exact ends.
    assert report.intervals["accuracy"] == approx((0.0527, 0.8534), abs=0.03)
    assert [(k, r.rows, r.accuracy) for k, r in report.by.items()] == [(-1, 2, 1), (7, 3, 0)]
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[2:4] == ["accuracy 40.00% 2.49% to 87.04%", "oracle gap 40.00% 2.49% to 87.04%"]
    assert "point to selection" in str(report) and lines[-1].startswith("7 3 0.00%")


def test_masked_rows_may_hold_anything(device):
    gates = torch.rand(4, 6, 3, device=device)
    correct, mask = torch.rand_like(gates).round(), torch.rand(4, 6, device=device) < 0.5
    gates[~mask], correct[~mask] = 7, nan
    masked = fx.evaluate(p.Act(), fx.Signals(gate_probs=gates), correct, mask.long())
    kept = fx.Signals(gate_probs=gates[mask]), correct[mask]
    assert masked == fx.evaluate(p.Act(), *kept, cluster=mask.nonzero()[:, 0])


def test_a_mask_narrows_a_recordings_own():
    recording = fx.Recording(*by_hand(), torch.tensor([1, 1, 1, 0, 0]), cache_rule="skip")
    report = fx.evaluate(p.FixedDepth(2), recording, mask=torch.tensor([0, 1, 1, 1, 1]))
    assert (report.rows, report.accuracy) == (2, 1)
    assert "2 rows, under cache rule 'skip' only" in str(report)


def test_sampling_past_a_nan_gate_exits_last():
    signals = fx.Signals(gate_probs=torch.tensor([0.25, nan, 0.5, 0.5]))
    report = fx.evaluate(p.Sampled(), signals, torch.ones(4))
    assert report.exit_histogram == (0.25, 0, 0, 0.75) and report.diagnosis is None


def test_a_collapsed_gate_is_flagged():
    signals, correct = fx.Signals(gate_logits=torch.randn(200, 4) - 9), torch.ones(200, 4)
    for policy in (p.CdfThreshold(0.5), p.Sampled()):
        report = fx.evaluate(policy, signals, correct)
        assert report.collapsed_index == 3 and "exit at round 4" in str(report)
    assert fx.evaluate(p.FixedDepth(4), signals, correct).collapsed_index is None
    assert fx.evaluate(p.CdfThreshold(3e-4), signals, correct).collapsed_index is None


def test_a_policy_with_only_the_protocol():
    class Second:
        needs = ()

        def start(self, rows, device):
            return torch.zeros(rows, dtype=torch.bool)

        def step(self, memory, signals, round_index):
            return memory, memory | (round_index == 1)

    report = fx.evaluate(Second(), EXAMPLE, EXAMPLE_CORRECT)
    assert (report.policy, report.accuracy, report.mean_rounds) == ("Second", 1, 2)


def test_compare_is_paired():
    rows = hard_rows(2000)
    rows.correct[:, 1] = rows.correct[:, 0]
    rows.correct[:20, :2] = torch.tensor([False, True])
    result = fx.compare(p.FixedDepth(2), p.FixedDepth(1), rows)
    assert (result.accuracy_difference, result.rounds_difference) == (0.01, 1)
    # Each accuracy alone is known only to two points either way.
    assert result.intervals["accuracy_difference"] == approx((0.00546, 0.01540), abs=1e-5)
    assert result.intervals["rounds_difference"] == (1, 1)
    assert result.baseline == fx.evaluate(p.FixedDepth(1), rows)
    assert "+1.00%" in str(result) and result.to_dict()["policy"]["mean_rounds"] == 2
    low, high = fx.compare(p.Act(), p.Act(), rows).intervals["accuracy_difference"]
    assert low < 0 < high


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"correct": torch.ones(1)}, r"signals' shape \[1, 4\], got \[1\]"),
        ({"correct": EXAMPLE.gate_probs}, r"correct must hold bools, or 0 and 1, got 0.2"),
        ({"correct": None}, "give signals and correct"),
        ({"correct": [[1, 1, 1, 1]]}, "correct must be a tensor"),
        ({"signals": fx.Recording(EXAMPLE, EXAMPLE_CORRECT)}, "holds its own correct"),
        ({"signals": EXAMPLE.gate_probs}, "must be a fastexit.Signals"),
        ({"mask": torch.ones(1, 4)}, "mask must have one value a row"),
        ({"mask": torch.tensor([0.5])}, "mask must hold bools"),
        ({"mask": torch.zeros(1)}, "no rows to score"),
        ({"by": torch.ones(1)}, "by must have one of the dtypes"),
        ({"by": "easy"}, "a list of names"),
        ({"by": ["easy", "hard"]}, "one name for each of the 1 entries"),
        ({"by": [None]}, "only names or only integers, got None at 0"),
        ({"policy": p.FixedDepth(5)}, "at least 5 rounds, but the recording has 4.*max_rounds=5"),
        ({"policy": p.AllOf(p.Act(), p.Act(min_rounds=5))}, "at least 5 rounds"),
        ({"group": torch.ones(1)}, "use by="),
        ({"confidence": 95}, r"confidence must be in \(0, 1\)"),
        ({"policy": p.Act}, "must be an instance"),
        ({"policy": p.KlBelow(1)}, "needs kl"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"policy": p.Act(), "signals": EXAMPLE, "correct": EXAMPLE_CORRECT}
    with pytest.raises((TypeError, ValueError), match=message):
        fx.evaluate(**arguments | changes)


def test_an_index_between_two_rounds_is_refused():
    class Between(p.FixedDepth):
        def decide(self, signals):
            return super().decide(signals) + 0.5

    with pytest.raises(TypeError, match=r"index from Between\(2\) must have one of the dtypes"):
        fx.evaluate(Between(2), EXAMPLE, EXAMPLE_CORRECT)


def test_groups_by_name():
    names = ["law", "law", "art\n", "law", "art\n"]
    report = fx.evaluate(p.EntropyBelow(0.5), *by_hand(), by=names)
    assert [(k, r.rows, r.accuracy) for k, r in report.by.items()] == [
        ("art\n", 2, 1),
        ("law", 3, 0),
    ]
    assert [line.split()[0] for line in str(report).splitlines()[-2:]] == [r"'art\n'", "law"]
    assert json.loads(json.dumps(report.to_dict()))["by"]["law"]["rows"] == 3


def test_blind_guesses_by_hand():
    answer = torch.tensor([[0, 0, 0], [1, 0, 1], [2, 1, 3]])
    rows = fx.Recording(fx.Signals(answer=answer), answer == 0, choices=torch.tensor([2, 4, 5]))
    report = fx.evaluate(p.FixedDepth(1), rows)
    assert report.chance_oracle_accuracy == approx((1 / 2 + 2 / 4 + 3 / 5) / 3)
    assert report.chance_oracle_gap == approx((1 / 3 + 2 / 4) / 3)
    assert "would give an oracle 53.33%" in str(report)
    assert "guess" not in str(fx.evaluate(p.FixedDepth(1), rows.signals, rows.correct))
    with pytest.raises(ValueError, match="3 different answers and choices=2"):
        fx.evaluate(p.FixedDepth(1), fx.Recording(rows.signals, rows.correct, choices=2))
    with pytest.raises(TypeError, match=r"Signals\(answer=\)"):
        fx.Recording(EXAMPLE, EXAMPLE_CORRECT, choices=2)


def test_the_oracle_of_a_model_that_guesses_is_all_luck():
    answer = torch.randint(4, (20_000, 4))
    rows = fx.Recording(fx.Signals(answer=answer), answer == 0, choices=4)
    report = fx.evaluate(p.FixedDepth(4), rows)
    assert report.oracle_gap > 0.4
    assert report.chance_oracle_accuracy == approx(report.oracle_accuracy, abs=0.01)
    assert report.chance_oracle_gap == approx(report.oracle_gap, abs=0.01)
