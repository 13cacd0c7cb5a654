"""`readout_signals` and `state_change` against plain PyTorch."""

from functools import lru_cache, partial

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close

from benchmarks.baselines import signals as baselines
from benchmarks.contenders import contenders
from benchmarks.roofline import roofline

READOUT_BASELINES = {"topk": baselines.readout_with_topk, "maxima": baselines.readout_with_maxima}
CHANGE_BASELINES = {"norms": baselines.change_with_norms}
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


@pytest.mark.parametrize("rows, vocabulary, kl", READOUTS)
def test_readout_signals(compare, device, rows, vocabulary, kl):
    rows = scaled(rows, device)
    logits, previous = make_pair(rows, vocabulary, device)
    functions = contenders(readout_signals, READOUT_BASELINES)
    calls = {name: partial(f, logits, previous if kl else None) for name, f in functions.items()}
    other, *wanted = outputs = calls["fastexit"]()
    for call in calls.values():
        answer, *floats = call()
        assert_close(floats, wanted, rtol=1e-3, atol=1e-4)
        # topk breaks ties in its own way.
        assert logits.gather(-1, answer[:, None]).equal(logits.gather(-1, other[:, None]))
    calls["copy"] = roofline(logits.nbytes * (1 + kl), [x.nbytes for x in outputs], device)
    compare(f"readout_signals | {[rows, vocabulary]}, {'with' if kl else 'no'} KL", calls)


@pytest.mark.parametrize("rows", [16384, 8])
def test_state_change(compare, device, rows):
    rows, hidden = scaled(rows, device), 2048
    pair = make_pair(rows, hidden, device)
    calls = {
        name: partial(f, *pair) for name, f in contenders(state_change, CHANGE_BASELINES).items()
    }
    for call in calls.values():
        assert_close(call(), calls["fastexit"](), rtol=1e-4, atol=0)
    calls["copy"] = roofline(2 * pair[0].nbytes, [4 * rows] * 3, device)
    compare(f"state_change | {[rows, hidden]}", calls)
