"""Huginn (arXiv 2502.05171), and Raven (2511.07384): Llama or OLMo 2 retrofitted to its shape."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from math import erf, inf, pi, sqrt
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from fastexit._core.checks import as_float, check_choice
from fastexit.looped.context import Context
from fastexit.models import settings
from fastexit.models.config import TransformerConfig, assignable
from fastexit.models.layers import Norm, Rotary, rope_frequencies
from fastexit.models.pretrained import Pretrained
from fastexit.ops import fused

Variant = Literal["huginn", "raven_llama", "raven_olmo"]

# The keys of each field in config.json. The first one that is there is read.
_KEYS = {
    "vocab_size": ("padded_vocab_size", "vocab_size"),
    "hidden_size": ("n_embd", "hidden_size"),
    "mlp_size": ("intermediate_size",),
    "prelude_layers": ("n_layers_in_prelude",),
    "core_layers": ("n_layers_in_recurrent_block",),
    "coda_layers": ("n_layers_in_coda",),
    "heads": ("n_heads", "num_attention_heads"),
    "rounds": ("mean_recurrence",),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "max_positions": ("block_size",),
    "rope_theta": ("rope_base",),
    "norm_eps": ("norm_eps",),
    "tie_embeddings": ("tie_embeddings", "tie_word_embeddings"),
    "qk_bias": ("qk_bias",),
}
_RAVEN_KEYS = _KEYS | {
    "max_positions": ("max_position_embeddings", "block_size"),
    "rope_theta": ("rope_theta",),
}
_REQUIRED = """
    vocab_size hidden_size mlp_size prelude_layers core_layers coda_layers heads rounds
"""
_FIXED = {
    "bias": False,
    "block_class_name": "SandwichBlock",
    "initial_state_mode": "random",
    "injection_type": "linear",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "norm_class_name": "RMSNorm_llama",
    "quantization_config": None,
    "state_init": "like-init",
    "test_time_noise": 0,
}
# The authors' training recipe, and what other keys imply.
_NO_EFFECT = """
    activation_checkpoint_impl architecture_class_name effective_expected_depth init_orthogonal
    init_strategy init_values mean_backprop_depth n_layers num_hidden_layers padding_multiple
    rope_parameters rope_scaling sampling_scheme test_time_noise_type
"""
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _keys(variant: str) -> dict[str, tuple[str, ...]]:
    return _KEYS if variant == "huginn" else _RAVEN_KEYS


def _find_variant(given: Mapping[str, Any], weight_names: Collection[str]) -> Variant:
    """Only the weights' names tell. Before they are downloaded, a guess serves to check keys."""
    if not weight_names:
        return "raven_llama" if "rope_theta" in given else "huginn"
    if any(".norm_4." in name for name in weight_names):
        return "huginn"
    return "raven_olmo" if any(".q_norm." in name for name in weight_names) else "raven_llama"


