"""readout_signals and state_change, on every kernel."""

from math import inf, log, nan

import fastexit as fx
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from benchmarks.memory import peak_bytes
from tests.ops.row_layouts import LAYOUTS, padded

OPS = ["readout_signals", "state_change"]
BF16 = torch.bfloat16
DTYPES = [torch.float16, BF16, torch.float32, torch.float64]
SHAPES = {
    "one row": (2,),
    "many short rows": (7, 11, 3),
    "bundles, vectors and a remainder": (19, 64 + 32 + 7),
    "several CPU blocks, one CUDA warp": (3, 4096),
    "segments and parts, odd": (2, 16384 + 5001),
}
LONG = 16384 + 5001
# The short kernel, one block, and several segments or parts.
LENGTHS = [5, 300, LONG]


def exact_readout(logits, previous):
    log_q, log_p = logits.double().log_softmax(-1), previous.double().log_softmax(-1)
    q, p = log_q.exp(), log_p.exp()
    first, second = q.topk(2).values.unbind(-1)
    entropy = -torch.xlogy(q, q).sum(-1)
    kl = torch.where(p > 0, p * (log_p - log_q), 0).sum(-1)
    return logits.argmax(-1), first, first - second, entropy, kl


def exact_change(state, previous):
    state, previous = state.double(), previous.double()
    distance = (state - previous).norm(dim=-1)
    norms = state.norm(dim=-1), previous.norm(dim=-1)
    return distance, distance / norms[0], (state * previous).sum(-1) / norms[0] / norms[1]


def fields(result):
    return list(vars(result).values())


def assert_right(ops, op, current, previous):
    exact = exact_readout if op == "readout_signals" else exact_change
    found, wanted = fields(getattr(ops, op)(current, previous)), exact(current, previous)
    dtype = torch.promote_types(current.dtype, torch.float32)
    eps = max(torch.finfo(dtype).eps, 1e-14)  # The plain formula has its own float64 error.
    for value, truth in zip(found, wanted, strict=True):
        assert value.dtype == (dtype if truth.is_floating_point() else torch.int64)
        assert_close(value.to(truth.dtype), truth, rtol=100 * eps, atol=8 * eps)


def randn(ops, *shape):
    return torch.randn(shape, dtype=torch.float64, device=ops.device)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("op", OPS)
def test_against_float64(ops, op, shape):
    for dtype in DTYPES:
        current = 3 * randn(ops, *shape)
        for change in (0.1, 5):
            previous = current + change * randn(ops, *shape)
            assert_right(ops, op, current.to(dtype), previous.to(dtype))


@pytest.mark.parametrize("op", OPS)
def test_longest_vocabulary(backend, op):
    assert_right(backend, op, *(4 * randn(backend, 2, 1, 262144 + 1)).to(BF16))


@pytest.mark.parametrize("length", LENGTHS)
def test_without_previous(ops, length):
    for dtype in DTYPES:
        logits = (3 * randn(ops, 2, length)).to(dtype)
        *alone, kl = fields(ops.readout_signals(logits))
        *paired, unmoved = fields(ops.readout_signals(logits, logits))
        assert kl is None and unmoved.tolist() == [0, 0]
        assert_close(alone, paired)


