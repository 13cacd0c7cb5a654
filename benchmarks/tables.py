"""Markdown tables of results."""

from benchmarks.results import ROOFLINES, Row


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def size(count: float) -> str:
    scale, unit = (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / scale:.4g} {unit}" if count >= 2**10 else f"{count:.0f} B"


def early_exit_cells(row: Row) -> dict[str, str]:
    """A job that is held against fixed depth, and against what its saved rounds would allow."""
    ours = row.contenders["fastexit"]
    fixed = row.seconds("fixed depth")
    found = {
        "job": row.name,
        "fastexit": duration(ours["seconds"]),
        "fixed depth": duration(fixed),
        "speed-up": f"{fixed / ours['seconds']:.2f}x",
        "ideal": f"{ours['ideal']:.2f}x",
    }
    for baseline in row.baselines:
        if baseline != "fixed depth":
            found[baseline] = f"{fixed / row.seconds(baseline):.2f}x"
    return found


def decoding_cells(row: Row) -> dict[str, str]:
    ours = row.contenders["fastexit"]
    return {
        "job": row.name,
        "first token": duration(ours["first_token"]),
        "tokens a second": f"{ours['batch'] * ours['new_tokens'] / ours['seconds']:.3g}",
        "passes a token": f"{ours['passes'] / (ours['new_tokens'] - 1):.2f}",
        **{
            f"over {baseline}": f"{row.seconds(baseline) / ours['seconds']:.2f}x"
            for baseline in row.baselines
        },
    }


def memory_cells(row: Row) -> dict[str, str]:
    ours = row.contenders["fastexit"]
    return {
        "job": row.name,
        "peak memory": size(ours["peak_bytes"]),
        "without the states' gradient": size(ours["peak_bytes"] - ours["gradient_bytes"]),
    }


def headroom_cells(job: str, counts: dict[str, float]) -> dict[str, str]:
    return {
        "job": job,
        "bytes a row": str(counts["bytes"]),
        "instructions a byte": f"{counts['instructions'] / counts['bytes']:.2f}",
        "headroom": f"{counts['headroom']:.2f}",
        "registers": str(counts["registers"]),
        "spills": f"{counts['local_accesses']:g}",
        "stored sectors' fill": f"{counts['store_fill']:.0%}",
    }


def cells(row: Row) -> dict[str, str]:
    if "gradient_bytes" in (ours := row.contenders["fastexit"]):
        return memory_cells(row)
    if "seconds" not in ours:
        return {"job": row.name, **{name: f"{figure:g}" for name, figure in ours.items()}}
    if "new_tokens" in ours:
        return decoding_cells(row)
    if "ideal" in ours:
        return early_exit_cells(row)
    found = {"job": row.name, "fastexit": duration(row.seconds("fastexit"))}
    if row.baselines:
        found["best baseline"] = f"{duration(row.seconds(row.best_baseline))} ({row.best_baseline})"
        found["speed-up"] = f"{row.speed_up:.2f}x"
    if "passes_a_token" in ours:
        found["passes a token"] = f"{ours['passes_a_token']:.2f}"
    for roofline in row.contenders.keys() & ROOFLINES:
        found["over the roofline"] = f"{row.seconds('fastexit') / row.seconds(roofline):.2f}x"
    if "peak_bytes" in row.contenders["fastexit"]:
        found["peak memory"] = size(row.contenders["fastexit"]["peak_bytes"])
        if row.baselines:
            least = min(row.contenders[baseline]["peak_bytes"] for baseline in row.baselines)
            found["leanest baseline"] = size(least)
    return found


def markdown(lines: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for line in lines for column in line))
    table = [
        columns,
        ["---"] * len(columns),
        *([line.get(c, "") for c in columns] for line in lines),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)
