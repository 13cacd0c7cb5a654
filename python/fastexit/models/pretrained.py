"""Loading, saving and tying, which every model family shares."""

import json
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from fastexit._core.checks import check_float_dtype
from fastexit._core.files import AnyPath, as_path
from fastexit.looped.rules import as_rule
from fastexit.models import checkpoint, defaults, ties, weights
from fastexit.models.base import LoopedModel
from fastexit.models.checkpoint import CONFIG, EMBEDDED, GENERATION, Settings
from fastexit.models.config import Config
from fastexit.models.defaults import CACHE_RULE, END, OBJECTIVE, POLICY
from fastexit.models.objective import check_objective, from_json, to_json
from fastexit.models.trainer import trainer_is_saving

Model = TypeVar("Model", bound="Pretrained")
_NO_LIMIT = 2**31 - 1  # A config.json has no other way to say that positions have none.
_FAILURE = "failure"


def _embed_settings(model: "Pretrained", state: dict[str, Any], prefix: str, _: object) -> None:
    if trainer_is_saving():
        try:
            settings = model._describe()
        except (TypeError, ValueError) as error:  # Trainer must still save the weights.
            settings = {_FAILURE: {"cause": str(error)}}
        state[prefix + EMBEDDED] = checkpoint.to_tensor(settings)


