"""However Trainer's batches are padded or packed, it takes the same steps."""

import os
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.models.by_hand import tiny_model
from tests.models.test_choices import Sandwich
from tests.models.test_trainer import DOCUMENTS, make_trainer, trained, transformers, word_tokenizer
from tests.ranks import run_on_ranks

ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


def padded(side, masks_labels, rows):
    tokenizer = word_tokenizer()
    tokenizer.padding_side = side
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)
    return batch if masks_labels else {**batch, "labels": batch["input_ids"]}


def flattened(rows):
    batch = transformers.DataCollatorWithFlattening()(rows)
    return {**batch, "labels": batch["input_ids"]}


COLLATORS = {
    "left": partial(padded, "left", True),
    "left, all labels": partial(padded, "left", False),
    "right, all labels": partial(padded, "right", False),
    "packed, all labels": flattened,
    "flash attention": transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    ),
}


def outcome(trainer):
    weights = trained(trainer)
    return weights, trainer.state.log_history[-1]["train_loss"], trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("options", [{}, ACCUMULATED], ids=["one batch", "accumulated"])
@pytest.mark.parametrize("name", COLLATORS)
def test_the_steps_and_losses_of_right_padding(tmp_path, name, options):
    expected = outcome(make_trainer(tmp_path))
    trainer = make_trainer(tmp_path, collator=COLLATORS[name], **options)
    assert_close(outcome(trainer), expected, rtol=1e-4, atol=1e-5)


def train_on_left_padding(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    options = ACCUMULATED | {"gradient_accumulation_steps": 2}
    return trained(make_trainer(folder, collator=COLLATORS["left, all labels"], **options))


def test_left_padding_on_two_ranks(tmp_path):
    found = run_on_ranks(train_on_left_padding, tmp_path, timeout=300)
    assert_close(found, [trained(make_trainer(tmp_path))] * 2, rtol=1e-4, atol=1e-5)


def test_other_models_are_counted_as_before(tmp_path):
    ours = make_trainer(tmp_path)
    sizes = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    other = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=1))
    batch = COLLATORS["left"]([{"input_ids": [5] * length} for length in (7, 2, 3, 4)])
    for trainer, count in (ours, 12), (transformers.Trainer(other, ours.args), 15):
        assert trainer.get_batch_samples(iter([batch]), 1, "cpu")[1] == count


def test_keywords_that_would_change_the_result_are_refused():
    model, ids = tiny_model(), torch.tensor([[1, 2, 3]])
    with pytest.raises(ValueError, match="cu_seq_lens_q needs position_ids"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 1, 3]))
    with pytest.raises(ValueError, match="does not support inputs_embeds"):
        model(ids, inputs_embeds=torch.ones(1, 3, 32))
    with pytest.raises(TypeError, match="unexpected keyword argument 'label'"):
        model(ids, label=ids)


def test_neftune_adds_the_noise_of_a_transformers_model(tmp_path):
    trainer, seen = make_trainer(tmp_path, neftune_noise_alpha=5.0, max_steps=1), []
    stack = trainer.model.model
    stack.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    stack.embed_tokens.weight.data.zero_()
    trainer.train()
    bound = 5 / (max(len(one["input_ids"]) for one in DOCUMENTS) * 32) ** 0.5
    assert 0.98 * bound < seen[0].abs().max() <= bound and not stack.embed_tokens._forward_hooks


def test_neftune_on_a_model_of_your_own_with_a_recomputed_prelude(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        given = make_trainer(tmp_path, **options)
        return trained(transformers.Trainer(Sandwich(), given.args, given.data_collator, DOCUMENTS))

    noisy = train(neftune_noise_alpha=5.0)
    assert_close(train(neftune_noise_alpha=5.0, gradient_checkpointing=True), noisy)
    assert not train()["gate.weight"].allclose(noisy["gate.weight"])
