"""A pass has fixed shapes and never waits, so that it can be compiled and replayed."""

import pytest
import torch
from fastexit import policies
from fastexit.models import DecoderConfig, LoopedDecoder, generation
from fastexit.models.decoding import products
from fastexit.models.decoding.pipeline import Pipeline

from tests.models.by_hand import padded_prompts, tiny_model
from tests.models.like_a_gpu import Graph, like_a_gpu

GATE = policies.CdfThreshold(0.6)


@pytest.mark.parametrize("speculate, graphs_a_length", [(True, 1), (False, 4)])
def test_a_few_graphs_serve_every_length(monkeypatch, speculate, graphs_a_length):
    model, ids, looks = tiny_model(), torch.randint(64, (2, 3)), []
    expected = model.generate(ids, 60, temperature=1, generator=torch.manual_seed(0))
    look = generation.Decoding._look
    monkeypatch.setattr(generation.Decoding, "_look", lambda x: looks.append(1) or look(x))
    with like_a_gpu() as graphs:
        options = {"temperature": 1, "generator": torch.manual_seed(0), "speculate": speculate}
        made = model.generate(ids, 60, **options)
    assert made.tokens.equal(expected.tokens) and len(looks) < made.passes / 4
    assert len(graphs) <= 4 * graphs_a_length  # Keys of 8, 16, 32 and 62 positions.
    assert sum(graph.replays for graph in graphs) >= made.passes - 4 * graphs_a_length


class ReadsOnTheHost(policies.CdfThreshold):
    def step(self, memory, signals, round_index):
        assert round_index.max().item() < 4
        return super().step(memory, signals, round_index)


@pytest.mark.parametrize(
    "options",
    [{"policy": GATE, "compile": False}, {"policy": policies.AnyOf(ReadsOnTheHost(0.6))}],
    ids=["switched off", "a user's policy"],
)
def test_what_is_not_captured(options):
    model, ids = tiny_model(), torch.randint(64, (2, 3))
    with like_a_gpu() as graphs:
        made = model.generate(ids, 8, **options)
    assert not graphs and made.tokens.equal(model.generate(ids, 8, policy=GATE).tokens)
    with Graph(), pytest.raises(AssertionError, match="waits for the device"):
        ids.max().item()


class OwnThreshold(policies.CdfThreshold):
    pass


@pytest.fixture
def traced(monkeypatch):
    """The graphs that torch.compile is given."""
    graphs = []
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(Pipeline.advance, fullgraph=True, dynamic=True, backend=backend)
    monkeypatch.setattr(generation, "_compiled_pass", lambda: compiled)
    monkeypatch.setattr(generation, "_SHORTEST_KEYS", 8)
    return graphs


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "top_p": 0.9},
        {"policy": policies.AnyOf(GATE, policies.KlBelow(0.1)), "cache_rule": "skip"},
        {"policy": policies.Patience(1), "speculate": False},
        {"policy": policies.MostLikelyExit(), "cache_rule": "full"},
        {"policy": OwnThreshold(0.6), "cache_rule": "full"},
    ],
    ids=["sampled", "skip", "one lane", "hindsight", "own"],
)
def test_one_graph_serves_every_token_and_later_calls(traced, options):
    model = tiny_model()
    for lengths, new in [([5, 2], 30), ([3, 9], 21)]:
        ids, mask = padded_prompts(lengths)
        own = {"speculate": True, "attention_mask": mask, **options}
        made, expected = (
            model.generate(ids, new, compile=x, generator=torch.manual_seed(1), **own)
            for x in (True, False)
        )
        assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)
        assert made.passes == expected.passes
    assert len(traced) == 1


def test_more_settings_than_torch_would_compile(traced):
    model, ids = tiny_model(), torch.randint(64, (2, 3))
    with torch.compiler.config.patch(recompile_limit=1):
        for threshold in (0.5, 0.6):
            model.generate(ids, 3, policy=policies.CdfThreshold(threshold), compile=True)
        assert len(traced) == 2 and torch.compiler.config.recompile_limit == 1


@pytest.mark.slow
def test_inductor_gives_the_same_tokens(device):
    model, ids = tiny_model(device), torch.randint(64, (2, 3), device=device)
    torch.compiler.reset()
    made, expected = (
        model.generate(ids, 12, policy=GATE, speculate=True, compile=x) for x in (True, False)
    )
    assert made.tokens.equal(expected.tokens) and made.index.equal(expected.index)


@pytest.mark.parametrize("compile", [False, True])
def test_large_weights_go_through_the_few_row_product(monkeypatch, traced, compile):
    config = DecoderConfig(
        vocab_size=512, hidden_size=512, mlp_size=512, layers=1, heads=4, rounds=2
    )
    model, ids = LoopedDecoder(config), torch.randint(512, (2, 3))
    if not products.kernel_rows(config, model.lm_head.weight):
        pytest.skip("this processor uses torch's product")
    with torch.profiler.profile() as profile:
        made = model.generate(ids, 4, speculate=True, compile=compile)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["fastexit::decode_linear"] >= 8 * made.passes + 15 and "aten::mm" not in counts
    assert counts["fastexit::decode_attention"] >= made.passes
    monkeypatch.setattr(products, "LEAST_WEIGHTS", 2**40)
    assert model.generate(ids, 4).tokens.equal(made.tokens)
