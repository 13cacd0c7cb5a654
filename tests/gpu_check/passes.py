"""Holds the engine's captured passes against uncaptured ones, and times both.

python -m tests.gpu_check.passes DEVICE TABLE
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

import fastexit as fx
import pytest
import torch
from fastexit.models import DecoderConfig, LoopedDecoder
from torch.testing import assert_close

from benchmarks.padded import OURO_1_4B
from tests.engine.like_a_gpu import like_a_gpu
from tests.gpu_check.runner import NOT_REACHED, UNFINISHED, markdown, report_check
from tests.models.families import sandwich

BATCHES, PROMPT_TOKENS, NEW_TOKENS, TURNS = (1, 16), 8, 12, 3
# The value of `compile` for each.
ROUTES = {"uncaptured": False, "captured": None}


@contextmanager
def counting_replays(device: str) -> Iterator[list[object]]:
    """Yields a list that grows with each replay. On the CPU, a stand-in records the graphs."""
    replays: list[object] = []
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(like_a_gpu())
        patch, replay = (
            stack.enter_context(pytest.MonkeyPatch.context()),
            torch.cuda.CUDAGraph.replay,
        )
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(x) or replay(x))
        yield replays


def decode(engine: fx.Engine, prompts: list[list[int]], **options: object) -> list:
    requests = [engine.add(ids, NEW_TOKENS, eos_token_id=[], **options) for ids in prompts]
    engine.run()
    return requests


def assert_capturing_changes_nothing(
    model: fx.LoopedModel, device: str, **settings: object
) -> None:
    """`model` is in float64. The second batch replays the first one's graphs on new values."""
    batches, made = ([[5, 9, 2], [7, 1], [3, 3, 8, 4, 6]], [[11, 4, 2, 9], [6]]), []
    for name, switch in ROUTES.items():
        with counting_replays(device) as replays:
            engine = fx.Engine(model, compile=switch, **settings)
            made.append([x for one in batches for x in decode(engine, one, temperature=1, seed=0)])
        assert len(replays) > engine.passes / 2 if name == "captured" else not replays
    for plain, captured in zip(*made, strict=True):
        assert (captured.tokens, captured.index) == (plain.tokens, plain.index)
        assert_close(captured.logprobs, plain.logprobs, rtol=1e-5, atol=1e-6)


def seconds_a_pass(model: fx.LoopedModel, device: str, batch: int, route: str) -> float:
    """By the host's clock, since what a graph saves is the host's time."""
    prompts, times = torch.randint(model.vocab_size, (batch, PROMPT_TOKENS)).tolist(), []
    with counting_replays(device) as replays:
        engine = fx.Engine(model, max_sequences=batch, speculate=False, compile=ROUTES[route])
        for _ in range(TURNS):  # The first one or two include the captures.
            passes, start = engine.passes, perf_counter()
            decode(engine, prompts)  # Reading the last tokens waits for the device.
            times.append((perf_counter() - start) / (engine.passes - passes))
    assert bool(replays) == (route == "captured")
    return min(times)


def timed_model(device: str) -> tuple[LoopedDecoder, str]:
    """Without drafts or exits, random weights take as long as trained ones."""
    if device == "cpu":
        config = DecoderConfig(
            vocab_size=64, hidden_size=32, mlp_size=32, layers=1, heads=2, rounds=2
        )
        return LoopedDecoder(config).eval(), "A rehearsal on the CPU, whose figures mean nothing"
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    with torch.device(device):
        model = LoopedDecoder(OURO_1_4B).to(dtype).eval()
    return model, f"{torch.cuda.get_device_name()}, passes at Ouro-1.4B's shape in {dtype}"


def main(device: str, table: Path) -> None:
    for batch in BATCHES:
        report_check(f"batch {batch}", NOT_REACHED)
    report_check("the same tokens", UNFINISHED)
    assert_capturing_changes_nothing(sandwich(device), device)
    report_check("the same tokens", "passed")
    model, title = timed_model(device)
    rows = [["batch", *(f"{route}, ms a pass" for route in ROUTES), "speed-up"]]
    for batch in BATCHES:
        report_check(f"batch {batch}", UNFINISHED)
        plain, captured = (seconds_a_pass(model, device, batch, route) for route in ROUTES)
        rows.append(
            [str(batch), *(f"{x:.2f}" for x in (1e3 * plain, 1e3 * captured, plain / captured))]
        )
        table.write_text(f"{title}\n\n{markdown(rows)}", "utf-8")
        report_check(f"batch {batch}", "passed")


if __name__ == "__main__":
    torch.manual_seed(0)
    main(sys.argv[1], Path(sys.argv[2]))
