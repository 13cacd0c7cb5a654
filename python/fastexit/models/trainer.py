"""What transformers' Trainer and peft ask of a model."""

import sys
from collections.abc import Mapping
from functools import wraps
from typing import Any

from torch import Tensor, nn

from fastexit.looped.documents import IGNORED

# peft passes these as None, and TRL passes use_cache. They ask for nothing while they are unset.
_UNSUPPORTED = ("inputs_embeds", "output_attentions", "output_hidden_states", "use_cache")
# Collators add these for FlashAttention. They repeat what position_ids say.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def check_library_inputs(inputs: Mapping[str, Any], position_ids: Tensor | None) -> None:
    """Of the keywords that a forward call has no use for, those that would change its result."""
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
    """Without those of padding, and of each document's first token."""
    labels: Tensor = batch["labels"]
    if (mask := batch.get("attention_mask")) is not None:
        real = mask != 0
        labels = labels.where(real & (real.cumsum(-1) > 1), IGNORED)
    if (positions := batch.get("position_ids")) is not None:
        labels = labels.where(positions != 0, IGNORED)
    return labels


def _correct_label_count(trainer_class: Any) -> None:
    """Trainer divides the loss by a count of labels that includes some that are never predicted.

    It counts over all accumulated batches and ranks before the model sees the first, and offers a
    model no say. So its method is wrapped, once. Other models are counted as before.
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


class TrainerSupport(nn.Module):
    """The part of a transformers model's interface that Trainer and peft rely on."""

    lm_head: nn.Module
    loss_type = "ForCausalLM"  # Labels are shifted inside the model.
    _keys_to_ignore_on_save = None
    # peft reads and assigns these two around `generate`, which uses neither.
    generation_config: Any = None
    prepare_inputs_for_generation: Any = None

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
