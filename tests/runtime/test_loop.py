"""`run_adaptive` against selecting from a full unroll."""

import weakref
from collections import namedtuple

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.ops import registry
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.runtime.toy import POLICIES, ROUNDS, Toy, countdown, make_state, select, unroll

FORMS = [{}, {"shapes": "masked"}, {"shapes": [4, 16, 64]}, {"max_idle": 0.3}]
BELOW_ONE = policies.EntropyBelow(1)


def sizes_seen(exits, max_rounds=4, **options):
    sizes = []

    def step(state, round_index):
        sizes.append(len(state))
        return countdown(state, round_index)

    with torch.no_grad():
        run = fx.run_adaptive(step, torch.tensor(exits), BELOW_ONE, max_rounds, **options)
    assert run.state.tolist() == exits
    assert run.index.tolist() == [min(index, max_rounds - 1) for index in exits]
    return sizes


def test_the_batch_does_not_wait_for_its_slowest_row(device):
    def step(state, round_index):
        sizes.append(len(state))
        return countdown(state, round_index)

    sizes = []
    run = fx.run_adaptive(step, torch.tensor([0, 0, 0, 3], device=device), BELOW_ONE, 4)
    assert run.index.tolist() == run.state.tolist() == [0, 0, 0, 3]
    assert sum(sizes) == 7


@pytest.mark.parametrize(
    "options, sizes",
    [
        ({}, [5, 4, 2, 1]),
        ({"shapes": [2, 8, 4]}, [8, 4, 2, 2]),
        ({"shapes": [5]}, [5, 5, 5, 5]),
        ({"shapes": "masked"}, [5] * 6),
        ({"max_idle": 0.25}, [5, 5, 2, 1]),
    ],
)
def test_batch_sizes(options, sizes):
    assert sizes_seen([1, 0, 3, 1, 2], 6, **options) == sizes


def test_the_last_round_is_forced():
    assert sizes_seen([9, 0, 9], 3) == [3, 2, 2]
    assert sizes_seen([9, 0], 1) == [2]


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 37])
@torch.no_grad()
def test_equals_the_full_unroll(device, rows, policy, options):
    model, state = Toy().to(device), make_state(rows, device)
    expected, index = select(model, state, policy)
    run = fx.run_adaptive(model, state, policy, ROUNDS, **options)
    assert_close((run.state["hidden"], run.index), (expected["hidden"], index))
    assert run.state["input"].equal(state["input"]) and run.state["nothing"] is None
    assert run.mixed is None
    if rows > 1 and not isinstance(policy, policies.FixedDepth):
        assert len(index.unique()) > 1


@pytest.mark.parametrize("options", FORMS, ids=str)
@torch.inference_mode()
def test_sampled_draws_once_a_row(options):
    model, state = Toy(), make_state(37)
    first, second = (policies.Sampled(generator=torch.Generator().manual_seed(1)) for _ in "12")
    run = fx.run_adaptive(model, state, first, ROUNDS, **options)
    assert run.index.equal(select(model, state, second)[1])


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("grad", [False, True])
def test_act_mix_and_gradients(device, options, grad):
    model, state = Toy().to(device), make_state(37, device)
    with torch.set_grad_enabled(grad):
        run = fx.run_adaptive(
            model, state, policies.Act(), ROUNDS, lambda s: {"h": s["hidden"]}, **options
        )
    states, signals = unroll(model, state)
    act = fx.act(logits=signals.gate_logits)
    chosen = states[torch.arange(37), act.index]
    expected = (states * act.weights[..., None]).sum(1), act.ponder_cost, chosen
    found = run.mixed["h"], run.ponder_cost, run.state["hidden"]
    assert_close(found, expected)
    if grad:
        weights, grads = list(model.parameters()), [torch.randn_like(x) for x in found]
        assert_close(*(torch.autograd.grad(x, weights, grads) for x in (found, expected)))


