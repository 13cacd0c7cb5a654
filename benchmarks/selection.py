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
        rivalled = [row for row in results.rows_of(stored) if row.table == self.table and row.peers]
        if rivalled:
            names.append(f"{self.table} | {min(rivalled, key=lead).name}")
        if not names:
            raise LookupError(f"{self.setup}/{self.suite}.json has no table {self.table!r}")
        return [results.row_of(stored, name) for name in dict.fromkeys(names)]


SMALL, LARGE = "[8, 4096, 4], float32, rounds last", "[1024, 4096, 4], float32, rounds last"
TIMES = ("job", "fastexit", "best peer", "speed-up", "over the floor")

# By the name that a page uses: the columns, and the jobs.
TABLES = {
    "gates": (
        TIMES,
        [
            Pick("halting", "halt", ("[64, 1, 4], float32, rounds last", SMALL, LARGE)),
            Pick("halting", "halt", (LARGE,), "halt, huge pages", "cpu-huge-pages"),
            Pick("halting", "halt, forward and backward", (LARGE,), "halt, both passes"),
            Pick("halting", "threshold_exit", ("[2048, 4096, 4], bfloat16, rounds last",)),
            Pick("losses", "expected_loss", ("[1024, 4096, 4], float32 gates",)),
        ],
    ),
    "other ops": (
        TIMES,
        [
            Pick("states", "forward", ("mix_states, 4096 rows, list, half zero",)),
            Pick("states", "forward and backward", label="both passes"),
            Pick("signals", "readout_signals", ("[512, 49152], with KL",)),
            Pick("signals", "state_change"),
            Pick("evaluation", "sweep"),
            Pick("evaluation", "live round"),
        ],
    ),
    "training": (
        (*TIMES, "peak memory", "leanest peer"),
        [
            Pick("training", "step", ("eager", "compiled")),
            Pick(
                "head",
                "speed",
                ("loss, 2,048 tokens, float32", "readout, 2,048 tokens, float32"),
                "fused head",
            ),
        ],
    ),
    "decoding": (
        ("job", "tokens a second", "passes a token", "over plain loop", "over speculate=False"),
        [
            Pick(
                "decoder",
                "one sequence",
                ("float32, greedy", "float32, sampled", "bfloat16, greedy"),
            ),
            Pick("decoder", "batches", ("batch 4, greedy", "batch 16, greedy", "batch 64, greedy")),
        ],
    ),
    "decoding costs": (
        TIMES,
        [
            Pick("decoder", "always overlapping", ("batch 8",)),
            Pick("decoder", "wrong guesses", setup="cpu-avx2"),
            Pick("decoder", "a pass", ("float32, one token", "float32, full pipeline")),
            Pick("decoder", "early exit", ('batch 1, prefill="full"', 'batch 64, prefill="full"')),
        ],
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
