"""The fused output head, against its bare matmuls and against plain PyTorch."""

from functools import partial

import fastexit as fx
import pytest
import torch
from fastexit.ops.build import HAS_BFLOAT16_MATMUL
from fastexit.ops.head_chunks import cross_entropy_in_place, empty_operand

from benchmarks.baselines import head as baselines
from benchmarks.baselines.losses import ENTROPY_WEIGHT
from benchmarks.contenders import pick
from benchmarks.memory import checked_peaks, peak_bytes
from benchmarks.turns import time_in_turns

VOCABULARY, HIDDEN, ROUNDS, TOKENS = 49152, 512, 4, 2048
TURNS = 3
EMULATED_TOKENS = 384


def is_emulated(dtype, device):
    """Such a CPU takes 4 to 200 times as long for such a matmul, so fastexit uses float32."""
    return dtype != "float32" and device == "cpu" and not HAS_BFLOAT16_MATMUL


def make_job(tokens, dtype, device):
    floats = torch.randn(tokens, ROUNDS, HIDDEN), torch.randn(VOCABULARY, HIDDEN) / HIDDEN**0.5
    states, weight = (x.to(device, getattr(torch, dtype)).requires_grad_() for x in floats)
    gates = torch.randn(tokens, ROUNDS, device=device, requires_grad=True)
    return states, weight, torch.randint(VOCABULARY, (tokens,), device=device), gates


def head_loss(states, weight, targets, gates):
    return fx.losses.linear_expected_loss(
        states, weight, targets, logits=gates, exit_entropy_weight=ENTROPY_WEIGHT
    )


def head_readout(states, weight, targets):
    read = fx.linear_readout(states, weight, targets)
    return read.signals.entropy, read.loss


def both_passes(forward, states, weight, targets, gates):
    loss = forward(states, weight, targets, gates)
    return loss, *torch.autograd.grad(loss, (states, weight, gates))


def bare_matmuls(states, weight, rows, backward):
    """So many rows at a time, into buffers that are already mapped, on huge pages and padded."""
    states, weight = states.detach().flatten(0, 1), weight.detach()
    shapes = (rows, VOCABULARY + 128 // weight.itemsize), (rows, HIDDEN), weight.shape
    padded, of_states, of_weight = (
        empty_operand(weight, x, weight.dtype)[0].zero_() for x in shapes
    )

    def call():
        for part in states.split(rows):
            logits = torch.mm(part, weight.T, out=padded[: len(part), :VOCABULARY])
            if backward:
                torch.mm(logits, weight, out=of_states[: len(part)])
                of_weight.addmm_(logits.T, part)

    return call


def run_job(benchmark, device, job, calls, matmuls):
    """The roofline is the faster of the matmuls made whole and made in chunks."""
    peaks = checked_peaks(calls, device, 0.02 if "bfloat16" in job else 1e-4)
    if not benchmark.enabled:
        return
    rows = len(matmuls.args[0]) * ROUNDS
    rooflines = {"whole": matmuls(rows)} | ({"chunks": matmuls(512)} if rows > 512 else {})
    figures = time_in_turns(benchmark, device, calls | rooflines, TURNS)
    for name, peak in peaks.items():
        figures[name]["peak_bytes"] = peak
    each = {name: figures.pop(name)["seconds"] for name in rooflines}
    benchmark.extra_info["jobs"] = {
        job: figures | {"matmuls": {"seconds": min(each.values()), **each}}
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loss(benchmark, device, dtype):
    tokens = EMULATED_TOKENS if is_emulated(dtype, device) else TOKENS
    job = make_job(tokens, dtype, device)
    calls, factors = {"fastexit": partial(both_passes, head_loss, *job)}, job[:2]
    if is_emulated(dtype, device):  # The fastest bare matmuls, and no baseline: it takes minutes.
        factors = [x.float() for x in factors]
    else:
        plain = pick("plain, compiled", head_loss, {"plain": baselines.head_loss})
        calls["plain, compiled"] = partial(both_passes, plain, *job)
        calls["plain, compiled"]()  # So that its peak is not the compiler's.
    matmuls = partial(bare_matmuls, *factors, backward=True)
    run_job(benchmark, device, f"speed | loss, {tokens:,} tokens, {dtype}", calls, matmuls)


@torch.no_grad()
def test_readout(benchmark, device):
    job = make_job(TOKENS, "float32", device)[:3]
    functions = {"fastexit": head_readout, "by round, eager": baselines.head_readout}
    calls = {name: partial(function, *job) for name, function in functions.items()}
    matmuls = partial(bare_matmuls, *job[:2], backward=False)
    run_job(benchmark, device, f"speed | readout, {TOKENS:,} tokens, float32", calls, matmuls)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernel(benchmark, device, dtype):
    """The roofline reads and writes the chunk once."""
    logits = torch.randn(384, VOCABULARY, device=device).to(getattr(torch, dtype))
    weights, losses = torch.ones(2, len(logits), device=device)
    targets = torch.arange(len(logits), device=device)
    expected = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    calls = {"fastexit": partial(cross_entropy_in_place, logits, targets, weights, losses)}
    calls["fastexit"]()
    torch.testing.assert_close(losses, expected)
    calls["copy"] = logits.view(torch.int32).clone().bitwise_not_
    figures = time_in_turns(benchmark, device, calls, 7, 0.05)
    benchmark.extra_info["jobs"] = {f"speed | the kernel alone, 384 rows, {dtype}": figures}


@pytest.mark.parametrize(
    "tokens, dtype",
    [(TOKENS, "float32"), (10 * TOKENS, "float32"), (TOKENS, "bfloat16"), (TOKENS, "autocast")],
)
def test_memory(benchmark, device, tokens, dtype):
    if is_emulated(dtype, device):
        tokens = 192 if dtype == "bfloat16" else 128  # One chunk of the largest size.
    job = make_job(tokens, "float32" if dtype == "autocast" else dtype, device)
    forward = torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast")(head_loss)
    peak = benchmark.pedantic(peak_bytes, (partial(both_passes, forward, *job), device))
    figures = {"fastexit": {"peak_bytes": peak, "gradient_bytes": job[0].nbytes}}
    benchmark.extra_info["jobs"] = {f"memory | {tokens:,} tokens, {dtype}": figures}
