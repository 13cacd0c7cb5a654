"""The ops and losses on DTensors over two ranks, against a single process."""

import fastexit as fx
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.ranks import run_on_ranks


def make_inputs(batch):
    """Odd sizes, so that the shards are uneven. A batch of 1 leaves one rank with no rows."""
    torch.manual_seed(0)
    floats = {"z": (4,), "losses": (4,), "states": (4, 6), "u": ()}
    inputs = {name: torch.rand(batch, 5, *inner).double() for name, inner in floats.items()}
    return inputs | {"mask": torch.rand(batch, 5) < 0.7, "budget": torch.randint(1, 5, (batch, 5))}


def per_row_work(z, losses, states, u, mask, budget):
    h = fx.halt(logits=z, threshold=0.8, uniform=u, act_eps=0.01, max_rounds=budget)
    rounds = [states.select(2, t) for t in range(2)]
    return [
        *vars(h).values(),
        fx.exit_mass(logits=z.movedim(-1, 0), dim=0, log=True),
        fx.threshold_exit(logits=z, threshold=u),
        *vars(fx.act(logits=z)).values(),
        fx.mix_states(states, h.mass),
        fx.interpolate_states(states, h.act_weights),
        fx.select_states(rounds, h.threshold_index.clamp(max=1)),
        *vars(fx.readout_signals(*rounds)).values(),
        *vars(fx.state_change(*rounds)).values(),
        *all_losses(z, losses, mask, budget, "none"),
    ]


def all_losses(z, losses, mask, budget, reduction):
    options = {"logits": z, "mask": mask, "reduction": reduction}
    prior = fx.losses.geometric_prior(0.3, 4)
    return [
        fx.losses.expected_loss(losses, prior=prior, prior_weight=0.1, **options),
        fx.losses.gate_loss(losses, **options),
        fx.losses.reinforce_loss(losses, budget - 1, exit_entropy_weight=0.1, **options),
    ]


def mean_losses(z, losses, mask, budget, **_):
    return all_losses(z, losses, mask, budget, "mean")


def with_gradients(work, inputs):
    leaves = [inputs[name].requires_grad_() for name in ("z", "losses", "states")]
    outputs = work(**inputs)
    used = [output for output in outputs if output.requires_grad]
    grads = torch.autograd.grad(used, leaves, [y.detach() for y in used], allow_unused=True)
    return outputs, [grad for grad in grads if grad is not None]


def compare(rank, work, batch, placement):
    """Returns how many collectives the two passes made."""
    mesh = init_device_mesh("cpu", (2,))
    spread = {
        name: distribute_tensor(x, mesh, [placement if x.dim() > placement.dim else Replicate()])
        for name, x in make_inputs(batch).items()
    }
    with CommDebugMode() as communication:
        found = tree_leaves(with_gradients(work, spread))
    assert_close(
        [x.full_tensor() for x in found], tree_leaves(with_gradients(work, make_inputs(batch)))
    )
    return communication.get_total_counts()


@pytest.mark.parametrize("batch, axis", [(3, 0), (3, 1), (1, 0)], ids=["batch", "tokens", "empty"])
def test_sharded_rows_need_no_communication(batch, axis):
    assert run_on_ranks(compare, per_row_work, batch, Shard(axis)) == [0, 0]


def test_a_mean_is_over_the_rows_of_all_ranks():
    assert run_on_ranks(compare, mean_losses, 3, Shard(1)) == [6, 6]  # A sum and a count each.


@pytest.mark.parametrize("axis", [2, 3], ids=["rounds", "vocabulary"])
def test_a_sharded_inner_axis_is_gathered(axis):
    assert min(run_on_ranks(compare, per_row_work, 3, Shard(axis))) > 0


def other_placements(rank):
    mesh, whole = init_device_mesh("cpu", (2,)), make_inputs(3)
    z, states = (distribute_tensor(whole[name], mesh, [Shard(0)]) for name in ("z", "states"))

    gathered = fx.exit_mass(logits=z, dim=0).flatten()
    assert_close(gathered.full_tensor(), fx.exit_mass(logits=whole["z"], dim=0).flatten())

    halves = DTensor.from_local(whole["z"] / 2, mesh, [Partial()])
    assert_close(fx.exit_mass(logits=halves).full_tensor(), fx.exit_mass(logits=whole["z"]))

    # A plain tensor stands for the whole, and its gradient has every rank's rows in it.
    prior = fx.losses.geometric_prior(0.3, 4).requires_grad_()
    found, wanted = (
        torch.autograd.grad(
            fx.losses.expected_loss(x, logits=x, prior=prior, prior_weight=1), prior
        )
        for x in (z, whole["z"])
    )
    assert_close(found, wanted)
    with pytest.raises(ValueError, match="threshold must have one value a row"):
        fx.threshold_exit(logits=z, threshold=torch.ones_like(z.to_local()[..., 0]).repeat(2, 1))

    def mix(z, states):
        return fx.mix_states(states, fx.halt(logits=z).mass)

    wanted = mix(whole["z"], whole["states"])
    assert_close(
        torch.compile(mix, fullgraph=True, backend="aot_eager")(z, states).full_tensor(), wanted
    )
    with torch.inference_mode():
        assert_close(mix(z, states).full_tensor(), wanted)

    torch.manual_seed(rank)
    return fx.sample_exit(logits=z.redistribute(mesh, [Replicate()])).to_local()


def test_other_placements_and_modes():
    assert torch.equal(*run_on_ranks(other_placements, timeout=120))
