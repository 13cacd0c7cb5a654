"""Rewrites the manual's figures and the README's plot from the stored results.

They stand between `<!-- generated: NAME -->` and `<!-- end -->`. A name is one of
`selection.TABLES`, or one that `fill` knows.
"""

import re
from functools import partial
from pathlib import Path

from benchmarks import headlines, results, selection, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(lines: list[dict[str, str]], columns: tuple[str, ...]) -> str:
    return tables.markdown([{name: line.get(name, "") for name in columns} for line in lines])


def machines(picks: list[selection.Pick]) -> str:
    suites: dict[str, dict[str, None]] = {}
    for pick in picks:
        name = pick.suite if pick.setup == "cpu" else f"{pick.setup}/{pick.suite}"
        suites.setdefault(results.load(pick.setup, pick.suite)["hardware"], {})[f"`{name}`"] = None
    parts = (f"{hardware} ({', '.join(names)})" for hardware, names in suites.items())
    return f"Measured on {'; and on '.join(parts)}."


def timings(columns: tuple[str, ...], picks: list[selection.Pick]) -> str:
    lines = [
        tables.cells(row) | {"job": f"{pick.label or pick.table}: {row.name}"}
        for pick in picks
        for row in pick.rows()
    ]
    return f"{markdown(lines, columns)}\n\n{machines(picks)}"


def headroom() -> str:
    stored = results.load("sm_90", "headroom")
    jobs = stored["jobs"]
    worst = min(jobs, key=lambda job: jobs[job]["headroom"])
    shown = dict.fromkeys([*selection.HEADROOM_JOBS, worst])
    lines = [tables.headroom_cells(job, jobs[job]) for job in shown]
    return f"{markdown(lines, selection.HEADROOM_COLUMNS)}\n\nCounted for {stored['hardware']}."


def from_the_gpu_check(name: str) -> str:
    """A table as the GPU check writes it, with its title moved below it."""
    title, table = (results.FOLDER / "h100" / name).read_text("utf-8").split("\n\n")
    return f"{table}\nMeasured on an {title}."


def fill(block: re.Match[str]) -> str:
    special = {
        "headlines": headlines.sentences,
        "headroom": headroom,
        "ops on a GPU": partial(from_the_gpu_check, "timings.md"),
        "passes on a GPU": partial(from_the_gpu_check, "passes.md"),
    }.get(block[2])
    text = special() if special else timings(*selection.TABLES[block[2]])
    return f"{block[1]}{text}\n{block[3]}"


def with_current_figures(page: Path) -> str:
    return BLOCK.sub(fill, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_figures(page), encoding="utf-8")
    headlines.draw(ROOT / "docs" / "images" / "headlines.png")
