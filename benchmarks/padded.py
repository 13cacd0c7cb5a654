"""A trained model at a large model's cost: random weights say nothing of drafts, and small ones
nothing of time."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from fastexit.models import DecoderConfig, LoopedDecoder

from examples import byte_model

OURO_1_4B = DecoderConfig(
    vocab_size=49152, hidden_size=2048, mlp_size=5632, layers=24, heads=16, rounds=4
)
TRAINED = Path(__file__).parents[1] / "tests" / "data" / "trained-lm"


@cache
def trained() -> LoopedDecoder:
    return LoopedDecoder.from_pretrained(TRAINED)


def held_out_prompts(batch: int, length: int) -> torch.Tensor:
    """From the end of Python's help text. The model knows only ASCII, so the rest are spaces."""
    text = byte_model.held_out_text().view(64, -1)[:batch, :length]
    return text.where(text < trained().config.vocab_size, ord(" "))


@torch.no_grad()
def padded(small: LoopedDecoder, layers: int, dtype: torch.dtype, device: str) -> LoopedDecoder:
    """The same function in Ouro-1.4B's layer shape, with the same share of weights in the readout.

    Added features, heads and layers are zeros. The vocabulary is repeated, so read a token modulo
    the small model's size.
    """
    old, vocabulary = small.config, OURO_1_4B.vocab_size * layers // OURO_1_4B.layers
    ratio, spread = old.hidden_size / OURO_1_4B.hidden_size, OURO_1_4B.head_dim // old.head_dim
    config = replace(OURO_1_4B, layers=layers, vocab_size=vocabulary, norm_eps=old.norm_eps * ratio)
    with torch.device("meta"):
        model = LoopedDecoder(config).to(dtype)
    model = model.to_empty(device=device).eval()
    for weight in model.parameters():
        weight.zero_()
    # Spread out, each feature of a head keeps its rotary frequency.
    heads = slice(0, old.heads * config.head_dim, spread)
    for name, weight in small.named_parameters():
        places = [slice(size) for size in weight.shape]
        if "norm" in name:
            weight = weight * ratio**0.5
        elif "self_attn" in name:
            places["o_proj" in name] = heads
            weight = weight * spread**0.5 if "q_proj" in name else weight
        elif "embed_tokens" in name or "lm_head" in name:
            weight, places[0] = weight.tile(vocabulary // old.vocab_size, 1), slice(None)
        model.get_parameter(name)[tuple(places)] = weight.to(device, dtype)
    return model
