"""Fine-tunes ALBERT so that one head can classify a sentence after any round."""

import random
from pathlib import Path
from time import process_time

import torch
from safetensors.torch import save_model
from tqdm.auto import tqdm
from transformers import get_linear_schedule_with_warmup

from examples.albert.model import Classifier
from examples.albert.sentences import Sentence, batches

BATCH_ROWS, RATE, HEAD_RATE, WARM_UP_SHARE = 32, 3e-5, 1e-3, 0.1


def finetune(model: Classifier, sentences: list[Sentence], epochs: int, weights: Path) -> None:
    """Later rounds weigh more in the loss. `weights` is written after each epoch."""
    groups = [{"params": model.albert.parameters()}]
    groups.append({"params": model.head.parameters(), "lr": HEAD_RATE})
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    steps = epochs * len(batches(sentences, BATCH_ROWS))
    schedule = get_linear_schedule_with_warmup(optimizer, int(WARM_UP_SHARE * steps), steps)
    round_weights = torch.arange(1.0, model.rounds + 1)
    round_weights /= round_weights.sum()
    model.train()
    for epoch in range(1, epochs + 1):
        shuffled = batches(random.sample(sentences, len(sentences)), BATCH_ROWS)
        random.shuffle(shuffled)
        total = 0.0
        for batch in tqdm(shuffled, f"epoch {epoch}", leave=False):
            loss = model.losses(model(batch), batch.labels).mean(0) @ round_weights
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            total += loss.item()
        save_model(model, str(weights))
        print(f"Epoch {epoch}: loss {total / len(shuffled):.3f}, {process_time():.0f} s of CPU.")
    model.eval()
