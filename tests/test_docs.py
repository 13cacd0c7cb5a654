"""The manual's snippets run, its links lead somewhere, and its tables are the stored results."""

import re
import runpy
from pathlib import Path

import pytest

from benchmarks.report import with_current_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    """A block marked `py` is a fragment, and is not run."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)), "utf-8")
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_tables(page):
    text = page.read_text("utf-8")
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert text == with_current_tables(page), "run python -m benchmarks.report"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "halting.py"), run_name="__main__")
    printed = capsys.readouterr().out
    for line in ("3 rounds, right", "4 rounds, wrong", "2.3 rounds, accuracy 0.7", "+ 0.3 s3\n"):
        assert line in printed
