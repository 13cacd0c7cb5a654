"""What transformers' Trainer and peft ask of a model."""

import sys
from collections.abc import Mapping
from functools import wraps
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastexit.looped.documents import IGNORED

# peft passes these as None, and TRL passes use_cache. They are accepted only when unset.
_UNSUPPORTED = ("inputs_embeds", "output_attentions", "output_hidden_states", "use_cache")
# Collators add these for FlashAttention. They repeat what position_ids say.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def check_library_inputs(inputs: Mapping[str, Any], position_ids: Tensor | None) -> None:
    """Accepts the extra keywords that libraries pass, unless ignoring one changes the result."""
    for name, value in inputs.items():
        if name not in (*_UNSUPPORTED, *_BOUNDARIES, "return_dict"):
            raise TypeError(f"forward() got an unexpected keyword argument {name!r}")
        if value is None or value is False:
            continue
        if name in _UNSUPPORTED:
            raise ValueError(f"a looped model's forward call does not support {name}")
        if name in _BOUNDARIES and position_ids is None:
            raise ValueError(
                f"{name} needs position_ids, which mark where packed documents start. Give the "
                "collator return_position_ids=True"
            )


def _predicted_labels(batch: Mapping[str, Any]) -> Tensor:
    """The labels, with -100 at padding and at each document's first token."""
    labels: Tensor = batch["labels"]
    if (mask := batch.get("attention_mask")) is not None:
        real = mask != 0
        labels = labels.where(real & (real.cumsum(-1) > 1), IGNORED)
    if (positions := batch.get("position_ids")) is not None:
        labels = labels.where(positions != 0, IGNORED)
    return labels


def _correct_label_count(trainer_class: Any) -> None:
    """Trainer divides the loss by a count of labels that includes some that are never predicted.

    It counts over all accumulated batches and ranks before the model sees the first, and a model
    cannot override that. So its method is wrapped, once. Other models are counted as before.
    """
    count = trainer_class._get_num_items_in_batch
    if hasattr(count, "counts_predicted_labels"):
        return

    @wraps(count)
    def count_predicted(trainer: Any, batch_samples: list[Any], device: Any) -> Any:
        if any(isinstance(module, TrainerSupport) for module in trainer.model.modules()):
            batch_samples = [
                {**batch, "labels": _predicted_labels(batch)} if "labels" in batch else batch
                for batch in batch_samples
            ]
        return count(trainer, batch_samples, device)

    count_predicted.counts_predicted_labels = True  # type: ignore[attr-defined]
    trainer_class._get_num_items_in_batch = count_predicted


def trainer_is_saving() -> bool:
    """transformers' Trainer saves any model but its own as a bare state dict, and calls no hook.

    Only that state dict may hold more than weights: device maps, accelerate's FSDP and strict
    loads into other implementations all refuse an entry that is no parameter or buffer.
    """
    trainer = sys.modules.get("transformers.trainer")
    return trainer is not None and any(
        frame.f_code is trainer.Trainer.save_model.__code__ for frame, _ in walk_stack(None)
    )


def _copy_shared(model: "TrainerSupport", state: dict[str, Any], prefix: str, _: object) -> None:
    """Copies tied weights in a state dict, because safetensors refuses shared memory."""
    if not (model._always_copies_shared or trainer_is_saving()):
        return
    addresses = set()
    for name, tensor in state.items():
        if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.data_ptr():
            if tensor.data_ptr() in addresses and name.startswith(prefix):
                state[name] = tensor.clone()
            addresses.add(tensor.data_ptr())


class _EmbeddingInRows:
    """The model, but the hooks of its embedding see [rows, width, hidden], not packed tokens.

    Trainer's NEFTune is such a hook, and scales its noise by that width.
    """

    def __init__(self, model: nn.Module, embedding: nn.Module, width: int) -> None:
        self._model, self._embedding, self._width = model, embedding, max(width, 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def run_prelude(self, ids: Tensor, ctx: Any) -> Any:
        def to_rows(_: nn.Module, __: Any, packed: Tensor) -> Tensor:
            flat = packed.flatten(0, -2)
            padded = pad(flat, (0, 0, 0, -len(flat) % self._width))
            return torch.unflatten(padded, 0, (-1, self._width))

        def to_packed(_: nn.Module, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
            return torch.unflatten(rows.flatten(0, 1)[: inputs[0].numel()], 0, inputs[0].shape)

        hook = self._embedding.register_forward_hook
        with hook(to_rows, prepend=True), hook(to_packed):
            return self.__getattr__("run_prelude")(ids, ctx)


class TrainerSupport(nn.Module):
    """The part of a transformers model's interface that Trainer and peft rely on."""

    lm_head: nn.Module
    loss_type = "ForCausalLM"  # Labels are shifted inside the model.
    _keys_to_ignore_on_save = None
    _always_copies_shared = False  # Otherwise only the state dict that Trainer saves has copies.
    # peft reads and assigns these two around `generate`, which uses neither.
    generation_config: Any = None
    prepare_inputs_for_generation: Any = None

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_copy_shared)  # type: ignore[no-untyped-call]

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Trainer reads this as it is made, and then passes `num_items_in_batch`."""
        if (module := sys.modules.get("transformers.trainer")) is not None:
            _correct_label_count(module.Trainer)
        return True

    def get_input_embeddings(self) -> nn.Module:
        """The module that embeds tokens. Default: the first `nn.Embedding`."""
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                return module
        raise NotImplementedError(
            f"{type(self).__name__} has no nn.Embedding, so it must define get_input_embeddings"
        )

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def _execution_device(self) -> torch.device | None:
        """accelerate leaves offloaded weights on the meta device, and its hooks bring them here."""
        for module in self.modules():
            hook = getattr(module, "_hf_hook", None)
            if (device := getattr(hook, "execution_device", None)) is not None:
                return torch.device(device)
        return None

    def _with_neftune(self, width: int) -> Any:
        """The model itself, or under NEFTune a proxy whose embedding hooks see rows of `width`."""
        for module in self.modules():
            if "neftune_noise_alpha" in vars(module):
                return _EmbeddingInRows(self, module, width)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config" and not hasattr(self, "config"):  # peft's forward call reads one.
            self.config = sys.modules["transformers"].PretrainedConfig()
        # peft assigns `lm_head` as it adapts the head, and `peft_config` after the last module.
        if name == "peft_config" or (name == "lm_head" and hasattr(value, "get_base_layer")):
            self._untie_adapted()

    def _untie_adapted(self) -> None:
        """Unties an adapted head or embedding, since merging into one would change the other."""
        head: Any = self.lm_head
        head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
        weight = getattr(head, "weight", None)
        owners = [x for x in self.modules() if getattr(x, "weight", False) is weight]
        is_shared = any(isinstance(owner, nn.Embedding) for owner in owners)
        if weight is not None and is_shared and any(hasattr(x, "merge") for x in owners):
            head.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
