"""transformers' Trainer, unchanged, on the decoder."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from fastexit.models import LoopedDecoder
from torch.testing import assert_close

from tests.models.by_hand import TINY
from tests.ranks import run_on_ranks

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

LENGTHS = [3, 12, 5, 9, 2, 11, 7, 4]
DOCUMENTS = [{"input_ids": [(5 * n + k) % 60 + 4 for k in range(n)]} for n in LENGTHS]


def word_tokenizer():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(k): k for k in range(64)}, "0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="1", eos_token="2"
    )


def make_trainer(folder, tied=False, collator=None, **changes):
    first, tokenizer = LoopedDecoder.from_pretrained(TINY), word_tokenizer()
    model = LoopedDecoder(replace(first.config, tie_embeddings=tied))
    model.load_state_dict(first.state_dict())
    model.objective["exit_entropy_weight"] = 0.1
    options = {
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "max_steps": 2,
        "learning_rate": 0.05,
        "optim": "sgd",  # With no clipping either, the size of a gradient shows in the weights.
        "max_grad_norm": 0,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **options | changes),
        collator or transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=DOCUMENTS,
        eval_dataset=DOCUMENTS,
        processing_class=tokenizer,
    )


@pytest.fixture
def make(tmp_path):
    return partial(make_trainer, tmp_path)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer.model.state_dict()


def test_accumulation_recomputation_and_packing_change_no_step(make):
    plain = make()
    before = plain.evaluate()["eval_loss"]
    expected = trained(plain)
    assert plain.evaluate()["eval_loss"] < before - 0.1
    calls, recomputing = [], make(gradient_checkpointing=True)
    recomputing.model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for trainer in (
        make(per_device_train_batch_size=2, gradient_accumulation_steps=4),
        make(collator=transformers.DataCollatorWithFlattening()),
        recomputing,
    ):
        assert_close(trained(trainer), expected, rtol=1e-4, atol=1e-5)
    assert len(calls) == 2 * 4 * 2  # Steps, rounds and passes.


@pytest.mark.parametrize("tied", [False, True])
def test_saving_and_resuming(make, tmp_path, tied):
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    whole = make(tied, save_strategy="steps", save_steps=2, **options)
    expected, resumed = trained(whole), make(tied, **options)
    found = trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(found, expected, rtol=0, atol=0)

    whole.save_model(str(tmp_path / "final"))
    loaded = LoopedDecoder.from_pretrained(tmp_path / "final")
    assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    whole.model.save_pretrained(tmp_path / "final")
    assert json.loads((tmp_path / "final" / "config.json").read_text())["eos_token_id"] == 2


def train_as_under_torchrun(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = make_trainer(folder, tied=True, gradient_checkpointing=True, **options)
    weights = trained(trainer)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return weights


def test_two_ranks_take_the_step_of_one(make, tmp_path):
    found = run_on_ranks(train_as_under_torchrun, tmp_path, timeout=300)
    assert_close(found, [trained(make(tied=True))] * 2, rtol=1e-4, atol=1e-5)


def test_a_step_without_labels_says_so(make):
    unlabelled = make(collator=transformers.DataCollatorWithPadding(word_tokenizer()))
    for trainer in (unlabelled, make(label_smoothing_factor=0.1)):
        with pytest.raises(ValueError, match="given no labels"):
            trainer.train()


def test_its_fsdp_shards_each_layer():
    model = LoopedDecoder.from_pretrained(TINY)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    plugin.set_auto_wrap_policy(model)
    wrapped = [x for x in model.modules() if plugin.auto_wrap_policy(x, False, 0)]
    assert wrapped == list(model.model.layers)


def test_predictions_under_autocast(make):
    trainer = make(bf16=True, per_device_eval_batch_size=3)
    trainer.train()
    found = trainer.predict(DOCUMENTS)
    losses, gates = found.predictions
    assert losses.shape == gates.shape == (8, 12, 4)
    assert (losses[..., 0] > 0).sum(1).tolist() == [length - 1 for length in LENGTHS]
    assert (trainer.model.device, trainer.model.dtype) == (torch.device("cpu"), torch.float32)
