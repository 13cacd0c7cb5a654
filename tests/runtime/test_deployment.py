"""The loop around a compiled step, and inside an exported program."""

import fastexit as fx
import pytest
import torch
from fastexit import policies
from torch.testing import assert_close

from tests.runtime.toy import countdown

ROUNDS = 4
calls = []


@torch.library.custom_op("fastexit_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(len(x))
    return x.clone()


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize(
    "form", ["compact", "masked", [4], "wrapped", "streamed", "timed"], ids=str
)
@torch.no_grad()
def test_every_round_of_a_compiled_step_is_compiled(form, dynamic):
    graphs, table = [], torch.arange(12.0)

    def step(x, round_index):
        x = x + 0.5 * round_index + table[round_index]
        return x, fx.Signals(entropy=100 - x)

    torch.compiler.reset()
    compiled = torch.compile(
        step,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=dynamic,
    )
    x, policy = torch.zeros(4), policies.EntropyBelow(2)
    if form == "timed":  # Its fixed depth calls the step too.
        fx.time_policy(compiled, x, policy, 12, repeats=1)
        form = "compact"
    if form == "streamed":
        (run,) = fx.stream_adaptive(compiled, [x], policy, 12, batch_size=4, shapes="masked")
    elif form == "wrapped":
        run = fx.run_adaptive(lambda x, k: compiled(x, k), x, policy, 12)
    else:
        run = fx.run_adaptive(compiled, x, policy, 12, shapes=form)
    assert run.index.tolist() == [11] * 4 and run.state.unique().tolist() == [99]
    assert len(graphs) == (1 if form == "streamed" else 12)


@pytest.mark.parametrize("reads", ["nothing", "a tensor", "the int"])
@torch.no_grad()
def test_graphs_for_32_rounds_in_two_sizes(reads):
    def step(x, k):
        return x + (1 if reads == "nothing" else k), fx.Signals(entropy=x)

    def outer(x, k):
        return compiled(x, torch.tensor(k) if reads == "a tensor" else k)

    graphs, config = [], torch._dynamo.config
    before = config.recompile_limit, config.accumulated_recompile_limit, config.specialize_int
    torch.compiler.reset()
    compiled = torch.compile(step, backend=lambda g, _: graphs.append(g) or g, dynamic=False)
    run = fx.run_adaptive(
        outer, torch.tensor([0.0, 1, 1]), policies.EntropyBelow(1), 32, shapes=[2, 4]
    )
    assert run.state[1] == (33 if reads == "nothing" else 497)
    assert len(graphs) == (32 if reads == "the int" else 2)
    assert before == (
        config.recompile_limit,
        config.accumulated_recompile_limit,
        config.specialize_int,
    )


@torch.no_grad()
def test_a_compiled_step_may_use_the_round_index_as_a_constant():
    blocks, scales = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3)), [1, 2, 3]

    def step(x, k):
        x = blocks[k](x) * scales[k] + {0: 5}.get(k, 1) + torch.full_like(x, k)
        for _ in range(k):
            x = x.sin()
        return x if k else -x, fx.Signals(entropy=x[:, 0].abs())

    x, policy = torch.randn(3, 2), policies.FixedDepth(3)
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert_close(*(fx.run_adaptive(f, x, policy, 3).state for f in (compiled, step)))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("loop", ["compact", "masked", "progressive", "router"])
def test_the_round_index_may_name_a_layer_in_compiled_code(loop, dynamic):
    def scale(x, k):
        return x * {"0": 2, "2": 5}.get(f"{k}", 1)

    def run(scale):
        x = torch.ones(1, 9, 1)
        if loop == "progressive":
            return fx.losses.progressive_loss(scale, x, torch.sum, max_rounds=3, alpha=0)
        if loop == "router":
            return router(x, lambda x, k, *_: scale(x, k)).state
        policy = policies.FixedDepth(3)
        return fx.run_adaptive(
            lambda x, k: (scale(x, k), fx.Signals()), x, policy, 3, shapes=loop
        ).state

    router = fx.ExpertChoiceRouter(1, 3).requires_grad_(False)
    torch.compiler.reset()
    assert_close(
        run(torch.compile(scale, backend="eager", fullgraph=True, dynamic=dynamic)), run(scale)
    )


