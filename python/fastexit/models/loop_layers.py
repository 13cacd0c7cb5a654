"""A transformers causal language model, some of whose layers run for several rounds."""

import json
from collections.abc import Collection, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fastexit._core.checks import as_int, check_choice
from fastexit._core.limits import MAX_LAYERS, as_size
from fastexit._core.signals import Signals
from fastexit.looped.context import Context
from fastexit.models.config import Config, assignable
from fastexit.models.pretrained import Pretrained

# Each is an embedding, layers, a norm and a head, with nothing between them. The tests run all.
ARCHITECTURES = (
    *("gemma", "gemma3_text", "glm4", "helium", "llama", "ministral", "mistral", "olmo", "olmo2"),
    *("olmo3", "phi3", "qwen2", "qwen3", "smollm3"),
)
_INEXACT = {
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "use_bidirectional_attention": "attention to later tokens",
}
# Other RoPE types depend on the sequence's length, so cached keys would go stale.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
# These would have transformers fetch and run code, or round what it computes.
_NOT_LOADED = ("auto_map", "dtype", "implementation", "quantization_config")
_KEYS = (
    *("base_config", "first_layer", "last_layer", "rounds", "gate"),
    *("max_positions", "tie_embeddings"),
)
_ATTENTION = "fastexit"


def _ropes(base: Mapping[str, Any]) -> dict[str | None, Any]:
    """The rotary settings by type of layer, or under None if all layers have the same."""
    rope = base.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise TypeError(f"rope_parameters must be a dict, got {rope!r:.80}")
    by_type = {name: one for name, one in rope.items() if isinstance(one, dict)}
    return by_type or {None: rope}


def _check_supported(base: Mapping[str, Any]) -> None:
    for name, cause in _INEXACT.items():
        if base.get(name):
            raise ValueError(f"loop_layers cannot run {cause}: {name} is {base[name]!r:.80}")
    if base.get("is_causal") is False:
        raise ValueError("loop_layers cannot run attention to later tokens: is_causal is False")
    check_choice("the model_type of a model to loop", base.get("model_type"), ARCHITECTURES)
    for rope in _ropes(base).values():
        check_choice("rope_type", rope.get("rope_type", "default"), _FIXED_ROPES)


@assignable
@dataclass(frozen=True, kw_only=True)
class LoopedLayersConfig(Config):
    """What `loop_layers` was given, as a frozen dataclass."""

    base_config: dict[str, Any] = field(hash=False, repr=False)
    """The transformers model's own config.json."""
    last_layer: int = 0
    first_layer: int = 0
    rounds: int
    gate: bool = False
    max_positions: int
    tie_embeddings: bool = False

    model_type = "looped_layers"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.base_config, dict):
            raise TypeError(f"base_config must be a dict, got {self.base_config!r:.80}")
        _check_supported(self.base_config)
        tied = {"tie_word_embeddings": self.tie_embeddings}
        object.__setattr__(self, "base_config", self.base_config | tied)
        if not self.first_layer <= self.last_layer < self.layers:
            raise ValueError(
                f"the looped layers must lie in range({self.layers}), got "
                f"range({self.first_layer}, {self.last_layer + 1})"
            )

    @property
    def layers(self) -> int:
        return as_size("num_hidden_layers", self.base_config.get("num_hidden_layers"), MAX_LAYERS)

    @property
    def vocab_size(self) -> int:
        return as_size("vocab_size", self.base_config.get("vocab_size"))

    @property
    def has_gate(self) -> bool:
        return self.gate

    @classmethod
    def from_dict(
        cls, saved: Mapping[str, Any], weight_names: Collection[str] = ()
    ) -> "LoopedLayersConfig":
        check_choice("model_type", saved.get("model_type"), (cls.model_type,))
        if missing := [name for name in _KEYS if name not in saved]:
            raise ValueError(f"{missing[0]} is missing")
        others = {key: x for key, x in saved.items() if key not in (*_KEYS, "model_type")}
        return cls(**{name: saved[name] for name in _KEYS}, other_settings=others)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "other_settings"}
        return deepcopy(self.other_settings | {"model_type": self.model_type} | own)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    looped: tuple[Context, int],
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    **_: object,
) -> tuple[Tensor, None]:
    """One of transformers' attention functions. The packed tokens are its only sequence."""
    if dropout:
        raise ValueError(f"loop_layers cannot train with attention_dropout, which is {dropout}")
    ctx, number = looped
    heads = [x[0].transpose(0, 1) for x in (query, key, value)]
    if not ctx.positions.shape[0]:  # The only token is the dummy that `_run` added.
        return heads[0][None] + ctx.attend(number, *(x[:0] for x in heads)).sum(), None
    return ctx.attend(number, *heads, scale=scaling, window=sliding_window)[None], None


