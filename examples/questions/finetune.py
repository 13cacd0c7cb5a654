"""A short fine-tune on questions with their right answers, under Ouro's objective."""

import fastexit as fx
import torch
from torch.nn.utils import clip_grad_norm_
from tqdm.auto import tqdm

from examples.questions.prompts import Encoded

BATCH_QUESTIONS, LEARNING_RATE, ENTROPY_WEIGHT = 4, 3e-4, 0.1


def finetune(model: fx.LoopedModel, questions: Encoded) -> None:
    """One epoch, of the weights that need a gradient. Every token of the text is predicted."""
    texts = [prompt + choices[answer] for prompt, choices, answer in zip(*questions, strict=True)]
    batches = [texts[k : k + BATCH_QUESTIONS] for k in range(0, len(texts), BATCH_QUESTIONS)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0)
    warm_up = max(len(batches) // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / len(batches))
    )
    if model(torch.tensor([texts[0][:1]], device=model.device)).gate_logits is not None:
        model.objective = {"exit_entropy_weight": ENTROPY_WEIGHT}
    model.train()
    for batch in (bar := tqdm(batches, "fine-tuning", leave=False)):
        ids = torch.tensor([[token for text in batch for token in text]], device=model.device)
        positions = torch.cat([torch.arange(len(text)) for text in batch]).to(model.device)
        loss = model(ids, labels=ids, position_ids=positions[None]).loss
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item())
    model.eval()
