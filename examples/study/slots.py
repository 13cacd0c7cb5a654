"""TRM's training: one round for each optimizer step, with new rows in place of those that halt."""

from typing import NamedTuple

import fastexit as fx
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm.auto import trange

from examples.study.model import WIDTH, LoopedModel
from examples.study.objectives import task_loss
from examples.study.tasks import Task

HALT_WEIGHT, HALT_BIAS = 0.5, -5.0


class Rows(NamedTuple):
    hidden: Tensor
    tokens: Tensor  # Embedded again in each step, so that the embedding learns.
    targets: Tensor


class OneRound(nn.Module):
    """The next rows, the halt logits and the loss, in one forward call for DDP to see."""

    def __init__(self, model: LoopedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Rows) -> tuple[Rows, Tensor, Tensor]:
        model = self.model
        hidden = model.block(rows.hidden, model.embedding(rows.tokens))
        halt_logits = model.gate(hidden)
        is_right = (model.readout(hidden.detach()).argmax(-1) == rows.targets).all(-1)
        loss = task_loss(model, hidden, rows.targets).mean()
        loss = loss + HALT_WEIGHT * fx.losses.halt_loss(is_right, logits=halt_logits)
        return rows._replace(hidden=hidden), halt_logits, loss


def train_in_slots(model: LoopedModel, task: Task, batches: int, seed: int, halts: bool) -> None:
    """Uses the examples of so many of `train`'s steps. Unless `halts`, each runs every round."""
    nn.init.zeros_(model.gate.logit.weight)
    nn.init.constant_(model.gate.logit.bias, HALT_BIAS)
    trainee: nn.Module = OneRound(model)
    rank, ranks = 0, 1
    if dist.is_initialized():
        rank, ranks = dist.get_rank(), dist.get_world_size()
        trainee = nn.parallel.DistributedDataParallel(trainee)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.learning_rate, batches)

    def examples():
        generator = torch.Generator().manual_seed(seed)
        for _ in trange(batches, desc="training", leave=False, disable=True if rank else None):
            tokens, targets, _ = (x[rank::ranks] for x in task.sample(task.batch_rows, generator))
            yield Rows(torch.zeros(*tokens.shape, WIDTH), tokens, targets)

    slots = fx.TrainingSlots(examples(), task.batch_rows // ranks, task.rounds)
    finished = 0
    for rows, _ in slots:
        new_rows, halt_logits, loss = trainee(rows)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        halted = slots.advance(new_rows, logits=halt_logits if halts else -halt_logits.abs()).sum()
        # The number of steps is not known ahead, so the learning rate follows the examples.
        if ranks > 1:
            dist.all_reduce(halted)
        finished += int(halted)
        while schedule.last_epoch < min(finished // task.batch_rows, batches - 1):
            schedule.step()