def _as_scaling(name: str, rope: object) -> dict[str, Any] | None:
    if not isinstance(rope, dict):
        raise TypeError(f"{name} must be a dict, got {rope!r:.80}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    wanted = set(_LLAMA3 if kind == "llama3" else ())
    numbers = rope.keys() - {"rope_type", "type", "rope_theta"}
    if kind not in ("default", "llama3") or numbers != wanted:
        raise ValueError(
            f"{name} must be of rope_type 'default', or 'llama3' with {', '.join(_LLAMA3)}, "
            f"got {rope!r:.200}"
        )
    if not wanted:
        return None
    factor, low, high, length = (as_float(f"{key} in {name}", rope[key]) for key in _LLAMA3)
    if not (0 < factor < inf and 0 < low < high < inf and 0 < length < inf):
        raise ValueError(f"{name} needs positive numbers, the low factor below the high: {rope}")
    return {"rope_type": "llama3"} | {key: rope[key] for key in _LLAMA3}


@assignable
@dataclass(frozen=True, kw_only=True)
class HuginnConfig(TransformerConfig):
    """The shape of a `Huginn`, as a frozen dataclass."""

    core_layers: int
    """The number of layers in a round."""
    prelude_layers: int = 0
    coda_layers: int = 0
    variant: Variant = "huginn"
    """Or "raven_llama" or "raven_olmo". In a checkpoint, the names of the weights decide."""
    max_positions: int = 4096
    rope_theta: float = 50000.0
    rope_scaling: dict[str, Any] | None = field(default=None, hash=False)
    """For Raven: Llama 3's RoPE scaling, in transformers' format."""
    tie_embeddings: bool = True
    qk_bias: bool = False
    """Adds a bias to queries and keys."""
    embed_scale: Any = None
    """Multiplies the embeddings and the start state. Default: √hidden_size."""
    start_std: Any = None
    """The standard deviation of the start state, before scaling. Default: √(0.4 / hidden_size)."""

    model_type, has_gate = "huginn_raven", False

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, get_args(Variant))
        super().__post_init__()
        width = self.hidden_size
        for name, usual in (("embed_scale", sqrt(width)), ("start_std", sqrt(0.4 / width))):
            label, value = f"{name} (in init_values)", getattr(self, name)
            if not 0 <= (value := as_float(label, usual if value is None else value)) < inf:
                raise ValueError(f"{label} must be finite and at least 0, got {value}")
            object.__setattr__(self, name, value)
        if self.rope_scaling is not None:
            object.__setattr__(self, "rope_scaling", _as_scaling("rope_scaling", self.rope_scaling))
        if self.rope_scaling and self.variant == "huginn":
            raise ValueError("rope_scaling is for Raven, and the variant is 'huginn'")
        if self.qk_bias and self.kv_heads != self.heads:
            raise ValueError(f"qk_bias needs {self.heads} key heads, got {self.kv_heads}")

    @property
    def layers(self) -> int:
        return self.prelude_layers + self.core_layers + self.coda_layers

    @property
    def depth(self) -> int:
        """How many layers a token passes through."""
        return self.prelude_layers + self.rounds * self.core_layers + self.coda_layers

    def _json_key(self, name: str) -> str:
        return _keys(self.variant).get(name, (name,))[0]

    @classmethod
    def from_dict(
        cls, saved: Mapping[str, Any], weight_names: Collection[str] = ()
    ) -> "HuginnConfig":
        given = {name: value for name, value in saved.items() if value is not None}
        check_choice("model_type", given.get("model_type"), (cls.model_type,))
        settings.check_fixed(given, _FIXED)
        found: dict[str, Any] = {}
        for name in ("rope_scaling", "rope_parameters"):  # The second is transformers 5's.
            if name in given:
                found["rope_scaling"] = _as_scaling(name, given[name]) or found.get("rope_scaling")
                if "rope_theta" in given[name]:
                    given["rope_theta"] = given[name]["rope_theta"]
        variant = _find_variant(given, weight_names)
        if any(name.endswith(".qk_bias") for name in weight_names):
            given.setdefault("qk_bias", True)
        for name, keys in _keys(variant).items():
            if present := [key for key in keys if key in given]:
                found[name] = given[present[0]]
            elif name in _REQUIRED.split() or (name == "rope_theta" and variant != "huginn"):
                raise ValueError(f"{keys[0]} is missing")
        base = found.get("rope_theta", 50000)
        if (other := given.get("rope_parameters", {}).get("rope_theta", base)) != base:
            raise ValueError(f"rope_parameters has rope_theta={other}, and rope_base is {base}")
        if not isinstance(values := given.get("init_values", {}), dict):
            raise TypeError(f"init_values must be a dict, got {values!r:.80}")
        found |= {"embed_scale": values.get("embed_scale"), "start_std": values.get("std")}
        return cls(**found, variant=variant, other_settings=dict(saved))

    def to_dict(self) -> dict[str, Any]:
        """A kept setting that repeats a field is updated to match."""
        saved = deepcopy(self.other_settings)
        saved["model_type"] = self.model_type
        for name, keys in _keys(self.variant).items():
            value, stated = getattr(self, name), [key for key in keys if key in saved]
            if not stated or saved[stated[0]] != value:
                saved |= dict.fromkeys(stated or keys, value)
        values = {"std": self.start_std, "embed_scale": self.embed_scale}
        saved["init_values"] = (saved.get("init_values") or {}) | values
        if self.rope_scaling or "rope_scaling" in saved:
            saved["rope_scaling"] = deepcopy(self.rope_scaling)
        rope = (self.rope_scaling or {"rope_type": "default"}) | {"rope_theta": self.rope_theta}
        implied = {
            "rope_parameters": rope,
            "n_layers": self.layers,
            "effective_expected_depth": self.depth,
        }
        return saved | {key: value for key, value in implied.items() if saved.get(key) is not None}

    def unknown_settings(self) -> list[str]:
        keys = [key for both in (*_KEYS.values(), *_RAVEN_KEYS.values()) for key in both]
        return settings.unknown(
            self.other_settings, ["model_type", *keys, *_FIXED, *_NO_EFFECT.split()]
        )


