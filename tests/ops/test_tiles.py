"""Every tile of the scans agrees with the reference, and gives a row the bits that the others do.

Short rows stay in registers, and CUDA gives medium ones a tile of their own, unless a window is
given. So a budget of every round, which changes no result, sends the same job to the staged tile.
"""

from functools import partial
from itertools import product

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close

from tests.gate_jobs import LAYOUTS, make_gates, rounds_first

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Whole CPU tiles and CUDA blocks, then whole warps, then part of a warp.
ROWS = 512 + 64 + 19


def every_result(ops, kind, gates, losses, **window):
    gates, losses = (x.detach().requires_grad_() for x in (gates, losses))
    given = {kind: gates, **window}
    draws = torch.linspace(0, 0.999, len(gates), device=gates.device)
    h = ops.halt(**given, threshold=0.8, uniform=draws, act_eps=0.01)
    slopes = losses.detach().to(h.mass.dtype)
    per_round = [h.reach, h.mass, h.cdf, h.act_weights]
    per_row = [h.expected_rounds, h.act_remainder]
    grads = [slopes] * len(per_round) + [slopes[:, 0]] * len(per_row)
    mass = ops.exit_mass(**given)
    rounds = gates.shape[-1]
    row_losses = getattr(ops, "losses", ops).expected_loss(
        losses,
        **given,
        exit_entropy_weight=0.1,
        round_cost=0.01,
        reduction="none",
        mask=draws > 0.1,
    ) + getattr(ops, "losses", ops).expected_loss(
        losses,
        **given,
        prior=slopes.new_full((rounds,), 1 / rounds),
        prior_weight=0.5,
        reduction="none",
    )
    return [
        *vars(h).values(),
        mass,
        ops.threshold_exit(**given, threshold=0.8),
        ops.threshold_exit(**given, threshold=1 - draws),
        row_losses,
        *torch.autograd.grad(per_round + per_row, gates, grads),
        *torch.autograd.grad(mass[:, 0].sum(), gates),
        *torch.autograd.grad(row_losses, (gates, losses), slopes[:, 0]),
    ]


def assert_match_the_reference(kind, gates, losses):
    found = every_result(fx, kind, gates, losses)
    wanted = every_result(fx.reference, kind, gates.double(), losses.double())
    for value, exact in zip(found, wanted, strict=True):
        if value.is_floating_point():
            # Gradients of two losses are rounded to the gates' type, and then added.
            tolerance = max(2e-5, 2 * torch.finfo(value.dtype).eps)
            assert_close(
                value.double(), exact, rtol=tolerance, atol=tolerance * exact.abs().mean().item()
            )
        else:
            assert value.equal(exact)
    return found


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("rounds", range(2, 9))
def test_short_rows(backend, rounds, kind):
    budgets = torch.full((ROWS,), rounds, device=backend.device)
    forms = [*product(LAYOUTS[:2], DTYPES), *zip(LAYOUTS[2:], DTYPES, strict=True)]
    for k, (layout, dtype) in enumerate(forms):
        gates = layout(make_gates(kind, (ROWS, rounds), dtype, backend.device))
        losses = layout(torch.rand(ROWS, rounds).to(backend.device, DTYPES[k // 2 % 3]))
        found = assert_match_the_reference(kind, gates, losses)
        if layout in LAYOUTS[:2]:
            staged = every_result(fx, kind, gates, losses, max_rounds=budgets)
            assert_close(found, staged, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("rounds", [9, 12, 16, 32, 64])
def test_medium_rows(backend, rounds, kind):
    last, first = LAYOUTS[:2]
    # Two whole CUDA tiles and a part. With the rounds first, only 136 rows make aligned packs.
    forms = [(136, layout, layout, dtype) for layout in (last, first) for dtype in DTYPES]
    forms += [(133, first, first, DTYPES[1]), (136, first, last, DTYPES[0])]
    for rows, layout, layout_of_losses, dtype in forms:
        gates = layout(make_gates(kind, (rows, rounds), dtype, backend.device))
        losses = layout_of_losses(torch.rand(rows, rounds).to(backend.device, dtype))
        # Long rows of halves meet ties and roundings that the float64 reference does not.
        is_checked = dtype is torch.float32 and layout is layout_of_losses
        run = assert_match_the_reference if is_checked else partial(every_result, fx)
        found = run(kind, gates, losses)
        budgets = torch.full((rows,), rounds, device=backend.device)
        assert_close(
            found, every_result(fx, kind, gates, losses, max_rounds=budgets), rtol=0, atol=0
        )


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("plain_rounds", [0, 12])
def test_extreme_gates_get_the_same_bits_from_every_tile(backend, kind, plain_rounds):
    levels = [0, 1e-40, 0.3, 1] if kind == "probs" else [-torch.inf, -95, 95, torch.inf]
    gates = torch.cartesian_prod(*[backend.tensor([*levels, torch.nan])] * 4)
    gates = torch.cat([torch.rand(len(gates), plain_rounds, device=backend.device) / 20, gates], 1)
    losses = torch.rand_like(gates).masked_fill(gates == levels[0], torch.inf)
    budgets = torch.full((len(gates),), gates.shape[1], device=backend.device)
    found, staged = (every_result(fx, kind, gates, losses, max_rounds=x) for x in (None, budgets))
    assert_close(found, staged, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "rows, rounds, layout",
    [(2**17 + 5, 3, LAYOUTS[0]), (2**16 + 8, 40, rounds_first), (2**15 + 5, 20, LAYOUTS[0])],
    ids=["two rows a thread", "widest chunks", "half a block"],
)
def test_the_widest_staged_tiles(backend, rows, rounds, layout):
    """CUDA's tiles widen with the batch. A batch of copies must repeat what a small one gets."""
    few = make_gates("logits", (67, rounds), device=backend.device)
    copies = torch.arange(rows, device=backend.device) % len(few)

    def run(gates):
        mass = fx.exit_mass(logits=gates.requires_grad_(), min_rounds=2)
        return [mass, *torch.autograd.grad(mass, gates, gates.detach())]

    assert_close(run(layout(few[copies])), [x[copies] for x in run(few)], rtol=0, atol=0)


@pytest.mark.parametrize(
    "rows, rounds", [(2**18 + 300, 4), (200, 16)], ids=["several register tiles a block", "medium"]
)
def test_the_sums_of_blocks(backend, rows, rounds):
    gates = make_gates("logits", (rows, rounds), device=backend.device)
    losses, mask = torch.rand_like(gates), torch.rand(rows, device=backend.device) < 0.7
    found = fx.losses.expected_loss(losses, logits=gates, mask=mask)
    wanted = fx.reference.expected_loss(losses.double(), logits=gates.double(), mask=mask)
    assert found.item() == pytest.approx(wanted.item(), rel=1e-6)
