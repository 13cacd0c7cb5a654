"""The context that sends a model's linear layers to the CPU matmul."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastexit import Engine, _native, build_info
from fastexit.engine.matmul import few_row_matmuls
from fastexit.models import DecoderConfig, LoopedDecoder
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(
    build_info().instruction_set == "baseline", reason="this processor uses torch's matmul"
)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh(), nn.Linear(512, 129))


def counted(model, x):
    """The result, and how many kernels ran."""
    before = sum(_native.launches().values())
    return model(x), sum(_native.launches().values()) - before


def quantized(model, name="Int8WeightOnlyConfig", group=None):
    ao = pytest.importorskip("torchao.quantization")
    options = {"granularity": ao.PerGroup(group)} if group else {}
    ao.quantize_(model, getattr(ao, name)(set_inductor_config=False, **options))
    return model


@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 3, 512)])
def test_layers_go_through_the_kernel_and_are_left_as_they_were(model, shape):
    x, seen, context = torch.randn(*shape, 2)[..., 0], [], few_row_matmuls(model)
    expected = model(x)
    model[0].register_forward_hook(lambda *call: seen.append(call[2].shape))
    for _ in range(2):
        with context:
            assert_close(counted(model, x), (expected, 2))
    assert seen == [shape, shape] and not any("forward" in vars(layer) for layer in model)


def test_what_stays_with_torch(model):
    x, small = torch.randn(3, 512), nn.Linear(512, 9)
    with few_row_matmuls(model), few_row_matmuls(small), ThreadPoolExecutor(1) as other_thread:
        assert not counted(small, x)[1] and not counted(model, torch.randn(999, 512))[1]
        assert not other_thread.submit(torch.no_grad()(counted), model, x).result()[1]
        with torch.autocast("cpu"):
            assert model(x).dtype is torch.bfloat16
        with torch.enable_grad():
            assert model[0](x).requires_grad
        for wrong in (x[:, 1:], x.double()):
            with pytest.raises(RuntimeError, match=r"mat1 and mat2|m1 and m2"):
                model(wrong)


def test_a_forward_of_the_users_own_is_kept(model):
    context = few_row_matmuls(model)
    model[0].forward = torch.zeros_like
    with context:
        assert model(torch.randn(512)).equal(model[2].bias)
    assert model[0].forward is torch.zeros_like


def test_engines_share_a_model_and_follow_its_weights(model):
    x, first, second = torch.randn(3, 512), few_row_matmuls(model), few_row_matmuls(model)
    model[0].weight = nn.Parameter(torch.eye(512))
    with first:
        with second:
            twin = copy.deepcopy(model)
        assert_close(counted(model[0], x), (x, 1))
    twin[0].weight.neg_()
    assert twin[0](x).equal(-x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchaos_codes_are_read_directly(model, dtype):
    model, x = quantized(model.to(dtype)), torch.randn(2, 70, 512).to(dtype)
    weights = [model[k].weight.dequantize(torch.float32) for k in (0, 2)]
    expected = (x.float() @ weights[0].T).tanh() @ weights[1].T + model[2].bias
    with few_row_matmuls(model):
        found, launches = counted(model, x)
        assert model(x[1, 5]).equal(found[1, 5]) and launches == 2
    assert_close(found.float(), expected, rtol=0, atol=1e-4 if dtype is torch.float32 else 1e-2)


def test_other_kinds_of_quantization_stay_with_torchao(model):
    x = torch.randn(3, 512)
    shifted, scaled = (quantized(copy.deepcopy(model)) for _ in range(2))
    for k in (0, 2):
        shifted[k].weight.zero_point.fill_(1)
        scaled[k].weight.act_pre_scale = torch.rand(512)
    dynamic = quantized(copy.deepcopy(model), "Int8DynamicActivationInt8WeightConfig")
    for other in (shifted, scaled, dynamic, quantized(model, group=32)):
        with few_row_matmuls(other):
            assert not counted(other, x)[1]


@pytest.mark.parametrize("is_int8", [False, True])
def test_one_compiled_graph_serves_every_engine(model, is_int8):
    model, graphs = quantized(model) if is_int8 else model, []
    compiled = torch.compile(
        lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    x = torch.randn(3, 512)
    for _ in range(2):
        with few_row_matmuls(model):
            assert_close(counted(compiled, x), (model(x), 2), rtol=0, atol=0)
    assert len(graphs) == 1


def test_rms_norms_are_served_too(model):
    model, x = model.append(nn.RMSNorm(129, 1e-5)), torch.randn(3, 512)
    expected = model(x)
    with few_row_matmuls(model):
        assert_close(counted(model, x), (expected, 3))


@pytest.mark.parametrize("is_int8", [False, True])
def test_an_engine_samples_the_same_tokens_with_and_without_drafts(is_int8):
    config = DecoderConfig(
        vocab_size=64, hidden_size=512, mlp_size=512, layers=1, heads=4, rounds=3
    )
    model, made = LoopedDecoder(config).bfloat16(), []
    model = quantized(model) if is_int8 else model
    for speculate in (True, False):
        engine = Engine(model, speculate=speculate)
        made.append(engine.add([1, 2, 3], 12, temperature=0.7, seed=1))
        _, launches = counted(Engine.run, engine)
        assert launches >= 16 * engine.passes  # 7 matmuls, 5 norms, 2 RoPEs, SwiGLU and attention.
    assert made[0].tokens == made[1].tokens and made[0].logprobs == made[1].logprobs