def _rotary(config: HuginnConfig, positions: Tensor, like: Tensor) -> Rotary:
    frequencies = rope_frequencies(config.rope_theta, config.head_dim, like)
    if config.rope_scaling is not None:
        # Llama 3 slows only the frequencies with few periods in its original context.
        factor, low, high, length = (config.rope_scaling[key] for key in _LLAMA3)
        kept = ((frequencies * (length / (2 * pi)) - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept)
    return Rotary.at(positions, frequencies, like.dtype)


class Attention(nn.Module):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.head_dim, self.has_adjacent_pairs = config.head_dim, config.variant == "huginn"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.widths = [queries, keys, keys]
        self.Wqkv = nn.Linear(config.hidden_size, sum(self.widths), bias=False)
        self.proj = nn.Linear(queries, config.hidden_size, bias=False)
        bias = nn.Parameter(torch.zeros(2, 1, config.heads, config.head_dim))
        self.qk_bias = bias if config.qk_bias else None
        is_olmo = config.variant == "raven_olmo"
        self.q_norm = Norm(queries, config.norm_eps) if is_olmo else None
        self.k_norm = Norm(keys, config.norm_eps) if is_olmo else None

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}"

    def forward(self, hidden: Tensor, positions: Rotary, number: int, ctx: Context) -> Tensor:
        query, key, value = self.Wqkv(hidden).split(self.widths, 1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key, value = (
            torch.unflatten(x, 1, (-1, self.head_dim)) for x in (query, key, value)
        )
        if self.qk_bias is not None:
            query, key = query + self.qk_bias[0], key + self.qk_bias[1]
        if self.has_adjacent_pairs:  # Reordering both to half-split keeps their dot products.
            query, key = (torch.unflatten(x, 2, (-1, 2)).mT.flatten(2) for x in (query, key))
        query, key = (positions.rotate(x.to(value.dtype)) for x in (query, key))
        output: Tensor = self.proj(ctx.attend(number, query, key, value).flatten(1))
        return output


class Mlp(nn.Module):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.hidden_size, 2 * config.mlp_size, bias=False)
        self.proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.fc(hidden).chunk(2, 1)
        output: Tensor = self.proj(fused.swiglu(gate, up))
        return output