def _register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_ATTENTION, _attend)


def _redirected(layer: Any, config: Any) -> nn.Module:
    """A shallow copy of `layer`, with its submodules and hooks, whose attention uses `config`."""
    for module in (layer, layer.self_attn):
        if "forward" in vars(module):
            raise ValueError(
                f"loop_layers cannot run a {type(module).__name__} whose forward has been "
                "replaced, as offloading and a device_map of several devices do"
            )
    twin, attention = copy(layer), copy(layer.self_attn)
    attention.config = config
    twin._modules = layer._modules | {"self_attn": attention}
    twin.gradient_checkpointing = False  # It would call ctx.attend twice with one layer number.
    redirected: nn.Module = twin
    return redirected


def _build(config: LoopedLayersConfig) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    base = {key: x for key, x in config.base_config.items() if not key.endswith(_NOT_LOADED)}
    theirs = AutoConfig.for_model(**deepcopy(base))
    return AutoModelForCausalLM.from_config(theirs)  # type: ignore[no-untyped-call]


def _run_layer(
    layer: nn.Module, hidden: Tensor, tables: tuple[Tensor, Tensor], number: int, ctx: Context
) -> Any:
    return layer(hidden, position_embeddings=tables, looped=(ctx, number))


class LoopedLayers(Pretrained):
    """What `loop_layers` returns. Its weights have the names that they have in transformers."""

    config_class, embedding_name = LoopedLayersConfig, "model.embed_tokens"
    checkpoints_by_layer = True

    def __init__(self, config: LoopedLayersConfig, hf_model: Any = None) -> None:
        super().__init__(config)
        _register_attention()
        hf_model = _build(config) if hf_model is None else hf_model
        inner, attention_config = hf_model.model, deepcopy(hf_model.config)
        attention_config._attn_implementation = _ATTENTION
        layers = nn.ModuleList(_redirected(layer, attention_config) for layer in inner.layers)
        self.model: Any = nn.ModuleDict(dict(inner.named_children()) | {"layers": layers})
        self.lm_head, self._no_split_modules = hf_model.lm_head, hf_model._no_split_modules
        is_shared = None in _ropes(config.base_config)
        self._rope_types = [None] * len(layers) if is_shared else attention_config.layer_types
        self.early_exit_gate = None
        if config.gate:
            like = next(hf_model.parameters())
            width = attention_config.hidden_size
            self.early_exit_gate = nn.Linear(width, 1, device=like.device, dtype=like.dtype)
        self.train(hf_model.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register_attention()  # It may be unpickled in another process.
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _fill(self, stored: Mapping[str, Tensor]) -> None:
        """Also fills the buffers that transformers computes, such as the RoPE frequencies."""
        from transformers.initialization import no_init_weights

        super()._fill(stored)
        with no_init_weights():  # Its weights are never touched, so they take no memory.
            computed = _build(self.config)
        for name, buffer in list(self.named_buffers()):
            if buffer.is_meta:
                owner, _, own_name = name.rpartition(".")
                value = computed.get_buffer(name).to(self.device)
                setattr(self.get_submodule(owner), own_name, value)

    def _run(self, start: int, stop: int, hidden: Tensor, ctx: Context) -> Tensor:
        layers, tables = list(self.model.layers), {}
        hidden, positions, is_empty = hidden[None], ctx.positions[None], not hidden.shape[0]
        if is_empty:  # An empty rank must still run its layers for FSDP, and they need a token.
            hidden, positions = functional.pad(hidden, (0, 0, 0, 1)), positions.new_zeros(1, 1)
        for index in range(start, stop):
            if (kind := self._rope_types[index]) not in tables:
                extra = () if kind is None else (kind,)
                tables[kind] = self.model.rotary_emb(hidden, positions, *extra)
            hidden = ctx.checkpoint(_run_layer, layers[index], hidden, tables[kind], index - start)
        return hidden[0, :0] if is_empty else hidden[0]

    def run_prelude(self, ids: Tensor, ctx: Context) -> Tensor:
        return self._run(0, self.config.first_layer, self.model.embed_tokens(ids), ctx)

    def run_round(self, state: Tensor, ctx: Context) -> Tensor:
        return self._run(self.config.first_layer, self.config.last_layer + 1, state, ctx)

    def run_coda(self, state: Tensor, ctx: Context) -> Tensor:
        hidden = self._run(self.config.last_layer + 1, len(self._rope_types), state, ctx)
        normed: Tensor = self.model.norm(hidden)
        return normed

    def exit_signals(self, state: Tensor) -> Signals | None:
        if self.early_exit_gate is None:
            return None
        # A trained model's residual stream has entries in the thousands, which would saturate it.
        normed = functional.rms_norm(state, state.shape[1:], eps=1e-6)
        return Signals(gate_logits=self.early_exit_gate(normed)[:, 0])


def loop_layers(
    hf_model: Any, layers: Sequence[int], *, rounds: int, gate: bool = False
) -> LoopedLayers:
    """Runs some layers of a transformers causal language model for several rounds.

    Its own modules run, and its weights are shared. `hf_model` is left as it is, and at one round
    the result computes the same logits.

    Args:
        hf_model: Of an architecture in `ARCHITECTURES`. Soft-capping, RoPE that depends on the
            length (dynamic, longrope), offloaded layers and attention dropout in training raise.
        layers: Consecutive indices, such as `range(13, 17)`. Those before are the prelude, and
            those after are the coda.
        gate: True adds an untrained exit gate.
    """
    from transformers import GenerationMixin, PreTrainedModel

    if not (isinstance(hf_model, PreTrainedModel) and isinstance(hf_model, GenerationMixin)):
        raise TypeError(
            f"hf_model must be a transformers causal language model, got {type(hf_model).__name__}"
        )
    base = json.loads(hf_model.config.to_json_string(use_diff=False))
    _check_supported(base)
    if not hf_model._supports_attention_backend:
        raise ValueError(f"{type(hf_model).__name__} does not use transformers' AttentionInterface")
    if (count := len(hf_model.model.layers)) != base["num_hidden_layers"]:
        raise ValueError(
            f"hf_model has {count} layers, and its num_hidden_layers is {base['num_hidden_layers']}"
        )
    if not isinstance(layers, Sequence):
        raise TypeError(f"layers must be a range, such as range(2, 4), got {layers!r:.80}")
    indices = [as_int("each of layers", index) for index in layers[: count + 1]]
    if not indices or indices != list(range(count))[indices[0] : indices[0] + len(indices)]:
        raise ValueError(
            f"layers must be consecutive, and lie in range({count}), got {layers!r:.80}"
        )
    config = LoopedLayersConfig(
        base_config={key: value for key, value in base.items() if not key.startswith("_")},
        first_layer=indices[0],
        last_layer=indices[-1],
        rounds=rounds,
        gate=gate,
        max_positions=base["max_position_embeddings"],
        tie_embeddings=hf_model.lm_head.weight is hf_model.model.embed_tokens.weight,
        other_settings={key: value for key, value in base.items() if key.endswith("_token_id")},
    )
    model = LoopedLayers(config, hf_model)
    model._adopt_generation_settings(hf_model.generation_config.to_diff_dict())
    return model
