"""The speed-up over the best peer in each job, as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Suite, rows_of


def draw_speed_ups(suite: Suite, path: Path) -> None:
    rows = [row for row in rows_of(suite) if row.peers]
    figure = Figure(figsize=(8, 1.2 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for table in dict.fromkeys(row.table for row in rows):
        places = [k for k, row in enumerate(rows) if row.table == table]
        bars = axes.barh(places, [rows[k].speed_up for k in places], label=table)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=7)
    axes.set_ylim(len(rows), -1)
    axes.margins(x=0.08)  # Room for the longest bar's label.
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed-up over the best of eager and torch.compile")
    axes.set_title(suite["hardware"], fontsize=9)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
