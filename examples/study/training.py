"""The training loop, for one process or many."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm.auto import trange

from examples.study.model import LoopedModel
from examples.study.objectives import Loss
from examples.study.tasks import Batch, Task


class WithLoss(nn.Module):
    """DDP must see the whole forward pass, however many rounds an objective runs."""

    def __init__(self, model: LoopedModel, loss: Loss, rounds: int) -> None:
        super().__init__()
        self.model, self.loss, self.rounds = model, loss, rounds

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch, self.rounds)


def train(model: LoopedModel, task: Task, loss: Loss, steps: int, seed: int) -> None:
    """In a process group, each rank takes its share of the batch that one process would."""
    trainee: nn.Module = WithLoss(model, loss, task.rounds)
    rank, ranks = 0, 1
    if dist.is_initialized():
        rank, ranks = dist.get_rank(), dist.get_world_size()
        trainee = nn.parallel.DistributedDataParallel(trainee, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.learning_rate, steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in trange(steps, desc="training", leave=False, disable=True if rank else None):
        batch = Batch(*(x[rank::ranks] for x in task.sample(task.batch_rows, generator)))
        optimizer.zero_grad()
        trainee(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
