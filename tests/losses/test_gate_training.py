"""`gate_loss` and `reinforce_loss` against their formulas, written out."""

from math import inf, nan

import fastexit as fx
import pytest
import torch
from fastexit.losses import gate_loss, reinforce_loss
from torch.nn.functional import binary_cross_entropy
from torch.testing import assert_close

GAINS = {
    "ouro": lambda losses: {t: losses[:, t - 1] - losses[:, t] for t in (1, 2, 3)},
    "next_round": lambda losses: {t: losses[:, t] - losses[:, t + 1] for t in (0, 1, 2)},
    "any_later_round": lambda losses: {
        t: losses[:, t] - losses[:, t + 1 :].amin(-1) for t in (0, 1, 2)
    },
}


@pytest.fixture
def z(device):
    return torch.randn(6, 4, dtype=torch.float64, device=device, requires_grad=True)


@pytest.fixture
def losses(z):
    return (torch.rand_like(z) / 20).requires_grad_()


@pytest.mark.parametrize("label", GAINS)
def test_gate_loss(z, losses, label):
    wanted = sum(
        binary_cross_entropy(1 - z[:, t].sigmoid(), (50 * (gain.clamp(min=0) - 0.005)).sigmoid())
        for t, gain in GAINS[label](losses.detach()).items()
    )
    found = gate_loss(losses, logits=z, label=label)
    assert_close(found, wanted / 4)
    assert_close(gate_loss(losses.T, probs=z.sigmoid().T, dim=0, label=label), found)
    grad, into_losses = torch.autograd.grad(found, (z, losses), allow_unused=True)
    assert_close(grad, torch.autograd.grad(wanted / 4, z)[0])
    assert into_losses is None


@pytest.mark.parametrize("label", GAINS)
def test_gate_loss_under_a_budget_is_that_of_fewer_rounds(z, losses, label):
    spoiled = [torch.cat([x[:, :3], x[:, 3:] * nan], -1) for x in (losses, z)]
    found = gate_loss(spoiled[0], logits=spoiled[1], max_rounds=3, label=label)
    assert_close(found, gate_loss(losses[:, :3], logits=z[:, :3], label=label))


def test_a_certain_gate_with_a_certain_label_costs_nothing():
    z = torch.tensor([-inf, 0], requires_grad=True)
    loss = gate_loss(torch.tensor([9.0, 0]), logits=z, label="next_round")
    assert (loss, torch.autograd.grad(loss, z)[0].tolist()) == (0, [0, 0])


def test_reinforce_averages_to_the_gradient_of_the_expected_loss(z, losses):
    mass = fx.exit_mass(logits=z).detach()
    options = {"logits": z, "exit_entropy_weight": 0.1, "reduction": "none"}
    average = sum(
        mass[:, t]
        * reinforce_loss(losses, torch.tensor(t, device=z.device), baseline=-0.3, **options)
        for t in range(4)
    )
    grad, into_losses = torch.autograd.grad(average.sum(), (z, losses), allow_unused=True)
    assert_close(grad, torch.autograd.grad(fx.losses.expected_loss(losses, **options).sum(), z)[0])
    assert into_losses is None


def test_reinforce_with_one_loss_and_one_baseline_a_row(z, losses):
    index, reward, baseline = fx.sample_exit(logits=z), -losses[:, 0], -losses[:, 1]
    chance = fx.exit_mass(logits=z).gather(-1, index[:, None])[:, 0]
    found = reinforce_loss(-reward, index, logits=z, baseline=baseline)
    assert_close(found, (-(reward - baseline) * chance.log()).mean())


@pytest.mark.parametrize("objective", ["gate", "reinforce"])
def test_masked_rows_may_hold_nan(z, losses, objective):
    def run(losses, z, mask):
        z = z.detach().requires_grad_()
        if objective == "gate":
            loss = gate_loss(losses, logits=z, mask=mask)
        else:
            index = torch.where(z[:, 0].isnan(), -100, 2)
            loss = reinforce_loss(losses, index, logits=z, mask=mask, exit_entropy_weight=0.1)
        return loss, torch.autograd.grad(loss, z)[0]

    mask = torch.arange(6, device=z.device) < 4
    loss, grad = run(*(x.where(mask[:, None], nan) for x in (losses, z)), mask)
    assert_close((loss, grad[:4]), run(losses[:4], z[:4], None))
    assert not grad[4:].any()


def test_both_compile(z, losses):
    def both(losses, z):
        index = fx.threshold_exit(logits=z, threshold=0.5)
        return gate_loss(losses, logits=z) + reinforce_loss(losses, index, logits=z)

    compiled = torch.compile(both, fullgraph=True, backend="eager")
    assert_close(compiled(losses, z), both(losses, z))


def test_bad_input():
    z = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="label must be one of"):
        gate_loss(z, logits=z, label="later")
    with pytest.raises(ValueError, match=r"index must be from 0 to 2, got 3 at \[1\]"):
        reinforce_loss(z, torch.tensor([0, 3]), logits=z)
    with pytest.raises(ValueError, match=r"a round that has exit mass, got 2 at \[1\]"):
        reinforce_loss(z, torch.tensor([0, 2]), logits=z, max_rounds=2)
    with pytest.raises(ValueError, match="losses must have one value a row"):
        reinforce_loss(z[0], torch.tensor([0, 1]), logits=z)
