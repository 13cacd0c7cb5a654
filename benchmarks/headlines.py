"""The README's three whole jobs, in words and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results, tables
from benchmarks.results import Row
from benchmarks.selection import LARGE, SMALL


def stored(suite: str, job: str, setup: str = "cpu") -> tuple[Row, str]:
    """A job, and the machine that it ran on."""
    found = results.load(setup, suite)
    return results.row_of(found, job), found["hardware"]


def kernel(setup: str = "cpu") -> tuple[Row, str]:
    return stored("halting", f"halt | {LARGE}", setup)


def training(mode: str = "compiled") -> tuple[Row, str]:
    return stored("training", f"step | {mode}")


def decoding() -> tuple[Row, str]:
    return stored("decoder", "one sequence | float32, greedy")


def sentences() -> str:
    (halt, halt_machine), (huge, huge_machine) = kernel(), kernel("cpu-huge-pages")
    small, _ = stored("halting", f"halt | {SMALL}")
    (step, step_machine), (eager, _) = training(), training("eager")
    tokens, tokens_machine = decoding()
    overlap = tokens.seconds("speculate=False") / tokens.seconds("fastexit")
    memory = step.contenders["fastexit"]["peak_bytes"] / step.contenders["plain"]["peak_bytes"]
    return (
        f"- **The kernel:** that call is **{small.speed_up:.1f} times as fast** as the best of"
        " eager PyTorch and `torch.compile`. On 16 million gates the factor is"
        f" {halt.speed_up:.1f}, or {huge.speed_up:.1f} if torch uses Linux's huge memory pages too"
        f" ({'; '.join(dict.fromkeys([halt_machine, huge_machine]))}).\n"
        f"- **A training step** of a looped language model takes **{memory:.0%} of the memory** of"
        f" plain PyTorch and is {step.speed_up:.2f} times as fast when both are compiled, or"
        f" {eager.speed_up:.2f} times when neither is ({step_machine}).\n"
        "- **Decoding** one sequence in float32 gives the same tokens"
        f" **{tokens.seconds('plain loop') / tokens.seconds('fastexit'):.1f} times as fast** as a"
        f" plain loop ({tokens_machine}). Overlapping the rounds gives a factor of {overlap:.1f},"
        f" at {tables.cells(tokens)['passes a token']} passes through the layers a token in place"
        " of 4, and a faster matrix product gives the rest. The model is a small trained one,"
        " padded with zeros to Ouro-1.4B's layer shape."
    )


def draw(path: Path) -> None:
    halt, _ = kernel()
    panels = {
        "halt, 16 million gates": (kernel(), halt.best_peer, "best peer"),
        "training step, compiled": (training(), "plain", "plain"),
        "decoding, padded small model": (decoding(), "plain loop", "plain loop"),
    }
    figure = Figure(figsize=(9, 1.7), layout="constrained")
    for axes, (title, ((row, machine), peer, label)) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        seconds = [row.seconds(peer), row.seconds("fastexit")]
        bars = axes.barh([label, "fastexit"], seconds, color=["darkgray", "tab:blue"])
        axes.bar_label(bars, list(map(tables.duration, seconds)), padding=3)
        axes.margins(x=0.35)  # Room for the longer bar's label.
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(machine, fontsize=7)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
