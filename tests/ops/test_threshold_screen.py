"""On the CPU, `threshold_exit` tries rough arithmetic first. That must never move an exit."""

from math import inf, nan

import fastexit as fx
import pytest
import torch

# Groups of rows share a margin, since one doubtful row sends its neighbours to the exact scan.
GROUP = 64


def assert_as_in_halt(logits, **options):
    found = fx.threshold_exit(logits=logits, **options)
    assert found.equal(fx.halt(logits=logits, **options).threshold_index)
    return found


@pytest.mark.parametrize("threshold", [1e-4, 0.5, 0.8, 0.999, 1 - 1e-8])
@pytest.mark.parametrize("rounds", [2, 4, 9, 64])
def test_survival_at_every_distance_from_the_limit(backend, rounds, threshold):
    """Survival comes within the margin of the limit in the last round but one."""
    sizes = torch.logspace(-7, -2, 60, dtype=torch.float64)
    margins = torch.cat([sizes, -sizes]).repeat(3)[:, None]
    log_survival = (torch.tensor(1 - threshold, dtype=torch.float64).log() + margins).clamp(max=0)
    shares = (torch.randn(len(margins), rounds - 1, dtype=torch.float64) / 2).softmax(-1)
    logits = torch.nn.functional.pad((-log_survival * shares).expm1().log(), (0, 1))
    logits = logits.float().repeat_interleave(GROUP, 0).to(backend.device)
    assert assert_as_in_halt(logits, threshold=threshold).max() == rounds - 1


@pytest.mark.parametrize("threshold", [1e-9, 0.8, 1 - 1e-12, 1.0])
@pytest.mark.parametrize("min_rounds, max_rounds", [(1, None), (3, 4), (4, 2), (2, "by row")])
def test_extreme_gates_and_windows(backend, threshold, min_rounds, max_rounds):
    values = torch.tensor([-inf, -100, -41, -3, 0.3, 41, 100, inf, nan])
    logits = values[torch.randint(len(values), (200, 5))].repeat_interleave(GROUP, 0)
    if max_rounds == "by row":
        max_rounds = torch.randint(1, 7, logits.shape[:1], device=backend.device)
    options = {"threshold": threshold, "min_rounds": min_rounds, "max_rounds": max_rounds}
    assert_as_in_halt(logits.to(backend.device), **options)