def _weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without the settings, which it holds while Trainer is saving."""
    return {name: x for name, x in model.state_dict().items() if name != EMBEDDED}


def _before_load(model: "Pretrained", state: dict[str, Any], prefix: str, *_: object) -> None:
    state.pop(prefix + EMBEDDED, None)
    head, embedding = prefix + weights.READOUT, f"{prefix}{model.embedding_name}.weight"
    if model._is_tied() and head in state and embedding in state:
        state[embedding] = state[head]  # As when copying, the head wins under assign=True.


class Pretrained(LoopedModel):
    """A model that its `config` describes, so that it can be saved and built again."""

    config_class: ClassVar[type[Config]]
    embedding_name: ClassVar[str]
    """The submodule that embeds tokens."""
    ignored_weights: ClassVar[tuple[str, ...]] = ()
    """Tensors that a checkpoint may store, but the model computes for itself."""

    lm_head: Any
    _is_built_in = True
    _always_copies_shared = True  # accelerate and users give its state dict to safetensors too.
    fastexit_settings = None  # FSDP looks up each name of a state dict on the model.
    _generation_settings: dict[str, Any]
    _end_tokens_now: list[int]
    _end_tokens_of_config: list[int]

    def __init__(self, config: Config) -> None:
        self._config: Any = self._as_config(config)
        super().__init__(config.rounds, max_positions=config.max_positions)
        self.default_policy = defaults.exit_policy(config.other_settings, config)
        self._adopt_generation_settings({})
        self.register_state_dict_post_hook(_embed_settings)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_before_load)  # type: ignore[no-untyped-call]

    @classmethod
    def _as_config(cls, config: object) -> Any:
        if not isinstance(config, cls.config_class):
            raise TypeError(
                f"config must be a {cls.config_class.__name__}, got {type(config).__name__}"
            )
        return config

    @property
    def config(self) -> Any:
        """Assigning a config with another exit step or threshold also sets `default_policy`."""
        return self._config

    @config.setter
    def config(self, config: Config) -> None:
        old, self._config = self._config, self._as_config(config)
        policy = defaults.exit_policy(config.other_settings, config)
        if policy != defaults.exit_policy(old.other_settings, old):
            self.default_policy = policy

    # `rounds` and `max_positions` live in the config, so that an assignment is saved too.
    @property
    def rounds(self) -> int:
        return int(self._config.rounds)

    @rounds.setter
    def rounds(self, value: int) -> None:
        if value != self._config.rounds:
            self.config = replace(self._config, rounds=value)

    @property
    def max_positions(self) -> int | None:
        limit: int = self._config.max_positions
        return None if limit == _NO_LIMIT else limit

    @max_positions.setter
    def max_positions(self, value: int | None) -> None:
        if (limit := _NO_LIMIT if value is None else value) != self._config.max_positions:
            self.config = replace(self._config, max_positions=limit)

    @property
    def eos_token_id(self) -> list[int]:
        """The tokens that end a text, including any that Trainer assigns to the config."""
        assigned = defaults.end_tokens(self._config.eos_token_id)
        if assigned != self._end_tokens_of_config:
            has_others = self._end_tokens_now != self._end_tokens_of_config
            keeps = has_others or self._generation_settings.get(END) is not None
            kept = self._end_tokens_now if keeps else []
            self._end_tokens_now = list(dict.fromkeys(assigned + kept))
            self._end_tokens_of_config = assigned
        return self._end_tokens_now

    @eos_token_id.setter
    def eos_token_id(self, tokens: object) -> None:
        self._end_tokens_now = defaults.end_tokens(tokens)
        self._end_tokens_of_config = defaults.end_tokens(self._config.eos_token_id)

    def _is_tied(self) -> bool:
        """Asks the weights and not the config, since a user may have untied them."""
        embedding = self.get_submodule(self.embedding_name)
        return getattr(self.lm_head, "weight", None) is embedding.weight

    def tie_weights(self) -> None:
        """Makes the head the embedding, if the config ties them."""
        if self.config.tie_embeddings and not self._is_tied():
            self.lm_head.weight = self.get_submodule(self.embedding_name).weight

    def _untie_adapted(self) -> None:
        """Also in the config, or `tie_weights` would overwrite a merged head."""
        super()._untie_adapted()
        if self.config.tie_embeddings and not self._is_tied():
            self._config = self._current_config()

    def _apply(self: Model, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        """Ties weights again after `to_empty` and `to("meta")`, which untie them."""
        shared = ties.find_shared(self)
        super()._apply(fn, recurse)
        ties.share_again(shared)
        return self

    @classmethod
    def from_pretrained(
        cls: type[Model],
        folder_or_hub_id: AnyPath,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        revision: str | None = None,
        config: Config | None = None,
    ) -> Model:
        """Loads a checkpoint of this family in eval mode, by default in its embedding's dtype.

        Only JSON and safetensors files are read or downloaded: no code and no pickle. A missing,
        extra or misshapen weight is refused by name. So is a setting that the family cannot honour,
        on the hub before the weights are downloaded. An unknown setting warns, and is kept.

        `eos_token_id` comes from generation_config.json, or else config.json. `default_policy`
        comes from the zero-based `early_exit_step`, or else an `early_exit_threshold` below 1, or
        else a saved built-in policy. Sampling settings are kept, but not applied.

        transformers' Trainer writes no config.json, so its folders hold the settings in
        model.safetensors, as the tensor `fastexit_settings`. If a config.json beside it disagrees,
        the newer file wins, with a warning.

        `config` replaces the checkpoint's own, but the saved objective and cache rule still apply.
        """
        return load(lambda _: cls, folder_or_hub_id, dtype, device, revision, config)

    def _fill(self, stored: Mapping[str, Tensor]) -> None:
        """Gives a model that was built on the meta device its values."""
        self.load_state_dict(stored, assign=True)

    def _adopt_generation_settings(self, settings: dict[str, Any]) -> None:
        self._generation_settings = settings
        own = settings.get(END)
        self.eos_token_id = self.config.eos_token_id if own is None else own

    def save_pretrained(self, folder: AnyPath) -> None:
        """Writes the weights and settings, as `from_pretrained` reads them.

        A model that would load as another function is refused before any file is touched, and a
        save that is killed leaves the old model or the new one. The next save removes the
        `unfinished-save` folder that it left. Hooks are not saved. With sharded weights every rank
        must make the call, and the first one writes.
        """
        own, config = weights.unwrapped(_weights_of(self)), self._current_config()
        weights.check_plain(own)
        blank = self._blank(config)
        weights.check_weights(own, _weights_of(blank), "model")
        weights.check_modules(self, blank)
        settings = self._describe(weights.widest_dtype(own.values()))
        if config.tie_embeddings:
            del own[weights.READOUT]
        with weights.one_writer(own) as writes:
            own = weights.gathered(own, writes)
            if writes:
                checkpoint.write(as_path(folder), settings, own)

    def _current_config(self) -> Any:
        return replace(self.config, tie_embeddings=self._is_tied())

    def _describe(self, dtype: torch.dtype | None = None) -> Settings:
        """The contents of the checkpoint's JSON files. Raises if they would not load again."""
        config, generation = self._current_config(), dict(self._generation_settings)
        saved = config.to_dict()
        name = str(dtype or weights.widest_dtype(self.parameters())).removeprefix("torch.")
        saved["torch_dtype"] = name
        if "dtype" in saved:  # Its name in transformers 5.
            saved["dtype"] = name
        check_objective(self.objective, config.has_gate)
        if self.objective:
            saved[OBJECTIVE] = to_json(self.objective)
        as_rule("cache_rule", self.cache_rule)
        if self.cache_rule != "full":
            saved[CACHE_RULE] = self.cache_rule
        defaults.write_policy(saved, self.default_policy, config)
        stated = saved.get(END) if generation.get(END) is None else generation[END]
        if (tokens := defaults.end_tokens(self.eos_token_id)) != defaults.end_tokens(stated):
            generation[END] = tokens
        files = {CONFIG: saved, GENERATION: generation} if generation else {CONFIG: saved}
        try:
            settings: Settings = json.loads(checkpoint.to_text(files))
            self.config_class.from_dict(settings[CONFIG])
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot save the config's other_settings: {error}") from None
        return settings

    def _blank(self, config: Config) -> nn.Module:
        """The model that `from_pretrained` would build from `config`, on the meta device."""
        with torch.device("meta"):
            try:
                return type(self)(config)
            except TypeError:  # A subclass with other arguments loads only as its family.
                family = next(one for one in type(self).__mro__ if "config_class" in vars(one))
                blank: nn.Module = family(config)
                return blank