class Block(nn.Module):
    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.variant, self.attn, self.mlp = config.variant, Attention(config), Mlp(config)
        norm = config.hidden_size, config.norm_eps
        self.norm_1, self.norm_2 = Norm(*norm), Norm(*norm)
        if config.variant == "huginn":
            self.norm_3, self.norm_4 = Norm(*norm), Norm(*norm)

    def extra_repr(self) -> str:
        return self.variant

    def forward(self, x: Tensor, positions: Rotary, number: int, ctx: Context) -> Any:
        if self.variant == "raven_olmo":
            x = x + self.norm_1(self.attn(x, positions, number, ctx))
            return x + self.norm_2(self.mlp(x))
        x = x + self.attn(self.norm_1(x), positions, number, ctx)
        if self.variant == "raven_llama":
            return x + self.mlp(self.norm_2(x))
        x = self.norm_2(x)
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Stack(nn.Module):
    """Everything but the head, under the checkpoints' names."""

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.prelude = nn.ModuleList(Block(config) for _ in range(config.prelude_layers))
        self.adapter = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.core_block = nn.ModuleList(Block(config) for _ in range(config.core_layers))
        self.coda = nn.ModuleList(Block(config) for _ in range(config.coda_layers))
        self.ln_f = Norm(config.hidden_size, config.norm_eps)


class Huginn(Pretrained):
    """A prelude, a core that refines a random state and sees the prelude's output, and a coda.

    It has no exit gate. Its start state is random, so even greedy text depends on the seed, unless
    `start_std` is 0. Training backpropagates through all `rounds`, or `max_rounds`: the authors'
    random depths and truncated backpropagation are not applied.

    >>> config = HuginnConfig(
    ...     vocab_size=50, hidden_size=16, mlp_size=32, heads=2, rounds=4,
    ...     prelude_layers=1, core_layers=2, coda_layers=1,
    ... )
    >>> Huginn(config)(torch.tensor([[1, 2, 3]])).logits.shape
    torch.Size([1, 3, 4, 50])
    """

    config_class, embedding_name = HuginnConfig, "transformer.wte"
    ignored_weights = ("freqs_cis",)
    checkpoints_by_layer = True
    _no_split_modules = ("Block",)  # What transformers' FSDP gathers one at a time.

    def __init__(self, config: HuginnConfig) -> None:
        super().__init__(config)
        self.transformer = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for name, module in self.named_modules():
            if isinstance(module, (nn.Linear, nn.Embedding)) and not module.weight.is_meta:
                # As in the paper, output projections start smaller in a deeper unrolled model.
                shrink = 2 * config.depth if name.endswith(".proj") else 1
                nn.init.normal_(module.weight, std=sqrt(0.4 / config.hidden_size / shrink))
        self.tie_weights()

    def _run(self, blocks: nn.ModuleList, hidden: Tensor, ctx: Context) -> Tensor:
        positions = _rotary(self.config, ctx.positions, hidden)
        for number, block in enumerate(blocks):
            hidden = ctx.checkpoint(block, hidden, positions, number)
        return hidden

    def run_prelude(self, ids: Tensor, ctx: Context) -> tuple[Tensor, Tensor]:
        config = self.config
        embedded = self.transformer.wte(ids) * config.embed_scale
        inputs = self._run(self.transformer.prelude, embedded, ctx)
        if not config.start_std:
            return torch.zeros_like(inputs), inputs
        # The inverse CDF of a normal that is cut at 3 deviations.
        normal = sqrt(2) * torch.erfinv((2 * ctx.rand(config.hidden_size) - 1) * erf(3 / sqrt(2)))
        return (normal * (config.start_std * config.embed_scale)).to(inputs.dtype), inputs

    def run_round(self, state: tuple[Tensor, Tensor], ctx: Context) -> tuple[Tensor, Tensor]:
        looped, inputs = state
        # Autocast would narrow the state, and its `cat` refuses a half type other than its own.
        with torch.autocast(inputs.device.type, enabled=False):
            both = torch.cat([looped, inputs], 1)
        mixed = self.transformer.adapter(both).to(inputs.dtype)
        return self._run(self.transformer.core_block, mixed, ctx), inputs

    def run_coda(self, state: tuple[Tensor, Tensor], ctx: Context) -> Tensor:
        norm, hidden = self.transformer.ln_f, state[0]
        hidden = norm(hidden) if self.config.variant == "huginn" else hidden
        output: Tensor = norm(self._run(self.transformer.coda, hidden, ctx))
        return output
