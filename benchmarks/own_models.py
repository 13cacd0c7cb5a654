"""Models written as a user would, on `fx.LoopedModel` and plain `nn.Linear` layers."""

from pathlib import Path

import fastexit as fx
import torch
from safetensors.torch import load_model, save_model
from torch import nn

from benchmarks.padded import OURO_1_4B, held_out_prompts
from examples import own_model

STEPS, KEPT = 800, Path(__file__).parents[1] / "build" / "own-model.safetensors"


def with_bias(layer):
    own = nn.Linear(1, layer.out_features, dtype=layer.weight.dtype, device=layer.weight.device)
    own.weight, own.in_features = layer.weight, layer.in_features
    nn.init.zeros_(own.bias)
    return own


def plain_norm(norm):
    own = nn.RMSNorm(norm.normalized_shape, norm.eps)
    own.weight = norm.weight
    return own


class PlainLayers(fx.LoopedModel):
    """The function of an Ouro `decoder`, on its weights, with biases and inputs of three axes."""

    def __init__(self, decoder):
        super().__init__(decoder.rounds)
        self.shape, self.embed = decoder.config, decoder.model.embed_tokens
        self.norm, self.lm_head = plain_norm(decoder.model.norm), with_bias(decoder.lm_head)
        self.layers = nn.ModuleList()
        for layer in decoder.model.layers:
            found = {name.rpartition(".")[2]: x for name, x in layer.named_modules()}
            linears = {k: with_bias(x) for k, x in found.items() if isinstance(x, nn.Linear)}
            norms = {k: plain_norm(x) for k, x in found.items() if isinstance(x, nn.RMSNorm)}
            self.layers.append(nn.ModuleDict(linears | norms))

    def run_prelude(self, ids, ctx):
        return self.embed(ids)

    def run_round(self, state, ctx):
        size, x = self.shape.head_dim, state[None]
        rates = self.shape.rope_theta ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = (ctx.positions[:, None, None] * rates).tile(2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotate(heads):
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        for number, layer in enumerate(self.layers):
            normed = layer.input_layernorm(x)
            query, key, value = (
                layer[f"{c}_proj"](normed).view(len(state), -1, size) for c in "qkv"
            )
            read = ctx.attend(number, rotate(query), rotate(key), value).view(1, len(state), -1)
            x = x + layer.input_layernorm_2(layer.o_proj(read))
            normed = layer.post_attention_layernorm(x)
            update = layer.down_proj(
                nn.functional.silu(layer.gate_proj(normed)) * layer.up_proj(normed)
            )
            x = x + layer.post_attention_layernorm_2(update)
        return self.norm(x)[0]


@torch.enable_grad()
def trained_deep_loop():
    if not KEPT.exists():
        KEPT.parent.mkdir(exist_ok=True)
        save_model(own_model.train(STEPS), KEPT)
    load_model(model := own_model.Sandwich().eval(), KEPT)
    return model


@torch.no_grad()
def padded_deep_loop(device, layers=2):
    """The same function in Ouro-1.4B's layer shape. As in Huginn, the loop has twice the layers of
    the prelude or the coda, and the head has about the weights of one layer."""
    small, big = trained_deep_loop(), OURO_1_4B
    with torch.device("meta"):
        model = own_model.Sandwich(big.hidden_size, big.heads, big.mlp_size, layers, 24576)
    model = model.to(torch.bfloat16).to_empty(device=device).eval()
    for weight in model.parameters():
        weight.zero_()
    model.lm_head.bias.fill_(-1e4)
    width, heads = small.embed.embedding_dim, small.prelude.heads
    in_heads = (
        torch.arange(heads)[:, None] * big.head_dim + torch.arange(width // heads)
    ).flatten()
    for name, weight in small.named_parameters():
        places, owner = [torch.arange(size) for size in weight.shape], name.split(".")[-2]
        if "norm" in owner:
            weight = weight * (width / big.hidden_size) ** 0.5
        elif owner in ("query", "key", "value"):
            places[0] = in_heads
            weight = weight * (big.head_dim * heads / width) ** (0.5 * (owner == "query"))
        elif name.endswith("out.weight"):
            places[1] = in_heads
        elif name == "adapter.weight":
            places[1] = places[1] % width + places[1] // width * big.hidden_size
        model.get_parameter(name)[torch.meshgrid(*places, indexing="ij")] = weight.to(
            device, torch.bfloat16
        )
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.eps *= width / big.hidden_size
    ids = held_out_prompts(1, 8)
    expected, found = (
        small(ids).logits.softmax(-1),
        model(ids.to(device)).logits.float().softmax(-1),
    )
    assert (found[..., :256].cpu() - expected).abs().max() < 0.1
    return model
