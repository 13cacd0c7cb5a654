"""The manual's snippets run, its links lead somewhere, and its signatures and figures are true."""

import re
import runpy
from operator import attrgetter

import fastexit as fx
import pytest

from benchmarks import report, results, selection
from benchmarks.report import PAGES, ROOT
from tests import signatures

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
GATE_KEYWORDS = {
    *("probs=None", "logits=None", "min_rounds=1", "max_rounds=None", "dim=-1", "validate=False")
}


def snippets(page):
    """A block marked `py` is a fragment, and is not run."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def without_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)), "utf-8")
    runpy.run_path(str(script))


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", without_blocks(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_shows_the_real_signatures():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert all(f"`{keyword}`" in text for keyword in GATE_KEYWORDS)
    shown = dict(re.findall(r"`fx\.([\w.]+)\((.*?)\)`", text))
    for name, written in shown.items():
        real = signatures.parameters(attrgetter(name)(fx))
        if written.endswith("..."):
            assert set(real) >= GATE_KEYWORDS, name
            real = [*(one for one in real if one not in GATE_KEYWORDS), "..."]
        assert written == ", ".join(real).replace("'", '"'), name
    functions = {value for _, value in signatures.public_objects() if not isinstance(value, type)}
    twins = {getattr(fx.reference, name) for name in fx.reference.__all__}
    assert functions - twins <= {attrgetter(name)(fx) for name in shown}


@each_page
def test_the_figures_are_the_stored_results(page):
    current = report.with_current_figures(page)
    assert page.read_text("utf-8") == current, "run python -m benchmarks.report"


def test_a_table_shows_its_worst_job_and_each_machine(monkeypatch):
    def load(setup, suite):
        jobs = {
            f"op | {name}": {"fastexit": {"seconds": 2.0}, "baseline": {"seconds": seconds}}
            for name, seconds in {"chosen": 6.0, "worst": 1.0, "other": 4.0}.items()
        }
        return {"hardware": f"machine {suite}", "jobs": jobs}

    monkeypatch.setattr(results, "load", load)
    picks = [selection.Pick("a", "op", ("chosen",)), selection.Pick("b", "op", ("worst",), "again")]
    assert report.timings(("job", "speed-up"), picks).splitlines()[2:] == [
        "| op: chosen | 3.00x |",
        "| op: worst | 0.50x |",
        "| again: worst | 0.50x |",
        "",
        "Measured on machine a (`a`); and on machine b (`b`).",
    ]
    for missing in selection.Pick("a", "op", ("gone",)), selection.Pick("a", "gone"):
        with pytest.raises(LookupError, match="gone"):
            missing.rows()


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "halting.py"), run_name="__main__")
    printed = capsys.readouterr().out
    for line in ("3 rounds, right", "4 rounds, wrong", "2.3 rounds, accuracy 0.7", "+ 0.3 s3\n"):
        assert line in printed
