"""The decoder's shape, and its spelling in an Ouro config.json."""

from dataclasses import MISSING, dataclass, fields
from math import inf
from typing import Any

from fastexit._core.checks import as_float
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import MAX_LAYERS, MAX_SIZE, MAX_WEIGHTS, as_size

_OURO_NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "rounds": "total_ut_steps",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
# Positions take no memory until they are used, and some configs say "no limit" with a huge number.
_LIMITS: dict[str, float] = {"layers": MAX_LAYERS, "rounds": MAX_ROUNDS, "max_positions": inf}
# Settings that change what the model computes, each with the one value that the decoder has.
_FIXED = {
    "model_type": "ouro",
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "use_sliding_window": False,
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The shape of a `LoopedDecoder`."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    rounds: int
    kv_heads: int = 0
    """0 stands for `heads`."""
    head_dim: int = 0
    """0 stands for `hidden_size // heads`."""
    max_positions: int = 32768
    rope_theta: float = 10000.0
    norm_eps: float = 1e-6
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = _both_names(field.name), getattr(self, field.name)
            if field.type is int:
                least = 0 if field.default == 0 else 1
                value = as_size(name, value, _LIMITS.get(field.name, MAX_SIZE), least)
            elif field.type is float:
                if not 0 < (value := as_float(name, value)) < inf:
                    raise ValueError(f"{name} must be positive and finite, got {value}")
            elif not isinstance(value, bool):
                raise TypeError(f"{name} must be true or false, got {value!r}")
            object.__setattr__(self, field.name, value)  # JSON has no place for numpy's numbers.
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.heads)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"{_both_names('kv_heads')} must divide the {self.heads} heads, got {self.kv_heads}"
            )
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError(f"head_dim must be even, for rotary positions, got {self.head_dim}")
        widths = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        weights = self.hidden_size * (self.layers * widths + 2 * self.vocab_size)
        if weights > MAX_WEIGHTS:
            raise ValueError(
                f"a decoder may have at most {MAX_WEIGHTS} weights, got {weights}: {self}"
            )


def _both_names(name: str) -> str:
    return name if _OURO_NAMES[name] == name else f"{name} ({_OURO_NAMES[name]})"


def _refuse(name: str, expected: object, found: object) -> ValueError:
    return ValueError(f"LoopedDecoder supports only {name}={expected!r}, got {found!r:.80}")


def from_ouro(settings: dict[str, Any]) -> DecoderConfig:
    given = {name: value for name, value in settings.items() if value is not None}
    for name, expected in _FIXED.items():
        if given.get(name, expected) != expected:
            raise _refuse(name, expected, given[name])
    kinds = given.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise _refuse("layer_types", ["full_attention", ...], kinds)
    # transformers 5 renamed the first to the second, and moved rope_theta inside.
    for name in ("rope_scaling", "rope_parameters"):
        rope = given.get(name, {})
        plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1.0}
        if not isinstance(rope, dict) or any(
            key != "rope_theta" and (key, value) not in plain.items() for key, value in rope.items()
        ):
            raise _refuse(name, {"rope_type": "default"}, rope)
        if "rope_theta" in rope:
            given["rope_theta"] = rope["rope_theta"]
    for field in fields(DecoderConfig):
        if field.default is MISSING and _OURO_NAMES[field.name] not in given:
            raise ValueError(f"{_OURO_NAMES[field.name]} is missing")
    return DecoderConfig(
        **{ours: given[name] for ours, name in _OURO_NAMES.items() if name in given}
    )


def to_ouro(config: DecoderConfig) -> dict[str, Any]:
    settings = {name: getattr(config, ours) for ours, name in _OURO_NAMES.items()}
    return {"model_type": "ouro", "hidden_act": "silu", **settings}
