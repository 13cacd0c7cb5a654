"""`readout_signals` and `state_change` against plain PyTorch."""

from functools import lru_cache, partial
from itertools import product

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close

from benchmarks.contenders import contenders, pick
from benchmarks.peers import signals as peers

READOUT_PEERS = {"topk": peers.readout_with_topk, "maxima": peers.readout_with_maxima}
CHANGE_PEERS = {"norms": peers.change_with_norms}
# Rows on the CPU, the vocabulary, and whether KL is wanted. A GPU gets eight times the large rows.
READOUTS = [
    (512, 49152, True),
    (512, 49152, False),
    (128, 151936, True),
    (8, 49152, True),
    (1, 151936, True),
    (262144, 2, True),
]


@lru_cache(maxsize=1)
def make_pair(rows, length, device):
    current = 3 * torch.randn(rows, length, device=device)
    return current.bfloat16(), (current + 0.3 * torch.randn_like(current)).bfloat16()


def scaled(rows, device):
    return rows * 8 if device != "cpu" and rows > 8 else rows


def readout_signals(logits, previous):
    found = fx.readout_signals(logits, previous)
    signals = [found.answer, found.confidence, found.margin, found.entropy]
    return signals if previous is None else [*signals, found.kl]


def state_change(state, previous):
    found = fx.state_change(state, previous)
    return [found.distance, found.relative_change, found.cosine]


@pytest.mark.parametrize(
    "rows, vocabulary, kl, contender",
    [(*job, contender) for job, contender in product(READOUTS, contenders(READOUT_PEERS))],
)
def test_readout_signals(measure, measure_floor, device, rows, vocabulary, kl, contender):
    rows = scaled(rows, device)
    job = f"readout_signals | {[rows, vocabulary]}, {'with' if kl else 'no'} KL"
    if contender == "copy":
        return measure_floor(job, rows * (2 * vocabulary * (1 + kl) + 20 + 4 * kl))
    logits, previous = make_pair(rows, vocabulary, device)
    previous = previous if kl else None
    call = pick(contender, readout_signals, READOUT_PEERS)
    trusted = readout_signals if call is not readout_signals else peers.readout_with_topk
    (answer, *floats), (other, *wanted) = call(logits, previous), trusted(logits, previous)
    assert_close(floats, wanted, rtol=1e-3, atol=1e-4)
    # topk breaks ties in its own way.
    assert logits.gather(-1, answer[:, None]).equal(logits.gather(-1, other[:, None]))
    measure(job, contender, partial(call, logits, previous), memory=True)


@pytest.mark.parametrize("rows, contender", list(product((16384, 8), contenders(CHANGE_PEERS))))
def test_state_change(measure, measure_floor, device, rows, contender):
    rows, hidden = scaled(rows, device), 2048
    job = f"state_change | {[rows, hidden]}"
    if contender == "copy":
        return measure_floor(job, rows * (4 * hidden + 12))
    pair = make_pair(rows, hidden, device)
    call = pick(contender, state_change, CHANGE_PEERS)
    trusted = state_change if call is not state_change else peers.change_with_norms
    assert_close(call(*pair), trusted(*pair), rtol=1e-4, atol=0)
    measure(job, contender, partial(call, *pair), memory=True)