def test_compiling_is_not_taken_for_exporting(monkeypatch):
    """A branch would sync with the host. The patch gives the answer of torch 2.10's dynamo."""
    # Dynamo learns torch's functions on first use, and must not take the patch for one of them.
    torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")(torch.ones(1))
    monkeypatch.setattr(
        torch.compiler, "is_exporting", lambda: torch.compiler.is_dynamo_compiling()
    )
    graphs, model = [], Looped(policies.GateAbove())
    torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(opening_at(1))
    assert graphs[0].code.count("fastexit_tests.counted") == ROUNDS


def test_the_round_index_is_a_plain_int(tmp_path):
    def step(state, round_index):
        seen.append(round_index)
        return countdown(state, round_index)

    seen = []
    fx.time_policy(step, torch.tensor([2]), policies.EntropyBelow(1), 3, repeats=1)
    assert set(map(type, seen)) == {int}
    torch.save(seen, tmp_path / "rounds.pt")
    assert torch.load(tmp_path / "rounds.pt", weights_only=True) == [0, 1, 2] * 4


class Looped(torch.nn.Module):
    """It indexes modules and tensors by round, fills in its state, and works in place."""

    def __init__(self, policy, shapes="masked"):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(ROUNDS))
        self.policy, self.shapes = policy, shapes

    def step(self, state, round_index):
        gates, hidden = state["gates"], state["hidden"]
        hidden = gates[:, :3] * 0 if hidden is None else hidden.mul_(0.5)
        hidden = counted(self.blocks[round_index](hidden))
        gate = gates[:, round_index]
        signals = fx.Signals(gate_logits=gate, answer=(gate * round_index > 0).long())
        return {"gates": gates, "hidden": hidden}, signals

    def forward(self, gates):
        mix = (lambda state: state["hidden"]) if isinstance(self.policy, policies.Act) else None
        state = {"gates": gates, "hidden": None}
        run = fx.run_adaptive(self.step, state, self.policy, ROUNDS, mix, shapes=self.shapes)
        return run.state["hidden"], run.index, run.mixed, run.ponder_cost


def opening_at(*exits):
    return torch.where(torch.arange(ROUNDS) >= torch.tensor(exits)[:, None], 9.0, -9.0)


@pytest.mark.parametrize(
    "policy, strict",
    [
        (policies.CdfThreshold(0.5), True),
        (policies.Act(), False),
        (policies.AllOf(policies.GateAbove(), policies.FixedDepth(1)), False),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_exported_loop_stops_with_its_last_row(policy, strict, tmp_path):
    model, batch = Looped(policy), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (opening_at(0, 1),), dynamic_shapes=batch, strict=strict)
    torch.export.save(program, tmp_path / "loop.pt2")
    exported = torch.export.load(tmp_path / "loop.pt2").module()
    for exits in ((0, 0), (1, 0, 1), (2, 9, 0, 1)):
        calls.clear()
        found = exported(opening_at(*exits))
        assert len(calls) == min(max(exits) + 1, ROUNDS)
        assert_close(found, model(opening_at(*exits)))


@torch.no_grad()
def test_a_step_with_side_effects_is_exported_whole_with_a_warning():
    class Logging(Looped):
        def step(self, state, round_index):
            log.append(round_index)
            return super().step(state, round_index)

    log, model = [], Logging(policies.CdfThreshold(0.5))
    with pytest.warns(UserWarning, match="will run every round"):
        exported = torch.export.export(model, (opening_at(0, 1),)).module()
    assert_close(exported(opening_at(2, 0)), model(opening_at(2, 0)))


class Streamed(torch.nn.Module):
    def forward(self, gates):
        policy = policies.EntropyBelow(1)
        return next(fx.stream_adaptive(countdown, [gates[:, 0]], policy, 2, batch_size=2)).index


@pytest.mark.parametrize("how", ["strict", "non-strict", "trace"])
@pytest.mark.parametrize("shapes", ["compact", [2], "streamed"], ids=str)
def test_a_form_that_cannot_be_exported_names_the_one_that_can(shapes, how):
    model = Streamed() if shapes == "streamed" else Looped(policies.GateAbove(), shapes)
    with pytest.raises(Exception, match=r'cannot be exported.*shapes="masked"'):
        if how == "trace":
            torch.jit.trace(model, opening_at(0, 1))
        else:
            torch.export.export(model, (opening_at(0, 1),), strict=how == "strict")
