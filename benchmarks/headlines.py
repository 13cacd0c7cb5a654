"""The README's three whole jobs, in words and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results, tables
from benchmarks.results import Row
from benchmarks.selection import LARGE, QUANTIZED, SMALL


def stored(suite: str, job: str, setup: str = "cpu") -> tuple[Row, str]:
    """A job, and the machine that it ran on."""
    found = results.load(setup, suite)
    return results.row_of(found, job), found["hardware"]


def kernel(job: str = LARGE) -> tuple[Row, str]:
    return stored("halting", f"halt | {job}")


def training(mode: str = "compiled") -> tuple[Row, str]:
    return stored("training", f"step | {mode}")


def decoding(job: str = QUANTIZED[0]) -> tuple[Row, str]:
    return stored("llama_cpp", f"a token of one sequence | {job}")


def sentences() -> str:
    (halt, halt_machine), (small, _) = kernel(), kernel(SMALL)
    (step, step_machine), (eager, _) = training(), training("eager")
    (half, tokens_machine), (int8, _), (beside_4_bits, _) = map(decoding, QUANTIZED)
    memory = step.contenders["fastexit"]["peak_bytes"] / step.contenders["plain"]["peak_bytes"]
    return (
        "- **Decoding** one sampled sequence in bfloat16 is"
        f" **{half.speed_up:.1f} times as fast as llama.cpp**. With int8 weights the factor is"
        f" {int8.speed_up:.1f} over its Q8_0, and {beside_4_bits.speed_up:.1f} over its 4-bit"
        f" Q4_K_M ({tokens_machine}). Speculative decoding takes"
        f" {half.contenders['fastexit']['passes_a_token']:.2f} passes through the layers a token in"
        " place of 4, and changes no token. The model is a small trained one, padded with zeros to"
        " Ouro-1.4B's layer shape, which says nothing of how often the released Ouro drafts"
        " right.\n"
        f"- **The kernel:** that call is **{small.speed_up:.1f} times as fast** as the best of"
        " eager PyTorch and `torch.compile`. On 16 million gates the factor is"
        f" {halt.speed_up:.1f} ({halt_machine}).\n"
        f"- **A training step** of a looped language model takes **{memory:.0%} of the memory** of"
        f" plain PyTorch and is {step.speed_up:.2f} times as fast when both are compiled, or"
        f" {eager.speed_up:.2f} times when neither is ({step_machine})."
    )


def draw(path: Path) -> None:
    halt, _ = kernel()
    panels = {
        "halt, 16 million gates": (kernel(), halt.best_baseline, "best baseline"),
        "training step, compiled": (training(), "plain", "plain"),
        "a token, padded small model": (decoding(), "llama.cpp BF16", "llama.cpp"),
    }
    figure = Figure(figsize=(9, 1.7), layout="constrained")
    for axes, (title, ((row, machine), baseline, label)) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        seconds = [row.seconds(baseline), row.seconds("fastexit")]
        bars = axes.barh([label, "fastexit"], seconds, color=["darkgray", "tab:blue"])
        axes.bar_label(bars, list(map(tables.duration, seconds)), padding=3)
        axes.margins(x=0.35)  # Room for the longer bar's label.
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(machine, fontsize=7)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
