"""A stage's call has fixed shapes and never waits, so that it can be compiled and replayed."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import sleep

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.engine import graphs, runner

from tests.engine.like_a_gpu import Graph, like_a_gpu
from tests.models.by_hand import padded_prompts, tiny_model
from tests.models.families import sandwich

GATE = policies.CdfThreshold(0.6)
IDS = torch.tensor([[5, 9, 2], [7, 7, 1]])


def test_the_stand_in_notices_a_host_sync():
    with Graph(), pytest.raises(AssertionError, match="waits for the device"):
        IDS.max().item()


def test_graphs_are_captured_once_for_all_requests():
    model = sandwich()
    expected = model.generate(IDS, 12, policy=GATE).tokens[:, 3:].tolist()
    with like_a_gpu() as captured:
        engine, counts = fx.Engine(model, policy=GATE, speculate=True), []
        for _ in range(3):
            requests = [engine.add(row, 12) for row in IDS]
            engine.run()
            assert [request.tokens for request in requests] == expected
            counts.append(len(captured))
    assert counts[1] == counts[2] <= 3 * 4  # Three stages, at 4 to 32 rows.
    assert sum(graph.replays for graph in captured) > 2 * engine.passes


def test_generate_keeps_its_graphs_until_the_model_changes():
    model = sandwich()
    with like_a_gpu() as captured:
        first, count = model.generate(IDS, 8, speculate=False), len(captured)
        assert model.generate(IDS, 8, speculate=False).tokens.equal(first.tokens)
        assert len(captured) == count + 2 > 2  # For the prompts, which first ran uncaptured.
        model.generate(IDS, 8, speculate=False)
        assert len(captured) == count + 2 and "_runner" not in vars(copy.deepcopy(model))
        model.coda.options["scale"] = 30.0
        changed = model.generate(IDS, 8, speculate=False)
    assert changed.tokens.equal(model.generate(IDS, 8, compile=False).tokens)
    assert not changed.tokens.equal(first.tokens)


def test_a_cache_that_grows_is_captured_again():
    model = sandwich()
    expected = model.generate(IDS[:1], 50, temperature=1, generator=torch.manual_seed(0))
    with like_a_gpu():
        made = model.generate(IDS[:1], 50, temperature=1, generator=torch.manual_seed(0))
    assert made.tokens.equal(expected.tokens)


@pytest.mark.parametrize("reason", ["switched off", "a hook"])
def test_what_is_not_captured(reason):
    model, seen = tiny_model(), []
    if reason == "a hook":
        model.model.norm.register_forward_hook(lambda *call: seen.append(call[2].sum().item()))
    with like_a_gpu() as captured:
        made = model.generate(IDS, 8, compile=False if reason == "switched off" else None)
    assert not captured and (reason != "a hook" or len(seen) >= made.passes)
    assert made.tokens.equal(model.generate(IDS, 8).tokens)


def test_threads_capture_one_at_a_time_on_one_stream(monkeypatch):
    under_way, streams = [], set()

    @contextmanager
    def capture(graph, _pool, stream, _mode):
        streams.add(stream)
        under_way.append(graph)
        sleep(0.01)
        assert under_way == [graph]
        yield
        under_way.remove(graph)

    def replay(_):
        return graphs.Graphs(torch.device("cpu"))("twice", lambda x: 2 * x, [torch.ones(3)])

    with like_a_gpu(), ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(torch.cuda, "graph", capture)
        replay(0)
        assert [x.tolist() for x in pool.map(replay, range(4))] == [[2, 2, 2]] * 4
        monkeypatch.undo()
    assert len(streams) == 1


@pytest.fixture
def traced(monkeypatch):
    """The graphs that torch.compile is given."""
    found = []
    torch.compiler.reset()
    compiled = torch.compile(
        runner._call, fullgraph=True, dynamic=True, backend=lambda x, _: found.append(x) or x
    )
    monkeypatch.setattr(runner, "_compiled_call", lambda: compiled)
    return found


@pytest.mark.parametrize("make", [tiny_model, lambda: sandwich(noise=1.0)], ids=["ouro", "own"])
def test_compiled_graphs_serve_later_calls_and_any_policy(traced, make):
    model, counts = make(), []
    for lengths, policy in [([5, 2], GATE), ([3, 9, 4], GATE), ([4, 6], policies.KlBelow(0.1))]:
        ids, mask = padded_prompts(lengths)
        own = {"attention_mask": mask, "policy": policy, "cache_rule": "skip", "eos_token_id": []}
        made, expected = (
            model.generate(ids, 20, compile=x, generator=torch.manual_seed(1), **own)
            for x in (True, False)
        )
        assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)
        counts.append(len(traced))
    assert 0 < counts[1] == counts[2] <= 12


@pytest.mark.slow
def test_inductor_gives_the_same_tokens(device):
    model, ids = tiny_model(device), IDS.to(device)
    torch.compiler.reset()
    made, expected = (model.generate(ids, 12, policy=GATE, compile=x) for x in (True, False))
    assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)
