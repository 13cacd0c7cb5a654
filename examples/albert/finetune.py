"""Fine-tunes ALBERT so that one head can classify a sentence after any round."""

import random
from time import process_time

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import get_linear_schedule_with_warmup

from examples.albert.model import Classifier
from examples.albert.sentences import Sentence, batches

BATCH_ROWS, RATE, HEAD_RATE, WARM_UP_SHARE = 32, 3e-5, 1e-3, 0.1


def finetune(model: Classifier, sentences: list[Sentence], round_weights: Tensor) -> None:
    """One epoch, on the weighted mean of the rounds' losses."""
    groups = [{"params": model.albert.parameters()}]
    groups.append({"params": model.head.parameters(), "lr": HEAD_RATE})
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    shuffled = batches(random.sample(sentences, len(sentences)), BATCH_ROWS)
    random.shuffle(shuffled)
    steps, total = len(shuffled), 0.0
    schedule = get_linear_schedule_with_warmup(optimizer, int(WARM_UP_SHARE * steps), steps)
    round_weights = round_weights / round_weights.sum()
    model.train()
    for batch in tqdm(shuffled, "fine-tuning", leave=False):
        loss = model.losses(model(batch), batch.labels).mean(0) @ round_weights
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        total += loss.item()
    print(f"Loss {total / steps:.3f}, after {process_time():.0f} s of CPU time.")
    model.eval()