@pytest.mark.parametrize("length", [6, 80])
@pytest.mark.parametrize("rows", [(2, 3, 2), (2, 2, 2, 2)], ids=["three strides", "too many"])
@pytest.mark.parametrize("op", OPS)
def test_layout_does_not_change_the_bits(backend, op, rows, length):
    current, previous = randn(backend, 2, *rows, length).to(BF16)
    wanted = fields(getattr(fx, op)(current, previous))
    for layout in LAYOUTS:
        for pair in [(layout(current), previous), (layout(current), layout(previous))]:
            assert_close(fields(getattr(fx, op)(*pair)), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("op", OPS)
def test_cpu_bits_do_not_depend_on_the_batch(op, length):
    current, previous = torch.randn(2, 70, length)
    together = fields(getattr(fx, op)(current, previous))
    alone = fields(getattr(fx, op)(current[-1], previous[-1]))
    assert_close([x[-1] for x in together], alone, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_no_temporary_as_long_as_a_row(device, op):
    logits = padded(torch.randn(2, 2, 3, 50257, dtype=BF16, device=device))
    peak = peak_bytes(lambda: getattr(fx, op)(logits[:, :, 1:], logits[:, :, :-1]), device)
    assert peak < logits[0, 0, 0].nbytes // 4


def test_masked_vocabulary(ops):
    result = ops.readout_signals(ops.tensor([0, 0, -inf]))
    assert [x.item() for x in fields(result)[:4]] == approx([0, 0.5, 0, log(2)], abs=1e-7)
    result = ops.readout_signals(ops.tensor([65504, -65504], torch.float16))
    assert [x.item() for x in fields(result)[:4]] == [0, 1, 1, 0]


@pytest.mark.parametrize("mask", [-inf, torch.finfo(torch.float32).min, -1e9, -100.0])
@pytest.mark.parametrize("length", LENGTHS)
def test_masks_over_whole_blocks(ops, length, mask):
    current, previous = randn(ops, 2, 4, length).float()
    kept = torch.zeros(4, length, dtype=torch.bool, device=ops.device)
    kept[0, :2] = kept[1, -2:] = kept[2, ::2] = kept[3, length // 2] = True
    current, previous = current.where(kept, mask), previous.where(kept, mask)
    assert_right(ops, "readout_signals", current, previous)
    assert_right(ops, "readout_signals", randn(ops, 4, length).float(), previous)


@pytest.mark.parametrize("length", LENGTHS)
def test_kl_is_infinite_when_a_possible_answer_is_masked(ops, length):
    previous = randn(ops, 3, length).float()
    previous[2, 1] = -1000
    current = previous.clone()
    current[0, :-1] = current[1, -1] = current[2, 1] = -inf
    assert ops.readout_signals(current, previous).kl.tolist() == [inf] * 3


def test_nearly_equal_readouts(ops):
    result = ops.readout_signals(ops.tensor([0, 1, 2.03125], BF16), ops.tensor([0, 1, 2], BF16))
    assert result.kl.item() == approx(1.0836e-4, abs=1e-8)


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("change", [1e-1, 1e-2, 1e-4])
@pytest.mark.parametrize("length", LENGTHS)
def test_small_kl_keeps_its_digits(backend, length, change, offset):
    # On this grid, float32 holds every logit and every difference exactly.
    previous = (3 * randn(backend, 3, length) * 2**16).round() / 2**16
    current = previous + offset + (change * randn(backend, 3, length) * 2**16).round() / 2**16
    kl = fx.readout_signals(current.float(), previous.float()).kl
    assert_close(kl.double(), exact_readout(current, previous)[-1], rtol=2e-5, atol=1e-15)


@pytest.mark.parametrize("length", LENGTHS)
def test_logits_that_keep_rising(ops, length):
    """Every block brings a new top, so the sums are rescaled as often as they can be."""
    rising = torch.linspace(-150, 150, length, device=ops.device)
    current, previous = torch.stack([rising] * 2), torch.stack([rising * 1.01, rising.flip(0)])
    assert_right(ops, "readout_signals", current, previous)


@pytest.mark.parametrize("length", LENGTHS)
def test_ties_go_to_the_first(ops, length):
    first = torch.tensor([0, 1, length // 3, length - 2], device=ops.device)
    logits = (torch.arange(length, device=ops.device) >= first[:, None]).to(BF16)
    result = ops.readout_signals(logits)
    assert result.answer.equal(first) and result.margin.tolist() == [0] * 4


@pytest.mark.parametrize("length", LENGTHS)
def test_undefined_readouts_stay_in_their_rows(ops, length):
    current, previous = randn(ops, 2, 7, length).float()
    current[0, -2:] = current[1, 1] = previous[4, -1] = nan
    current[1, 0] = current[2, 2:4] = inf
    current[3] = previous[5] = -inf
    result = ops.readout_signals(current, previous)
    assert result.answer.equal(current.argmax(-1))
    for value in (result.confidence, result.margin, result.entropy):
        assert value.isnan().tolist() == [True] * 4 + [False] * 3
    assert result.kl.isnan().tolist() == [True] * 6 + [False]


@pytest.mark.parametrize("length", LENGTHS)
def test_nearly_equal_states(ops, length):
    previous = (100 + randn(ops, 2, length)).float()
    state = previous.clone()
    state[0, -1] = state[0, -1].nextafter(ops.tensor(inf))
    result = ops.state_change(state, previous)
    assert result.distance.tolist() == [2**-17, 0]
    assert result.relative_change.tolist() == approx([2**-17 / state[0].norm().item(), 0], 1e-5, 0)
    assert result.cosine.tolist() == approx([1, 1], abs=1e-6 if ops.name == "reference" else 0)


@pytest.mark.parametrize(
    "state, previous, wanted",
    [
        ([3, 4], [0, 0], [5, 1, 0]),
        ([0, 0], [3, 4], [5, inf, 0]),
        ([0, 0], [0, 0], [0, 0, 0]),
        ([3, 4], [-6, -8], [15, 3, -1]),
        ([3, 4], [-4, 3], [50**0.5, 2**0.5, 0]),
        ([3, nan], [0, 0], [nan, nan, nan]),
        ([3, 4], [inf, 0], [inf, inf, nan]),
        ([3e38, 3e38, 1], [3e38, 3e38, 0], [1, nan, nan]),
    ],
)
def test_states_at_the_edges(ops, state, previous, wanted):
    result = ops.state_change(ops.tensor(state, torch.float32), ops.tensor(previous, torch.float32))
    assert [x.item() for x in fields(result)] == approx(wanted, abs=0, rel=1e-6, nan_ok=True)


def test_float16_squares_do_not_overflow(ops):
    result = ops.state_change(*ops.tensor([[60000, 0], [0, 60000]], torch.float16))
    assert result.relative_change.item() == approx(2**0.5)


@pytest.mark.parametrize("op", OPS)
def test_mixed_dtypes_are_promoted(ops, op):
    current, previous = randn(ops, 3, 9).to(BF16), randn(ops, 3, 9).float()
    found, wanted = (getattr(ops, op)(x, previous) for x in (current, current.float()))
    assert_close(fields(found), fields(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_no_gradient(ops, op):
    current, previous = randn(ops, 2, 3, 9).requires_grad_()
    assert not any(x.requires_grad for x in fields(getattr(ops, op)(current, previous)))


@pytest.mark.parametrize("op", OPS)
def test_empty_batch(device, op):
    empty = torch.zeros(2, 0, 9, device=device)
    assert {x.shape for x in fields(getattr(fx, op)(empty, empty))} == {(2, 0)}


@pytest.mark.parametrize("op", OPS)
def test_offsets_past_32_bits(backend, op):
    # Only the pages that are written take memory.
    far = 2**31 + 8
    storage = torch.UntypedStorage(2 * (far + 256), device=backend.device)
    memory = torch.empty(0, dtype=BF16, device=backend.device).set_(storage)
    for length in (4, 128):
        pair = memory.as_strided((2, 2, length), (128, far, 1)).copy_(torch.randn(2, 2, length))
        assert_right(backend, op, *pair)


def test_one_logit_is_refused_with_its_two_column_form(ops):
    z = ops.tensor([[2.0], [-1.0]])
    with pytest.raises(
        ValueError, match=r"binary head.*torch.cat\(\[torch.zeros_like\(z\), z\], -1\)"
    ):
        ops.readout_signals(z)
    found = ops.readout_signals(torch.cat([torch.zeros_like(z), z], -1))
    assert found.answer.tolist() == [1, 0]
    torch.testing.assert_close(found.confidence, z[:, 0].abs().sigmoid())
