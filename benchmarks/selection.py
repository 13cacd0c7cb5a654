"""Which of the stored results the manual's tables show."""

from dataclasses import dataclass

from benchmarks import results
from benchmarks.results import Row


def lead(row: Row) -> float:
    """An adaptive loop is held against fixed depth: its other contenders are not all rivals."""
    if "fixed depth" in row.contenders:
        return row.seconds("fixed depth") / row.seconds("fastexit")
    return row.speed_up


@dataclass(frozen=True)
class Pick:
    """Some jobs of one stored table. Its worst job is always added, so that no loss is hidden."""

    suite: str
    table: str
    jobs: tuple[str, ...] = ()
    label: str = ""
    setup: str = "cpu"

    def rows(self) -> list[Row]:
        stored = results.load(self.setup, self.suite)
        names = [f"{self.table} | {job}" for job in self.jobs]
        rivalled = [
            row for row in results.rows_of(stored) if row.table == self.table and row.baselines
        ]
        if rivalled:
            names.append(f"{self.table} | {min(rivalled, key=lead).name}")
        if not names:
            raise LookupError(f"{self.setup}/{self.suite}.json has no table {self.table!r}")
        return [results.row_of(stored, name) for name in dict.fromkeys(names)]


SMALL, LARGE = "[8, 4096, 4], float32, rounds last", "[1024, 4096, 4], float32, rounds last"
TINY, MEDIUM = "[64, 1, 4], float32, rounds last", "[64, 4096, 4], float32, rounds last"
QUANTIZED = "bfloat16 beside BF16", "int8 beside Q8_0", "int8 beside Q4_K_M"
TIMES = ("job", "fastexit", "best baseline", "speed-up", "over the roofline")

# By the name that a page uses: the columns, and the jobs.
TABLES = {
    "gates": (
        TIMES,
        [
            Pick("halting", "halt", (TINY, SMALL, MEDIUM, LARGE)),
            Pick("halting", "halt", (MEDIUM,), "halt, default allocator", "cpu-default-malloc"),
            Pick("halting", "halt", (LARGE,), "halt, huge pages", "cpu-huge-pages"),
            Pick("halting", "halt, forward and backward", (LARGE,), "halt, both passes"),
            Pick("halting", "threshold_exit", ("[2048, 4096, 4], bfloat16, rounds last",)),
            Pick("losses", "expected_loss", ("[1024, 4096, 4], float32 gates",)),
        ],
    ),
    "other ops": (
        TIMES,
        [
            Pick("states", "forward"),
            Pick("states", "forward and backward", label="both passes"),
            Pick("signals", "readout_signals", ("[512, 49152], with KL",)),
            Pick("signals", "state_change"),
            Pick("evaluation", "sweep"),
            Pick("evaluation", "live round"),
        ],
    ),
    "training": (
        (*TIMES, "peak memory", "leanest baseline"),
        [
            Pick("training", "step", ("eager", "compiled")),
            Pick(
                "head",
                "speed",
                (
                    "loss, 2,048 tokens, float32",
                    "readout, 2,048 tokens, float32",
                    "loss, 384 tokens, bfloat16",
                ),
                "fused head",
            ),
        ],
    ),
    "llama.cpp": (
        TIMES[:-1],
        [
            Pick("llama_cpp", "a token of one sequence", QUANTIZED, "a token"),
            Pick("llama_cpp", "a prompt of 512 tokens", QUANTIZED, "512 of prompt"),
            Pick("llama_cpp", "a token for each of 16 sequences", QUANTIZED, "16 sequences"),
        ],
    ),
    "a pass": (
        ("job", "fastexit", "over the roofline"),
        [
            Pick(
                "llama_cpp",
                "a pass",
                (
                    *(
                        f"{x}, {n}"
                        for x in ("bfloat16", "int8")
                        for n in ("1 row", "4 rows", "8 rows")
                    ),
                    "bfloat16, 1 row, 2,000 tokens of context",
                ),
            )
        ],
    ),
    "speculation": (
        ("job", "tokens a second", "passes a token", "over speculate=False", "over plain loop"),
        [
            Pick("decoder", "batches", tuple(f"batch {n}" for n in (1, 4, 16, 64)), "float32"),
            Pick("decoder", "deep loop"),
        ],
    ),
    "copies": (
        ("job", "tokens a second", "passes a token", "over transformers", "over its prompt lookup"),
        [Pick("decoder", "SmolLM2", ("editing", "a story"))],
    ),
    "engine": (
        TIMES[:-1],
        [
            Pick("llama_cpp", "every draft wrong"),
            Pick("decoder", "serving"),
        ],
    ),
    "own model": (
        ("job", "tokens a second", "over LoopedDecoder"),
        [Pick("decoder", "own model", ("float32", "bfloat16"))],
    ),
    "growth": (
        ("job", "time", "memory"),
        [Pick("decoder", "ten times", ("the requests", "the prompt", "the output"))],
    ),
    "int8": (
        ("job", "loss", "added", "same first choice"),
        [Pick("int8", "SmolLM2's loss", ("float32", "int8, our matmul"))],
    ),
    "loop": (
        ("job", "speed-up", "ideal", "plain PyTorch", "steps alone", "streamed"),
        [
            Pick(
                "runtime",
                "small study",
                ("48 rows, batch 1", "1024 rows, batch 1024", "1024 rows, each at its best batch"),
            ),
            Pick("runtime", "long rounds", ("1 x batch 32, 64 tokens of 256",)),
        ],
    ),
}

# The job with the least headroom is added to these.
HEADROOM_COLUMNS = ("job", "instructions a byte", "headroom")
HEADROOM_JOBS = (
    "halt, 4 rounds last, bfloat16",
    "halt, backward, 4 rounds last, bfloat16",
    "expected_loss, both passes, 4 rounds last, bfloat16",
    "readout_signals with KL, 49152 logits, bfloat16",
)