def test_act_mix_of_the_example_ignores_an_unused_state():
    gates = torch.tensor([[0.2, 0.5, 0.75, 1.0], [0.0, 1.0, 0.0, 0.0]])
    values = torch.tensor([[1.0, 2, 3, 4], [torch.nan, 3, 5, 5]], dtype=torch.bfloat16)

    def step(state, k):
        return (state[0], values[state[0], k]), fx.Signals(gate_probs=gates[state[0], k])

    run = fx.run_adaptive(step, (torch.arange(2), None), policies.Act(), 4, mix=lambda s: s[1])
    assert run.mixed.equal(torch.tensor([2.1, 3], dtype=torch.bfloat16))
    assert_close(run.ponder_cost, torch.tensor([3.3, 3.0]))


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_a_step_that_works_in_place(options):
    def step(state, round_index):
        return state.sub_(1), fx.Signals(entropy=state)

    run = fx.run_adaptive(step, torch.tensor([3.5, 1.25, 2.75]), BELOW_ONE, 4, **options)
    assert run.state.tolist() == [0.5, 0.25, 0.75]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_batch_is_freed_once_its_rows_have_moved(device, streamed):
    earlier = []

    def step(state, round_index):
        assert not any(batch() is not None for batch in earlier)
        state = state.clone()
        earlier.append(weakref.ref(state))
        return countdown(state, round_index)

    exits = torch.arange(4, device=device)
    with torch.no_grad():
        if streamed:
            (run,) = fx.stream_adaptive(step, [exits], BELOW_ONE, 4, batch_size=4)
        else:
            run = fx.run_adaptive(step, exits, BELOW_ONE, 4)
    assert run.index.equal(exits) and len(earlier) == 4


@pytest.mark.parametrize("streamed", [False, True])
def test_a_state_that_wraps_two_tensors(streamed):
    def step(state, round_index):
        return state, countdown(state[0], round_index)[1]

    exits, values = torch.tensor([0, 2, 1, 0, 3]), torch.randn(5, 2)
    state = exits, TwoTensor(values, -values)
    if streamed:
        (run,) = fx.stream_adaptive(step, [state], BELOW_ONE, 4, batch_size=3)
    else:
        run = fx.run_adaptive(step, state, BELOW_ONE, 4)
    assert_close([run.index, run.state[1].a, run.state[1].b], [exits, values, -values])


def test_a_named_tuple_and_a_policy_that_is_only_the_protocol():
    class SumAbove:
        needs = ("entropy",)

        def start(self, rows, device):
            return {"sum": torch.zeros(rows, device=device)}

        def step(self, memory, signals, round_index):
            total = memory["sum"] + signals.entropy
            return {"sum": total}, total > 3

    State = namedtuple("State", "rate nested")
    state = State(torch.tensor([1.0, 4.0, 2.0]), [torch.eye(3)])
    run = fx.run_adaptive(lambda s, k: (s, fx.Signals(entropy=s.rate)), state, SumAbove(), 9)
    assert run.index.tolist() == [3, 0, 1] and run.state.nested[0].equal(torch.eye(3))


def test_the_masked_form_is_one_graph():
    model, state = Toy(), make_state(9)

    def run(state):
        return fx.run_adaptive(
            model, state, policies.Act(), ROUNDS, lambda s: s["hidden"], shapes="masked"
        )

    with torch.no_grad():
        found, expected = torch.compile(run, fullgraph=True, backend="aot_eager")(state), run(state)
    assert_close((found.mixed, found.index), (expected.mixed, expected.index))


@pytest.mark.parametrize("shapes", ["compact", [8, 20]], ids=str)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_other_forms_run_inside_a_compiled_function(shapes, streamed, grad):
    gates, policy = torch.randn(20, ROUNDS), policies.CdfThreshold(0.8)

    def step(state, round_index):
        return state.roll(-1, 1), fx.Signals(gate_logits=state[:, 0])

    def run(gates):
        if streamed:
            runs = fx.stream_adaptive(step, [gates], policy, ROUNDS, batch_size=20, shapes=shapes)
            return torch.cat([run.index for run in runs])
        return fx.run_adaptive(step, gates, policy, ROUNDS, shapes=shapes).index

    torch.compiler.reset()
    with torch.set_grad_enabled(grad):
        found = torch.compile(run, backend="aot_eager")(gates)
    assert found.equal(fx.threshold_exit(logits=gates, threshold=0.8))


def test_a_full_graph_asks_for_the_masked_form():
    def run(x):
        return fx.run_adaptive(lambda s, k: (s, fx.Signals()), x, policies.FixedDepth(1), 2).index

    with pytest.raises(Exception, match='only shapes="masked"'):
        torch.compile(run, fullgraph=True, backend="eager")(torch.ones(2))


