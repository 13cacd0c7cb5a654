"""The decoder's layers, on packed tokens [tokens, hidden]. They have the checkpoints' names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastexit._core.checks import result_dtype
from fastexit.looped.context import Context
from fastexit.models.config import DecoderConfig
from fastexit.ops import fused


class Rotary(NamedTuple):
    """RoPE tables for the half-split layout. Each is [tokens, 1, head_dim]."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> "Rotary":
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        # Cast after `cat`, since autocast to bfloat16 refuses float16 there, and the reverse.
        return cls(*(torch.cat(halves, -1).to(dtype) for halves in ([cos, cos], [-sin, sin])))

    def rotate(self, heads: Tensor) -> Tensor:
        return fused.rotate(heads, self.cos, self.signed_sin)


def rope_frequencies(theta: float, head_dim: int, like: Tensor) -> Tensor:
    steps = torch.arange(0, head_dim, 2, dtype=result_dtype(like.dtype), device=like.device)
    frequencies: Tensor = 1.0 / theta ** (steps / head_dim)
    return frequencies


def rotary(config: DecoderConfig, positions: Tensor, like: Tensor) -> Rotary:
    frequencies = rope_frequencies(config.rope_theta, config.head_dim, like)
    return Rotary.at(positions, frequencies, like.dtype)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}"

    def forward(self, hidden: Tensor, positions: Rotary, number: int, ctx: Context) -> Tensor:
        heads = -1, self.head_dim
        query = positions.rotate(torch.unflatten(self.q_proj(hidden), 1, heads))
        key = positions.rotate(torch.unflatten(self.k_proj(hidden), 1, heads))
        value = torch.unflatten(self.v_proj(hidden), 1, heads)
        output: Tensor = self.o_proj(ctx.attend(number, query, key, value).flatten(1))
        return output


class Mlp(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(fused.swiglu(self.gate_proj(hidden), self.up_proj(hidden)))
        return output


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast a sublayer's output is narrower than the weight, and would not be fused.
        # CUDA's autocast also widens the result, and the states must keep the embedding's dtype.
        dtype = (weight := self.weight).dtype
        x = x if x.dtype is dtype else x.to(dtype)
        normed = fused.rms_norm(x, self.normalized_shape, weight, self.eps)
        return normed if normed.dtype is dtype else normed.to(dtype)


class Layer(nn.Module):
    """Each sublayer has a norm on its input. Ouro's has another on its output."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), Mlp(config)
        norm = config.hidden_size, config.norm_eps
        second = Norm if config.model_type == "ouro" else nn.Identity
        self.input_layernorm, self.input_layernorm_2 = Norm(*norm), second(*norm)
        self.post_attention_layernorm = Norm(*norm)
        self.post_attention_layernorm_2 = second(*norm)

    def forward(self, hidden: Tensor, positions: Rotary, number: int, ctx: Context) -> Tensor:
        """`number` is its index in the round. It is passed in, so layers can be moved or shared."""
        seen = self.self_attn(self.input_layernorm(hidden), positions, number, ctx)
        hidden = hidden + self.input_layernorm_2(seen)
        update = self.mlp(self.post_attention_layernorm(hidden))
        output: Tensor = hidden + self.post_attention_layernorm_2(update)
        return output


class Stack(nn.Module):
    """Everything but the head."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = Norm(config.hidden_size, config.norm_eps)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1) if config.has_gate else None
        self.skip_loop_final_norm = config.skip_loop_final_norm

    def extra_repr(self) -> str:
        return f"skip_loop_final_norm={self.skip_loop_final_norm}"
