"""The small study on several processes: DDP training, then calibration and a test on shards.

    torchrun --standalone --nproc-per-node 2 -m examples.study.distributed

It takes the options of `python -m examples.study`.
"""

import fastexit as fx
import torch.distributed as dist
from fastexit import policies

from examples.findings import freeze
from examples.study.__main__ import parse_options, trained_model
from examples.study.objectives import OBJECTIVES
from examples.study.observing import TEST_SEED, VALIDATION_SEED, held_out, record
from examples.study.tasks import TASKS, Batch


def study(options, group) -> tuple[policies.Policy, fx.evaluation.Comparison]:
    """With `group=None`, the same study in one process."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    task, model = TASKS[options.task], trained_model(options)

    def record_shard(seed: int) -> fx.Recording:
        shard = Batch(*(x[rank::ranks] for x in held_out(task.sample, options.rows, seed)))
        return record(model, task.rounds, shard)

    kinds = policies.FixedDepth, OBJECTIVES[options.objective].kind
    fixed, policy = freeze(kinds, record_shard(VALIDATION_SEED), options.drop, group)
    return policy, fx.compare(policy, fixed, record_shard(TEST_SEED), group=group)


if __name__ == "__main__":
    options = parse_options(None)
    dist.init_process_group("gloo")
    policy, comparison = study(options, dist.group.WORLD)
    # Every rank now holds the same policy and figures.
    if dist.get_rank() == 0:
        options.output.mkdir(parents=True, exist_ok=True)
        policy.save(options.output / "distributed-policy.json")
        print(comparison.policy, comparison, sep="\n\n")
    dist.destroy_process_group()
