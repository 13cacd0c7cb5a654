"""A pytest plugin: gives one of several processes its part of a stage, and reports as it goes."""

import re
from collections import Counter

import pytest

from tests.gpu_check.runner import NOT_REACHED, UNFINISHED, report_check, seconds_left

# Every tile at its full width, gates as a trained model gives them, and what a decoding pass needs.
FIRST_FILES = ("test_tiles.py", "test_trained_gates.py", "test_cuda_attention.py")
# What a sanitizer with few seconds must not miss: stores traded by shuffles, and the wider tiles.
FIRST_CASES = re.compile(
    r"test_short_rows\[\w+-[346]-logits|test_medium_rows\[\w+-16-logits|test_the_widest_staged_tiles"
)
# For the test in hand and the interpreter's exit, at which a sanitizer gives its verdict.
CLOSING_SECONDS = 6


def pytest_addoption(parser):
    parser.addoption("--on", help="only the tests that take this back end or device")
    parser.addoption("--shard", type=int, default=0)
    parser.addoption("--shards", type=int, default=1)
    parser.addoption("--whole-files", action="store_true", help="share out files, not tests")


def takes(item, name):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = [value for value in given if isinstance(value, str)]
    return name in named or (name == "cuda" and item.get_closest_marker("gpu") is not None)


def by_value(items):
    """The first cases, one case of every test, the rest of the first files, and then all others."""
    seen, ranks = Counter(), {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_ordinary = item.path.name not in FIRST_FILES
        turn = -1 if FIRST_CASES.search(item.nodeid) else seen[test]
        ranks[item] = is_ordinary and turn > 0, turn, is_ordinary
        seen[test] += 1
    return sorted(items, key=ranks.get)


def part_of(items, shard, shards, whole_files):
    if not whole_files:
        return items[shard::shards]
    files = [path for path, _ in Counter(item.path for item in items).most_common()]
    return [item for item in items if item.path in files[shard::shards]]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    option = config.option
    chosen = by_value([item for item in items if not option.on or takes(item, option.on)])
    items[:] = part_of(chosen, option.shard, option.shards, option.whole_files)
    for item in items:
        report_check(item.nodeid, NOT_REACHED)


def pytest_collectreport(report):
    if report.failed:
        print(f"\n{report.longreprtext}")
        report_check(report.nodeid, "failed")


def pytest_runtestloop(session):
    """Unlike pytest's own loop, it watches the clock and goes on after a file fails to import."""
    for item, following in zip(session.items, [*session.items[1:], None], strict=False):
        if seconds_left() < CLOSING_SECONDS:
            break
        report_check(item.nodeid, UNFINISHED)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
    return True


def pytest_runtest_logreport(report):
    if report.failed:  # Now, since pytest's own account comes at an end that may not be reached.
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
    if report.when == "call" or not report.passed:
        report_check(report.nodeid, report.outcome)


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:  # The runner judges the whole.
        session.exitstatus = pytest.ExitCode.OK
