"""Loading, saving and tying, which every model family shares."""

from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from fastexit._core.files import AnyPath, as_path
from fastexit.models import checkpoint, weights
from fastexit.models.objective import check_objective
from fastexit.runtime.arguments import check_float_dtype

Model = TypeVar("Model", bound="Pretrained")


def _copy_tied_head(model: "Pretrained", state: dict[str, Any], prefix: str, _: object) -> None:
    """transformers' Trainer gives the state dict to safetensors, which refuses shared memory."""
    name = prefix + weights.READOUT
    if model._is_tied() and name in state and not isinstance(state[name], nn.Parameter):
        state[name] = state[name].clone()


class Pretrained(nn.Module):
    """A mixin for a model that its `config` describes. It goes first among the bases."""

    config_class: ClassVar[type[Any]]
    embedding_name: ClassVar[str]
    """The submodule that embeds tokens."""

    config: Any
    lm_head: Any
    objective: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_state_dict_post_hook(_copy_tied_head)  # type: ignore[no-untyped-call]

    @classmethod
    def as_config(cls, config: object) -> Any:
        if not isinstance(config, cls.config_class):
            raise TypeError(
                f"config must be a {cls.config_class.__name__}, got {type(config).__name__}"
            )
        return config

    def _is_tied(self) -> bool:
        """By the weights themselves, which may have been untied since the config was made."""
        embedding = self.get_submodule(self.embedding_name)
        return getattr(self.lm_head, "weight", None) is embedding.weight

    def tie_weights(self) -> None:
        """Makes the head the embedding, if the config ties them.

        torch parts them in `to_empty` and `load_state_dict(assign=True)`: call this after those.
        """
        if self.config.tie_embeddings:
            self.lm_head.weight = self.get_submodule(self.embedding_name).weight

    @classmethod
    def from_pretrained(
        cls: type[Model],
        folder_or_hub_id: AnyPath,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        revision: str | None = None,
        config: Any = None,
    ) -> Model:
        """Loads an Ouro or Nanbeige checkpoint in eval mode, by default in its embedding's dtype.

        Only config.json and safetensors files are read or downloaded: no code and no pickle.
        `config` stands in for config.json, which transformers' Trainer does not write. A saved
        `objective` is read all the same.
        """
        check_float_dtype(dtype)
        folder = checkpoint.find_folder(folder_or_hub_id, revision)
        config = checkpoint.read_config(folder) if config is None else cls.as_config(config)
        objective = checkpoint.read_objective(folder, config)
        stored = checkpoint.read_weights(folder)
        if config.layers > len(stored):  # Before time goes into building that many.
            raise ValueError(
                f"the checkpoint has {len(stored)} weights, too few for its num_hidden_layers, "
                f"{config.layers}"
            )
        if config.tie_embeddings:
            weights.fill_in_tied(stored)
        with torch.device("meta"):
            model = cls(config)
        weights.check_weights(stored, model.state_dict(), "checkpoint")
        dtype = dtype or stored[weights.EMBEDDING].dtype
        # Copies, since a mapped file may be replaced or cut while the model lives.
        stored = {name: x.to(device, dtype, copy=True) for name, x in stored.items()}
        model.load_state_dict(stored, assign=True)
        model.tie_weights()
        model.objective.update(objective)
        return model.eval()

    def save_pretrained(self, folder: AnyPath) -> None:
        """Writes config.json and model.safetensors, as `from_pretrained` reads them.

        A model that would load as another function is refused before any file is touched. With
        sharded weights every rank must make the call, and the first one writes.
        """
        own = weights.unwrapped(self.state_dict())
        is_tied = self._is_tied()
        config = replace(self.config, tie_embeddings=is_tied)
        blank = self._blank(config)
        weights.check_weights(own, blank.state_dict(), "model")
        weights.check_modules(self, blank)
        check_objective(self.objective, config.has_gate)
        if is_tied:
            del own[weights.READOUT]
        with weights.one_writer(own) as writes:
            own = weights.gathered(own, writes)
            if writes:
                text = checkpoint.describe(config, own[weights.EMBEDDING].dtype, self.objective)
                checkpoint.write(as_path(folder), text, own)

    def _blank(self, config: Any) -> nn.Module:
        """What `from_pretrained` would fill."""
        with torch.device("meta"):
            try:
                return type(self)(config)
            except TypeError:  # A subclass with other arguments loads only as the base class.
                return next(one for one in type(self).__mro__ if "config_class" in vars(one))(
                    config
                )