@pytest.mark.gpu
@torch.no_grad()
def test_the_masked_form_replays_as_a_cuda_graph():
    model, state, policy = Toy().cuda(), make_state(9, "cuda"), policies.CdfThreshold(0.8)
    fx.run_adaptive(model, state, policy, ROUNDS, shapes="masked")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run = fx.run_adaptive(model, state, policy, ROUNDS, shapes="masked")
    state["input"].normal_()
    graph.replay()
    assert run.index.equal(select(model, state, policy)[1])


@torch.no_grad()
def test_host_syncs_are_one_a_round_and_two_more_where_rows_move():
    exits = torch.tensor([0, 3, 5] * 99)  # A few rows are read with tolist, which leaves no event.
    with torch.profiler.profile() as profile:
        fx.run_adaptive(countdown, exits, BELOW_ONE, 6)
    names = [event.name for event in profile.events()]
    assert names.count("aten::item") + names.count("aten::nonzero") == 5 + 2 * 2


def test_mix_follows_the_weights_that_a_policy_declares():
    class Last:
        needs, start = ("gate",), policies.Act().start
        step = policies.Act().step

        def weight(self, memory, exits):
            return torch.ones(len(memory)) * exits

    model, state = Toy(), make_state(9)
    run = fx.run_adaptive(model, state, Last(), ROUNDS, lambda s: s["hidden"])
    assert len(run.index.unique()) > 1
    assert_close(run.mixed, run.state["hidden"])


@pytest.mark.parametrize("loop", ["streamed", "timed", "progressive"])
def test_a_training_step_can_follow_in_the_same_autocast_block(loop, monkeypatch):
    """Some versions of torch would hand it the weights that were cast without gradients."""

    def step(state, round_index):
        events.append(torch.is_grad_enabled())
        return countdown(state, round_index)

    events, state = [], torch.tensor([2.0, 1.0])
    monkeypatch.setattr(torch, "clear_autocast_cache", lambda: events.append("cleared"))
    if loop == "streamed":
        next(fx.stream_adaptive(step, [state, state], BELOW_ONE, 4, batch_size=2))
    elif loop == "timed":
        fx.time_policy(step, state, BELOW_ONE, 4, repeats=1)
    else:
        fx.losses.progressive_loss(
            lambda x, k: step(x, k)[0], state, torch.sum, max_rounds=50, alpha=1
        )
    last_without_gradients = max(k for k, event in enumerate(events) if event is False)
    assert events[last_without_gradients + 1] == "cleared"


def changing(change):
    """A step that goes wrong once a row has left."""

    def step(state, round_index):
        (exits,), signals = state, countdown(state[0], round_index)[1]
        return (change(exits) if round_index == 2 else (exits,)), signals

    return step


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shapes", ["compact", "masked"])
@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x: (x.double(),), "keep its dtype"),
        (lambda x: (x[:, None],), "keep its dtype"),
        (lambda x: (x[:1],), "one row for each row"),
        (lambda x: (x, x), "keep its structure"),
        (lambda x: (None,), "keep its structure"),
    ],
)
def test_a_state_that_changes_is_refused(change, message, shapes, grad):
    state = (torch.tensor([0.0, 2, 2], requires_grad=grad),)
    with pytest.raises(ValueError, match=message), torch.set_grad_enabled(grad):
        fx.run_adaptive(changing(change), state, BELOW_ONE, 3, shapes=shapes)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"step": None}, TypeError, "step must be a function"),
        ({"step": lambda s, k: s}, TypeError, r"must return \(state, fastexit.Signals\)"),
        ({"step": lambda s, k: (s, s)}, TypeError, r"got \(Tensor, Tensor\)"),
        ({"step": lambda s, k: (s, fx.Signals())}, ValueError, "needs entropy"),
        ({"step": lambda s, k: (s, fx.Signals(entropy=s[:1]))}, ValueError, r"bool tensor \[3\]"),
        ({"state": {}}, ValueError, "at least one tensor"),
        ({"state": torch.ones(())}, ValueError, "one row for each row"),
        ({"state": (torch.ones(3), torch.ones(2))}, ValueError, "tensor 1 of state"),
        ({"state": (torch.ones(3), [4, 5, 6])}, TypeError, "holds a int"),
        ({"state": torch.eye(3).to_sparse()}, TypeError, "must be dense"),
        ({"policy": 0.5}, TypeError, "must be a policy"),
        ({"policy": "policy.json"}, TypeError, "call fastexit.policies.load"),
        ({"policy": policies.MostConfident()}, TypeError, "cannot run live"),
        ({"max_rounds": 0}, ValueError, "at least 1"),
        ({"max_rounds": 10**9}, ValueError, "at most 65536, got 1000000000"),
        ({"max_rounds": 2.0}, TypeError, "integer"),
        ({"mix": lambda s: s}, TypeError, "policies.Act"),
        ({"group": True}, TypeError, "process group"),
        ({"shapes": "padded"}, ValueError, "list of batch sizes"),
        ({"shapes": 4}, ValueError, "list of batch sizes"),
        ({"shapes": torch.tensor([4, 8]).numpy()}, ValueError, "list of batch sizes"),
        ({"shapes": [10**12]}, ValueError, "shapes must be at most 16777216"),
        ({"shapes": [1, 2]}, ValueError, "a size for 3 rows"),
        ({"max_idle": float("nan")}, ValueError, "max_idle"),
    ],
)
def test_bad_arguments(change, error, message):
    args = {"step": countdown, "state": torch.ones(3), "policy": BELOW_ONE, "max_rounds": 4}
    with pytest.raises(error, match=message):
        fx.run_adaptive(**args | change)


