"""Rewrites the docs' tables and their plot from the stored results.

A table stands between `<!-- table: [SETUP /] SUITE / TABLE -->` and `<!-- end -->`. The default
setup is "cpu".
"""

import re
from pathlib import Path

from benchmarks import plot, results, tables

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(block: re.Match[str]) -> str:
    setup, suite, table = ["cpu", *block[2].split(" / ")][-3:]
    stored = results.load(setup, suite)
    if suite == "headroom":
        lines = [tables.headroom_cells(*job) for job in stored["jobs"].items()]
    else:
        lines = [tables.cells(row) for row in results.rows_of(stored) if row.table == table]
    if not lines:
        raise LookupError(f"results/{setup}/{suite}.json has no table {table!r}")
    return f"{block[1]}{tables.markdown(lines)}\n{block[3]}"


def with_current_tables(page: Path) -> str:
    return BLOCK.sub(fill, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(with_current_tables(page), encoding="utf-8")
    plot.draw_speed_ups(results.load("cpu", "halting"), DOCS / "images" / "halting-speed.png")
