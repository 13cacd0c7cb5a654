"""What every family's config can do, and the decoder's own."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import FrozenInstanceError, dataclass, field, fields
from math import inf
from typing import Any, Literal, TypeVar

from fastexit._core.checks import as_float, check_choice
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import MAX_LAYERS, MAX_SIZE, MAX_WEIGHTS, as_size
from fastexit.models import settings

# Positions take no memory until they are used, and some configs say "no limit" with a huge number.
_LIMITS: dict[str, float] = {"layers": MAX_LAYERS, "rounds": MAX_ROUNDS, "max_positions": inf}
# transformers' Trainer assigns these.
_ASSIGNABLE = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
_Config = TypeVar("_Config", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """What describes a model of one family. A subclass is a frozen dataclass, marked `assignable`.

    It has at least `rounds`, `vocab_size`, `max_positions`, `tie_embeddings`, `has_gate`,
    `model_type`, and `layers`, the number of layers that have weights.
    """

    other_settings: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The rest of a config.json, which is saved again with the model."""

    def __post_init__(self) -> None:
        for one in fields(self):
            name, value = self._both_names(one.name), getattr(self, one.name)
            if one.type is int:
                least = 0 if one.default == 0 else 1
                value = as_size(name, value, _LIMITS.get(one.name, MAX_SIZE), least)
            elif one.type is float:
                if not 0 < (value := as_float(name, value)) < inf:
                    raise ValueError(f"{name} must be positive and finite, got {value}")
            elif one.type is bool and not isinstance(value, bool):
                raise TypeError(f"{name} must be true or false, got {value!r}")
            object.__setattr__(self, one.name, value)  # JSON cannot store numpy's numbers.
        if not isinstance(self.other_settings, dict):
            raise TypeError(f"other_settings must be a dict, got {self.other_settings!r:.80}")
        object.__setattr__(self, "other_settings", deepcopy(self.other_settings))

    def __getattr__(self, name: str) -> Any:
        if name not in _ASSIGNABLE:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.other_settings.get(name)

    def _json_key(self, name: str) -> str:
        """A field's key in config.json."""
        return name

    def _both_names(self, name: str) -> str:
        """A field as an error names it: with its key in config.json, if that differs."""
        key = self._json_key(name)
        return name if key == name else f"{name} ({key})"

    @classmethod
    @abstractmethod
    def from_dict(cls, saved: Mapping[str, Any], weight_names: Collection[str] = ()) -> "Config":
        """From the settings of a config.json, refusing by name those that cannot be honoured."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The settings as config.json spells them."""

    def unknown_settings(self) -> list[str]:
        return settings.unknown(self.other_settings, ())

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def get_text_config(self) -> "Config":
        """Itself. transformers' Trainer asks for it when it has a tokenizer."""
        return self


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Config):
    """The sizes that the families with layers of their own have in common."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    """The hidden width of each MLP."""
    heads: int
    rounds: int
    kv_heads: int = 0
    """The number of key and value heads. 0 stands for `heads`."""
    head_dim: int = 0
    """0 stands for `hidden_size // heads`."""
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        as_size("the number of layers", self.layers, MAX_LAYERS)
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.heads)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"{self._both_names('kv_heads')} must divide the {self.heads} heads, "
                f"got {self.kv_heads}"
            )
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError(f"head_dim must be even, for rotary positions, got {self.head_dim}")
        widths = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        weights = self.hidden_size * (self.layers * widths + 2 * self.vocab_size)
        if weights > MAX_WEIGHTS:
            raise ValueError(
                f"a decoder may have at most {MAX_WEIGHTS} weights, got {weights}: {self}"
            )


def assignable(kind: type[_Config]) -> type[_Config]:
    """Lets a frozen config take what Trainer assigns, into its `other_settings`."""

    def assign(self: Config, name: str, value: object) -> None:
        if name not in _ASSIGNABLE:
            raise FrozenInstanceError(f"cannot assign to {name!r}: use dataclasses.replace")
        self.other_settings[name] = value

    kind.__setattr__ = assign  # type: ignore[method-assign, assignment]
    return kind


@assignable
@dataclass(frozen=True, kw_only=True)
class DecoderConfig(TransformerConfig):
    """The shape of a `LoopedDecoder`, as a frozen dataclass.

    `bos_token_id`, `eos_token_id`, `pad_token_id` and `use_cache` can be read and assigned as in
    transformers. They are kept in `other_settings`.
    """

    layers: int
    """The number of layers in a round."""
    max_positions: int = 32768
    """The most tokens that a sequence may have."""
    rope_theta: float = 10000.0
    tie_embeddings: bool = False
    """Whether the head shares the embedding's weight."""
    model_type: Literal["ouro", "nanbeige"] = "ouro"
    """Nanbeige has no exit gate, and no norm on a sublayer's output."""
    skip_loop_final_norm: bool = False
    """For Nanbeige: the final norm feeds the readout alone, and not the next round."""

    def __post_init__(self) -> None:
        check_choice("model_type", self.model_type, settings.MODEL_TYPES)
        super().__post_init__()
        if self.skip_loop_final_norm and self.model_type != "nanbeige":
            raise ValueError(
                f"skip_loop_final_norm needs model_type='nanbeige', got {self.model_type!r}"
            )

    @property
    def has_gate(self) -> bool:
        return self.model_type == "ouro"

    def _json_key(self, name: str) -> str:
        return settings.KEYS[self.model_type].get(name, name)

    @classmethod
    def from_dict(
        cls, saved: Mapping[str, Any], weight_names: Collection[str] = ()
    ) -> "DecoderConfig":
        return cls(**settings.to_fields(saved))

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(settings.from_fields(vars(self)))

    def unknown_settings(self) -> list[str]:
        return settings.unknown(self.other_settings, settings.known_keys(self.model_type))
