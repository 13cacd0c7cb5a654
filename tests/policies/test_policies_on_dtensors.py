"""`decide` on DTensor signals over two ranks, and the printing of DTensor results."""

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.evaluation.rows import hard_rows
from tests.ranks import run_on_ranks
from tests.released import EVERY_LIVE_POLICY

*SOME, ALL_OF = EVERY_LIVE_POLICY.policies
WHOLE_ROWS = [
    *SOME,
    *ALL_OF.policies,
    p.AnyOf(*SOME[2:], p.KlBelow(0.3)),
    p.MostConfident(),
    p.MostLikelyExit(),
]


def spread(signals, placement):
    mesh = init_device_mesh("cpu", (2,))
    found = {name: x for name, x in vars(signals).items() if x is not None}
    return fx.Signals(
        **{name: distribute_tensor(x, mesh, [placement]) for name, x in found.items()}
    )


def decide_all(rank, rows, placement):
    """Returns how many collectives that took."""
    whole, collectives = hard_rows(rows).signals, 0
    signals = spread(whole, placement)
    for policy in WHOLE_ROWS:
        torch.manual_seed(1)
        with CommDebugMode() as communication:
            index = policy.decide(signals)
        collectives += communication.get_total_counts()
        torch.manual_seed(1)
        assert isinstance(index, DTensor) and index.full_tensor().equal(policy.decide(whole)), (
            policy
        )
    return collectives


@pytest.mark.parametrize("rows", [21, 1], ids=["uneven", "empty"])
def test_sharded_rows_are_decided_without_communication(rows):
    assert run_on_ranks(decide_all, rows, Shard(0)) == [0, 0]


def test_sharded_rounds_are_gathered():
    assert min(run_on_ranks(decide_all, 21, Shard(1))) > 0


def refusals(rank):
    whole = hard_rows(5).signals
    signals, remedy = spread(whole, Shard(0)), r"takes no DTensors.*to_local\(\)"
    with pytest.raises(TypeError, match=f"AllOf {remedy}"):
        ALL_OF.decide(signals)
    for policy in (
        p.Act(),
        p.Sampled(),
        p.CdfThreshold(0.5),
        p.Patience(1),
        p.EntropyChangeBelow(1),
    ):
        with pytest.raises(TypeError, match=f"{type(policy).__name__} {remedy}"):
            policy.step(policy.start(5), signals[:, 1], 1)
    mixed, policy = fx.Signals(gate_logits=whole.gate_logits, kl=signals.kl), p.KlBelow(0.3)
    with pytest.raises(TypeError, match="all as DTensors or all plain"):
        p.AnyOf(p.Act(), policy).decide(mixed)
    return policy.decide(mixed).full_tensor().equal(policy.decide(whole))


def test_running_round_by_round_is_refused():
    assert run_on_ranks(refusals) == [True, True]


def printed(rank):
    texts = []
    for rows, placement in [(1, Shard(0)), (1, Replicate()), (3, Shard(0))]:
        signals = spread(fx.Signals(gate_logits=torch.zeros(rows, 4)), placement)
        z = signals.gate_logits
        results = [
            signals,
            fx.halt(logits=z),
            fx.act(logits=z),
            fx.readout_signals(z),
            fx.state_change(z, z),
        ]
        if rank == 0:  # As in a training script, so that any communication would hang.
            texts += map(str, results)
    return texts


def test_one_rank_can_print_any_result():
    texts, _ = run_on_ranks(printed)
    assert len(texts) == 15 and all("DTensor(local_tensor=" in text for text in texts)
