"""Models whose tokens meet outside `ctx.attend`, and models that change under an engine."""

from functools import partial

import fastexit as fx
import pytest
import torch
from fastexit.engine import mixing
from torch import nn

from tests.models.by_hand import trained_model
from tests.models.families import FAMILIES, Sandwich, sandwich

PROMPT = list(b"The value of a ")


class RowNumbersAsPositions(Sandwich):
    """Only the queries and keys see them, as with RoPE."""

    def run_round(self, state, ctx):
        heads = state[1].view(-1, 2, 8)
        turned = heads * torch.arange(len(heads))[:, None, None].cos().to(heads.dtype)
        return state[0] + ctx.attend(0, turned, turned, heads).flatten(1), state[1]


class OwnAttention(Sandwich):
    def run_coda(self, state, ctx):
        x = state[0][None]
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.01)[0]


class NormOverTokens(Sandwich):
    def run_prelude(self, ids, ctx):
        start, inputs = super().run_prelude(ids, ctx)
        return start, inputs - inputs.mean(0)


class OneRoundForTheCall(Sandwich):
    def run_round(self, state, ctx):
        return state[0] + state[1] * int(ctx.round_index[0]), state[1]


class InputsOnSelf(Sandwich):
    def run_prelude(self, ids, ctx):
        start, self.inputs = super().run_prelude(ids, ctx)
        return start, self.inputs

    def run_round(self, state, ctx):
        return state[0] + self.inputs, state[1]


class OwnNoise(Sandwich):
    def run_prelude(self, ids, ctx):
        start, inputs = super().run_prelude(ids, ctx)
        return torch.randn_like(start), inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "kind, stage",
    [
        (RowNumbersAsPositions, "round"),
        (OwnAttention, "coda"),
        (NormOverTokens, "prelude"),
        (OneRoundForTheCall, "round"),
        (InputsOnSelf, "round"),
    ],
)
def test_tokens_that_meet_outside_attend_are_refused(kind, stage, dtype):
    model = kind().to(dtype)
    for call in (model, partial(model.generate, max_new_tokens=2)) * 2:
        with pytest.raises(ValueError, match=f"run_{stage} gives a token another result.*arange"):
            call(torch.tensor([[1, 2]]))


def test_noise_is_not_mistaken_for_it_and_the_generator_is_left_alone():
    model, state = OwnNoise(), torch.get_rng_state()
    fx.Engine(model)
    assert torch.get_rng_state().equal(state)


def test_a_model_is_probed_once_and_keeps_no_trace_of_it():
    calls = []

    class Counting(Sandwich):
        def run_round(self, state, ctx):
            calls.append(1)
            self.count += 1
            self.core.sizes.append(len(state[0]))
            return super().run_round(state, ctx)

    model = Counting()
    model.count, model.core.sizes = 0, []
    for _ in range(2):
        fx.Engine(model)
        assert (len(calls), model.count, model.core.sizes) == (2, 0, [])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_probe_runs_and_passes_on_every_family(family, dtype):
    assert mixing._mixing_stage(mixing._twin(FAMILIES[family]().to(dtype))) is None


def decoded(engine, prompts):
    requests = [engine.add(ids, 20) for ids in prompts]
    engine.run()
    return [request.logprobs for request in requests]


def test_layers_added_later_run_without_dropout():
    model = sandwich()
    engine, prompts = fx.Engine(model), [[1, 2, 3]]
    decoded(engine, prompts)
    model.adapter = nn.Sequential(nn.Linear(32, 16).double(), nn.Dropout(0.5))
    assert decoded(engine, prompts)[0] == pytest.approx(decoded(fx.Engine(model), prompts)[0])
    assert model.adapter.training


@pytest.mark.filterwarnings("ignore")
def test_rows_run_alone_once_the_model_is_quantized_to_share_a_scale():
    model, prompts = trained_model().float(), [PROMPT, PROMPT[::-1]]
    engine = fx.Engine(model)
    decoded(engine, prompts)
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
    assert decoded(engine, prompts) == [decoded(fx.Engine(model), [x])[0] for x in prompts]
