"""`torch.onnx.export` with a dynamic batch, run in onnxruntime."""

from math import inf, nan

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

onnxruntime = pytest.importorskip("onnxruntime")  # A GPU machine may have no way to install it.


def gate_ops(logits, states, draws):
    probs = logits.sigmoid()
    return (
        fx.halt(logits=logits, threshold=0.8, uniform=draws, act_eps=0.01),
        fx.halt(probs=probs.T, dim=0, threshold=draws, tail="renormalize", min_rounds=2),
        fx.exit_mass(logits=logits, log=True, tail="drop"),
        fx.threshold_exit(logits=logits, threshold=1.0, max_rounds=(draws * 4).long() + 1),
        fx.sample_exit(probs=probs, uniform=draws),
        fx.act(probs=probs, max_rounds=3),
    )


def state_ops(logits, states, draws):
    weights, index = fx.act(logits=logits).weights, (draws * 5).long() - 1
    return (
        fx.mix_states(states, weights),
        fx.interpolate_states(states.unbind(1), weights),
        fx.select_states(states, index),
    )


def signal_ops(logits, states, draws):
    now, before = states[:, 1], states[:, 0]
    return fx.readout_signals(now), fx.readout_signals(now, before), fx.state_change(now, before)


def masked_loop(logits, states, draws):
    def step(state, round_index):
        return state + states[:, round_index], fx.Signals(gate_logits=logits[:, round_index])

    policies = fx.policies.CdfThreshold(0.8), fx.policies.Act()
    return [fx.run_adaptive(step, states[:, 0], x, 4, shapes="masked") for x in policies]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, logits, states, draws):
        return [x for x in tree_leaves(self.function(logits, states, draws)) if x is not None]


def make_inputs(rows):
    """The first row has a certain exit, a NaN state after it, and a masked vocabulary."""
    logits, states = torch.randn(rows, 4), torch.randn(rows, 4, 6)
    logits[0, :3], states[0, 3] = torch.tensor([-inf, -1, inf]), nan
    states[0, :2, 0] = -inf
    return {"logits": logits, "states": states, "draws": torch.rand(rows)}


@pytest.mark.parametrize("function", [gate_ops, state_ops, signal_ops, masked_loop])
def test_onnxruntime_gives_the_same_answers(function, tmp_path):
    module, path = Module(function).eval(), tmp_path / "model.onnx"
    batch = [{0: torch.export.Dim.DYNAMIC}] * 3
    torch.onnx.export(module, (*make_inputs(3).values(),), path, dynamic_shapes=batch)
    session = onnxruntime.InferenceSession(path)
    for rows in (1, 37):
        inputs = make_inputs(rows)
        found = session.run(None, {x.name: inputs[x.name].numpy() for x in session.get_inputs()})
        expected = module(**inputs)
        assert_close([*map(torch.tensor, found)], expected, rtol=1e-4, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("source", ["inference mode", "exported program"])
def test_other_ways_to_export(source, tmp_path):
    module, path = Module(lambda z, *_: fx.exit_mass(logits=z)).eval(), tmp_path / "model.onnx"
    inputs = (*make_inputs(3).values(),)
    with torch.inference_mode(source == "inference mode"):
        model = module if source == "inference mode" else torch.export.export(module, inputs)
        torch.onnx.export(model, inputs, path)
    session, named = (
        onnxruntime.InferenceSession(path),
        dict(zip(make_inputs(1), inputs, strict=True)),
    )
    (found,) = session.run(None, {x.name: named[x.name].numpy() for x in session.get_inputs()})
    assert_close([torch.tensor(found)], module(*inputs))