class Marked(torch.Tensor):
    pass


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen = getattr(self, "seen", set()) | {op.name()}
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "policy",
    [policies.CdfThreshold(0.8, min_rounds=2), policies.Act(), policies.Sampled()],
    ids=str,
)
@pytest.mark.parametrize("field", ["gate_probs", "gate_logits"])
@torch.no_grad()
def test_the_ops_are_skipped_only_when_the_dispatcher_is_idle(backend, policy, field, monkeypatch):
    gates = torch.rand(70, ROUNDS, device=backend.device)
    gates = (gates if field == "gate_probs" else gates.logit()).bfloat16()

    def run():
        torch.manual_seed(1)
        return fx.run_adaptive(
            lambda s, k: (s, fx.Signals(**{field: s[:, k]})), gates, policy, ROUNDS
        )

    with Watch() as watch:
        found = run()
    torch.manual_seed(1)
    assert found.index.equal(policy.decide(fx.Signals(**{field: gates})))
    monkeypatch.delattr(registry._Op, "route")
    assert_close(vars(run()), vars(found), rtol=0, atol=0)
    assert found.state.equal(gates)
    assert sum(name.startswith("fastexit::") for name in watch.seen) == 1


@pytest.mark.parametrize(
    "disguise",
    [lambda x: torch._neg_view(-x), lambda x: x.as_subclass(Marked), lambda x: x.T.contiguous().T],
    ids=["negated", "subclass", "strided"],
)
@torch.no_grad()
def test_tensors_whose_bytes_are_not_their_values(disguise):
    gates, policy = torch.randn(9, ROUNDS), policies.CdfThreshold(0.8)

    def step(state, k):
        plain = state.as_subclass(torch.Tensor).resolve_neg()
        seen = torch._neg_view(-plain) if k == 1 else plain
        return disguise(plain) if k == 2 else plain, fx.Signals(gate_logits=seen[:, k])

    run = fx.run_adaptive(step, gates, policy, ROUNDS)
    assert run.index.equal(policy.decide(fx.Signals(gate_logits=gates))) and run.state.equal(gates)


@torch.no_grad()
def test_zeros_that_have_no_memory():
    def zeros(rows):
        with torch.enable_grad():
            x = torch.ones(rows, requires_grad=True)
            (grad,) = torch.autograd.grad(x.sgn().sum(), x)
        assert not grad.data_ptr()
        return grad

    def step(state, round_index):
        return state, countdown(state[0], round_index)[1]

    run = fx.run_adaptive(step, (torch.tensor([1, 0, 2]), zeros(3)), BELOW_ONE, 4)
    assert run.index.tolist() == [1, 0, 2] and run.state[1].tolist() == [0, 0, 0]
    signals, policy = fx.Signals(gate_logits=zeros(3)), policies.CdfThreshold(0.8)
    run = fx.run_adaptive(lambda s, k: (s, signals), torch.ones(3), policy, 4)
    assert run.index.tolist() == [2, 2, 2]


@torch.no_grad()
def test_a_probability_out_of_range():
    with pytest.raises(ValueError, match="logits="):
        fx.run_adaptive(
            lambda s, k: (s, fx.Signals(gate_probs=s)), torch.tensor([0.1, 2]), policies.Act(), 3
        )
