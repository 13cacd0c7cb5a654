"""`linear_readout`, against the signals and the cross-entropy of logits that are held whole."""

import fastexit as fx
import pytest
import torch
from torch.nn.functional import linear
from torch.testing import assert_close

from benchmarks.memory import peak_bytes
from tests.heads import VOCABULARY, make_head, round_losses, small_chunks  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_chunks")


def make_call(*args, **options):
    return {name: x for name, x in make_head(*args, **options).items() if name != "logits"}


def signals_of(logits):
    rounds = logits.unbind(-2)
    each = map(fx.reference.readout_signals, rounds, [None, *rounds])
    return fx.Signals.stack([fx.Signals(**vars(read)) for read in each])


def assert_same(found, expected, **tolerances):
    assert_close(vars(found.signals), vars(expected.signals), equal_nan=True, **tolerances)
    assert_close(found.loss, expected.loss, **tolerances)


@pytest.mark.parametrize("rows, rounds", [((3, 5), 3), ((), 2), ((7,), 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_against_whole_logits(ops, dtype, rows, rounds):
    call = make_call(ops.device, dtype, rows, rounds)
    read = ops.linear_readout(**call)
    logits = linear(call["states"], call["weight"], call["bias"])
    expected = signals_of(logits)
    if rounds == 1:
        expected = fx.Signals(**vars(expected) | {"kl": expected.entropy * torch.nan})
    assert_same(read, fx.LinearReadout(expected, round_losses(**call)))
    assert not (read.loss.requires_grad or read.signals.entropy.requires_grad)


def test_a_list_of_sliced_rounds_and_no_targets(ops):
    call = make_call(ops.device)
    states = call["states"][:, :-1]
    read = ops.linear_readout(states.unbind(-2), call["weight"])
    assert_same(read, fx.LinearReadout(signals_of(linear(states, call["weight"]))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(ops, dtype):
    call = make_call(ops.device)
    with torch.no_grad():  # Few bits, so that every order of summing gives the same logits.
        call["states"].round_(), call["weight"].mul_(4).round_().div_(4), call["bias"].round_()
        call["states"] *= 1 + 2**-14  # Lost in the cast.
    with torch.autocast(ops.device, dtype):
        read = ops.linear_readout(**call)
    call["states"] = call["states"].round()
    assert_same(read, fx.reference.linear_readout(**call))


def test_ignored_and_bad_targets(device):
    call = make_call(device, rows=(3,))
    call["states"].detach()[0] = torch.nan
    call["targets"] = torch.tensor([5, 1, 2], device=device, dtype=torch.uint8)
    loss = fx.linear_readout(**call, ignore_index=5).loss
    assert not loss[0].any() and (loss[1:] > 0).all()
    call["targets"][1] = VOCABULARY
    if device == "cuda":
        assert fx.linear_readout(**call).loss[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=r"from 0 to 82, or ignore_index, got 83 at \[1\]"):
            fx.linear_readout(**call)


def test_no_rows(device):
    read = fx.linear_readout(**make_call(device, rows=(2, 0)))
    assert read.loss.shape == read.signals.answer.shape == (2, 0, 4)


def test_memory_is_that_of_the_results(device):
    call = make_call(device, rows=(200,))
    assert peak_bytes(lambda: fx.linear_readout(**call), device) < 200 * VOCABULARY * 4


def test_compile_and_vmap(device):
    call = make_call(device, ignored=0)
    expected = fx.linear_readout(**call)
    compiled = torch.compile(fx.linear_readout, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**call), expected, rtol=0, atol=0)
    mapped = torch.vmap(lambda s, t: fx.linear_readout(s, call["weight"], t, call["bias"]))
    assert_same(mapped(call["states"], call["targets"]), expected)


def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Reader(torch.nn.Linear):
        def forward(self, states, targets):
            read = fx.linear_readout(states, self.weight, targets, self.bias)
            return read.signals.answer, read.signals.kl, read.loss

    module, call = Reader(16, VOCABULARY).eval(), make_call()
    inputs = {name: call[name].detach() for name in ("states", "targets")}
    torch.onnx.export(module, (*inputs.values(),), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_close([*map(torch.tensor, found)], module(**inputs), equal_nan=True)