def _parse_config(kind: type[Pretrained], saved: Mapping[str, Any], names: Collection[str]) -> Any:
    theirs = {key: value for key, value in saved.items() if key not in defaults.OWN_KEYS}
    return kind.config_class.from_dict(theirs, names)


def load(
    choose_class: Callable[[Mapping[str, Any]], type[Model]],
    source: AnyPath,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    revision: str | None,
    config: Any,
) -> Model:
    """`choose_class` is given the settings of config.json, or of `config`."""
    check_float_dtype(dtype)
    if config is not None:
        kind = choose_class(config.to_dict() if isinstance(config, Config) else {})
        kind._as_config(config)
    folder = checkpoint.find_folder(source, revision, with_weights=False)
    if folder != as_path(source):  # On the hub: refuse what cannot run before the weights come.
        if config is None and (saved := checkpoint.read_settings(folder).get(CONFIG)) is not None:
            with checkpoint.errors_naming(folder / CONFIG):
                _parse_config(choose_class(saved), saved, ())
        folder = checkpoint.find_folder(source, revision, with_weights=True)

    settings, stored = checkpoint.read(folder)
    saved, path = settings.get(CONFIG, {}), folder / CONFIG
    if config is None:
        if CONFIG not in settings or (_FAILURE in settings and not saved):
            cause = settings.get(_FAILURE, {}).get("cause")
            why = f", and Trainer could not save the settings ({cause})" if cause else ""
            raise FileNotFoundError(f"there is no {path}{why}. For weights alone, pass config=")
        with checkpoint.errors_naming(path):
            kind = choose_class(saved)
            config = _parse_config(kind, saved, stored.keys())
        if names := config.unknown_settings():
            warnings.warn(
                f"{path} has settings that {kind.__name__} does not know: {', '.join(names):.500}. "
                "They are kept but not applied, so the model may compute something else than its "
                "author's",
                stacklevel=3,
            )
    if config.layers > len(stored):  # Checked first, since building many layers is slow.
        raise ValueError(
            f"the checkpoint has {len(stored)} weights, too few for the {config.layers} layers "
            "of its config"
        )
    with checkpoint.errors_naming(path):
        defaults.exit_policy(config.other_settings, config)
        defaults.end_tokens(config.eos_token_id)
        objective = from_json(saved.get(OBJECTIVE, {}), config.has_gate)
        as_rule(CACHE_RULE, saved.get(CACHE_RULE, "full"))
        policy = defaults.read_policy(saved[POLICY]) if POLICY in saved else None
    with torch.device("meta"):
        model = kind(config)
    with checkpoint.errors_naming(folder / GENERATION):
        model._adopt_generation_settings(settings.get(GENERATION, {}))
    model.objective.update(objective)
    model.cache_rule = saved.get(CACHE_RULE, model.cache_rule)
    model.default_policy = model.default_policy or policy
    model._fill(_weights_for(model, stored, dtype, device))
    return model.eval()


def _weights_for(
    model: Pretrained,
    stored: dict[str, Tensor],
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> dict[str, Tensor]:
    embedding = f"{model.embedding_name}.weight"
    stored = {name: x for name, x in stored.items() if name not in model.ignored_weights}
    if model.config.tie_embeddings:
        weights.fill_in_tied(stored, embedding)
    weights.check_weights(stored, _weights_of(model), "checkpoint")
    dtype = dtype or stored[embedding].dtype
    # Copied, since a memory-mapped file may be replaced or truncated while the model is in use.
    copies = {x: x.to(device, dtype, copy=True) for x in set(stored.values())}
    return {name: copies[x] for name, x in stored.items()}
