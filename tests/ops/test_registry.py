"""What every op shares: raw calls, the dispatcher, and the way to the native module."""

import fastexit as fx
import pytest
import torch
from fastexit.ops import decode, launch, registry
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def every_op(z, states):
    """Both passes of each op, and both loops."""
    z, states = z.detach().requires_grad_(), states.detach().requires_grad_()
    draws, prior = z.detach()[:, 0].sigmoid(), z.new_full((4,), 0.25)
    h = fx.halt(logits=z, threshold=draws, act_eps=0.01)
    total = fx.losses.expected_loss(z * z, logits=z, prior=prior, prior_weight=0.1, max_rounds=3)
    total = total + fx.mix_states(states, fx.exit_mass(logits=z)).sum()
    total = total + fx.interpolate_states(states.unbind(1), fx.act(logits=z).weights).sum()
    total = total + fx.select_states(states, fx.sample_exit(logits=z, uniform=draws)).sum()
    found = [h, fx.threshold_exit(logits=z, threshold=0.8), torch.autograd.grad(total, (z, states))]
    found += fx.readout_signals(states, states * 2), fx.state_change(states, states * 2)

    def step(state, _):
        return state.roll(-1, 1), fx.Signals(gate_logits=state[:, 0])

    torch.manual_seed(0)
    for policy in (fx.policies.CdfThreshold(0.8), fx.policies.Sampled(), fx.policies.Act()):
        mix = torch.sin if isinstance(policy, fx.policies.Act) else None
        for gates, shapes in [(z, "compact"), (z.detach(), [4, 16]), (z.detach(), "masked")]:
            found.append(fx.run_adaptive(step, gates, policy, 4, mix, shapes=shapes))
            found += fx.stream_adaptive(
                step,
                gates.split(2),
                policy,
                4,
                mix,
                batch_size=16 if shapes == [4, 16] else 3,
                shapes=shapes,
            )
    return [x for x in tree_leaves(found) if x is not None]


def head_ops(z, states):
    """These always go through the dispatcher."""
    weight, targets = states[0].detach().requires_grad_(), z.argmax(1)
    loss = fx.losses.linear_expected_loss(states, weight, targets, logits=z)
    found = loss, torch.autograd.grad(loss, weight), fx.linear_readout(states, weight, targets)
    return [x.nan_to_num() for x in tree_leaves(found) if x is not None]


def decoding_ops(z):
    """On the CPU alone."""
    heads = z[:1, None]
    first = torch.zeros(1, dtype=torch.int64)
    decode.cached_attention(
        heads,
        heads,
        heads,
        *z.new_zeros(2, 1, 1, 4),
        first,
        first[None].int(),
        first,
        first,
        1.0,
        0,
    )
    decode.decode_linear(z, z)


@pytest.fixture
def inputs():
    return torch.randn(9, 4), torch.randn(9, 4, 3)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of_op = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastexit":
            self.of_op[op] = args
        return op(*args, **kwargs or {})


def test_the_dispatcher_changes_nothing_and_is_skipped_only_when_idle(inputs, monkeypatch):
    with Calls() as calls:
        watched = every_op(*inputs)
        head_ops(*inputs)
        decoding_ops(inputs[0])
    with torch.profiler.profile() as profile:
        every_op(*inputs)
        head_ops(*inputs)
        decoding_ops(inputs[0])
    names = {op.name() for op in calls.of_op}
    assert names == {f"fastexit::{name}" for name in torch.ops.fastexit}
    assert names == {
        event.name for event in profile.events() if event.name.startswith("fastexit::")
    }
    monkeypatch.delattr(type(torch.ops.fastexit.halt.default), "__call__")
    assert_close(every_op(*inputs), watched, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_missing_tensor_is_named(inputs, mode):
    with Calls() as calls:
        every_op(*inputs)
        head_ops(*inputs)
        decoding_ops(inputs[0])
    for op, args in calls.of_op.items():
        for k, argument in enumerate(op._schema.arguments):
            if str(argument.type) == "Tensor":
                with mode(), pytest.raises(TypeError, match=f"for {argument.name}, got None"):
                    op(*args[:k], None, *args[k + 1 :])
            elif str(argument.type) == "List[Tensor]":
                with mode(), pytest.raises(RuntimeError, match=f"argument '{argument.name}'"):
                    op(*args[:k], [None], *args[k + 1 :])
        with pytest.raises(RuntimeError, match="missing value for argument"):
            op()


def test_enable_grad_inside_inference_mode(inputs):
    z, states = (x.requires_grad_() for x in inputs)
    with torch.inference_mode(), torch.enable_grad():
        weights = fx.exit_mass(logits=z)
        mixed = fx.mix_states(states, weights)
    assert not (weights.requires_grad or mixed.requires_grad)
    assert mixed.equal(fx.mix_states(states, fx.exit_mass(logits=z)))


def test_a_backward_op_says_that_it_has_no_derivative():
    grad, index = torch.ones(2, 3, requires_grad=True), torch.tensor([0, 1])
    with pytest.raises(NotImplementedError, match="backward cannot be differentiated"):
        torch.ops.fastexit.select_states_backward(grad, index, 2, True, False)


def test_another_default_device(inputs):
    expected = every_op(*inputs) + head_ops(*inputs)
    with torch.device("meta"):
        found = every_op(*inputs) + head_ops(*inputs)
        timing = fx.time_policy(
            lambda s, _: (s, fx.Signals()), inputs, fx.policies.FixedDepth(2), 3
        )
        with pytest.raises(ValueError, match=r"must be in \[0, 1\]"):
            fx.halt(probs=inputs[0])
    assert_close(found, expected, rtol=0, atol=0)
    assert timing.mean_rounds == 2


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda args: args.pop("cdf"), "a dict with the keys gates, log_mass"),
        (lambda args: args.update(pdf=None), "got .*'pdf'"),
        (lambda args: args.update(pdf=args.pop("cdf")), "got .*'pdf'"),
        (lambda args: args["gates"].pop("rows"), "the keys values, rows"),
        (lambda args: args["gates"].update(tail="keep"), "one of force, renormalize, drop"),
        (lambda args: args["gates"].update(rounds=2**32 + 4), "a number that fits"),
    ],
)
def test_arguments_that_do_not_match_their_struct(monkeypatch, change, message):
    def changed_launch(name, args, like):
        change(args)
        return launch.launch(name, args, like)

    monkeypatch.setattr("fastexit.ops.halt.launch", changed_launch)
    with pytest.raises(TypeError, match=message):
        fx.halt(logits=torch.zeros(4))


def test_a_dtensor_rule_for_no_argument():
    with pytest.raises(ValueError, match="no argument prior"):
        registry.define_op("f(Tensor x) -> Tensor", allocate=list, fill=print, shared=["prior"])
