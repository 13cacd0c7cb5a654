import json
import os

import pytest
import torch
from fastexit import policies as p
from fastexit.policies import json_format

from tests.released import DATA, EVERY_LIVE_POLICY

VERSION_1 = DATA / "release-0.1" / "policy.json"


def document(policy, **others):
    return json.dumps({"format": "fastexit.policy", "version": 1, "policy": policy, **others})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_still_loads_however_an_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "policy.json"
    path.write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert p.load(path) == EVERY_LIVE_POLICY


@pytest.mark.parametrize(
    "policy",
    [
        EVERY_LIVE_POLICY,
        p.CdfThreshold(1 - 2**-53),
        p.MostConfident(min_rounds=2),
        p.MostLikelyExit(),
        p.Sampled(generator=torch.Generator()),
    ],
)
def test_round_trip(tmp_path, policy):
    policy.save(str(tmp_path / "policy.json"))
    assert p.load(tmp_path / "policy.json") == policy
    assert os.listdir(tmp_path) == ["policy.json"]


@pytest.mark.parametrize("rule", [None, "full"])
def test_for_rule_replaces_the_rules_of_members_too(tmp_path, rule):
    policy = p.AnyOf(p.AllOf(p.KlBelow(0.1).for_rule("skip")), p.FixedDepth(3))
    changed = policy.for_rule(rule)
    assert changed == policy
    for one, rules in (policy, {"skip"}), (changed, {rule} - {None}):
        one.save(tmp_path / "policy.json")
        assert one.calibrated_under == p.load(tmp_path / "policy.json").calibrated_under == rules


def test_kinds_differ():
    assert p.KlBelow(0.1) != p.EntropyBelow(0.1) and p.AnyOf(p.Act()) != p.AllOf(p.Act())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    p.FixedDepth(2).save(tmp_path / "policy.json")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        p.FixedDepth(3).save(tmp_path / "policy.json")
    assert p.load(tmp_path / "policy.json") == p.FixedDepth(2)
    assert os.listdir(tmp_path) == ["policy.json"]


@pytest.mark.parametrize("depth", [17, 5000])
def test_nesting_past_the_limit_is_not_saved(tmp_path, depth):
    policy = p.Act()
    for level in range(depth):
        if level == 16:
            policy.save(tmp_path / "policy.json")
        policy = p.AnyOf(policy)
    with pytest.raises(ValueError, match="would not load again: combinations may nest 16 deep"):
        policy.save(tmp_path / "policy.json")


def test_the_format_knows_every_exported_policy():
    assert set(json_format._KINDS) == set(p.__all__) - {"Policy", "load"}


def test_a_subclass_is_not_saved_as_its_parent(tmp_path):
    class EntropyBelow(p.EntropyBelow):
        pass

    with pytest.raises(TypeError, match="only the built-in"):
        p.AnyOf(EntropyBelow(1)).save(tmp_path / "policy.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        (VERSION_1.read_text()[:200], "cut short"),
        ("[" * 60000, "not JSON"),
        (" " * 70000, "over 65536 bytes"),
        ('{"model_type": "ouro"}', "not a policy file"),
        (document({"type": "Future"}, version=3, more=1), "version 3.*upgrade"),
        (document({}, version="1"), "whole number"),
        (document(None), "must be an object"),
        (document({"type": "Policy"}), '"type" must be one of Act'),
        (document({"type": "Act", "epsilon": 0.1}), "takes eps and min_rounds, got 'epsilon'"),
        (document({"type": "Act"}, min_rounds=2), "'min_rounds' outside"),
        (document({"type": "KlBelow"}), 'needs "threshold"'),
        (
            document({"type": "KlBelow", "threshold": "0.1"}),
            "in KlBelow, threshold must be a number, got str",
        ),
        (document({"type": "Act", "eps": 10**400}), "in Act, .*too large"),
        (document({"type": "AnyOf", "policies": []}), "at least one policy"),
        (document({"type": "CdfThreshold", "threshold": 80}), r"in \(0, 1\]"),
        (document({"type": "AnyOf", "policies": {}}), "must be a list"),
        (document({"type": "Act", "eps": 0.1}).replace('"eps"', '"eps": 0, "eps"'), "2 times"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "policy.json").write_text(text)
    with pytest.raises(ValueError, match=f"policy.json: .*{message}"):
        p.load(tmp_path / "policy.json")
