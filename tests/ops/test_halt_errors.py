"""Wrong arguments and bad values, through the public ops, the reference and torch.ops."""

from math import isnan, nan

import fastexit as fx
import pytest
import torch

GATES = torch.full((2, 3, 4), 0.5)
ROWS = torch.ones(2, 3)

WRONG_ARGUMENTS = [
    ({"probs": None}, TypeError, "exactly one of probs= and logits=, got neither"),
    ({"logits": GATES}, TypeError, "got both"),
    ({"probs": [0.5]}, TypeError, "probs must be a tensor, got list"),
    ({"probs": GATES.long()}, TypeError, "probs must have one of the dtypes.*got torch.int64"),
    ({"probs": GATES.to_sparse()}, TypeError, "probs must be a dense tensor"),
    ({"probs": torch.tensor(0.5)}, ValueError, "rounds axis.*a scalar"),
    ({"probs": torch.zeros(3, 0)}, ValueError, "got 0 rounds"),
    ({"probs": torch.zeros(1).expand(2**40)}, ValueError, "1 to 65536 rounds"),
    ({"dim": 3}, ValueError, r"dim must be an axis of the gates \[2, 3, 4\], got 3"),
    ({"tail": "keep"}, ValueError, "tail must be one of 'force'"),
    ({"min_rounds": 0}, ValueError, "min_rounds must be from 1 to the 4 rounds, got 0"),
    ({"min_rounds": 5}, ValueError, "min_rounds"),
    ({"min_rounds": 1.5}, TypeError, "min_rounds must be an integer, got float"),
    ({"max_rounds": 0}, ValueError, "max_rounds must be at least 1, got 0"),
    ({"max_rounds": ROWS}, TypeError, "max_rounds must have one of the dtypes int64"),
    ({"max_rounds": ROWS.long()[0]}, ValueError, r"max_rounds must have one value a row.*\[3\]"),
    ({"threshold": 0.0}, ValueError, r"threshold must be in \(0, 1\], got 0.0"),
    ({"threshold": nan}, ValueError, "threshold must be in"),
    ({"threshold": "0.5"}, TypeError, "threshold must be a number, got str"),
    ({"threshold": ROWS.T}, ValueError, "threshold must have one value a row"),
    ({"threshold": ROWS.to("meta")}, ValueError, "threshold must be on cpu"),
    ({"uniform": 0.5}, TypeError, "uniform must be a tensor"),
    ({"act_eps": 1.0}, ValueError, r"eps.*must be in \[0, 1\), got 1.0"),
]

BAD_VALUES = [
    ("probs", 1.5, r"probs must be in \[0, 1\], got 1.5 at \[70, 1\].*logits="),
    ("probs", -0.25, "probs must be in"),
    ("threshold", 0.0, r"threshold must be in \(0, 1\], got 0.0 at \[70\]"),
    ("threshold", 1.5, "threshold must be in"),
    ("threshold", nan, "threshold must be in"),
    ("uniform", 1.0, r"uniform must be in \[0, 1\), got 1.0"),
    ("uniform", -0.5, "uniform must be in"),
    ("max_rounds", 0, "max_rounds must be at least 1, got 0"),
]


@pytest.mark.parametrize("halt", [fx.halt, fx.reference.halt], ids=["native", "reference"])
@pytest.mark.parametrize("changes, error, message", WRONG_ARGUMENTS)
def test_wrong_argument(halt, changes, error, message):
    with pytest.raises(error, match=message):
        halt(**{"probs": GATES, **changes})


def test_two_sources_of_draws():
    with pytest.raises(TypeError, match="at most one of generator= and uniform="):
        fx.sample_exit(probs=GATES, generator=torch.Generator(), uniform=ROWS / 2)


@pytest.mark.parametrize("sample_exit", [fx.sample_exit, fx.reference.sample_exit])
def test_a_seed_is_not_a_generator(sample_exit):
    with pytest.raises(TypeError, match=r"generator must be a torch\.Generator or None, got int"):
        sample_exit(probs=GATES, generator=0)


def arguments_with(name, value, device):
    arguments = {
        "probs": torch.full((71, 4), 0.5, device=device),
        "threshold": torch.full((71,), 0.7, device=device),
        "uniform": torch.full((71,), 0.6, device=device),
        "max_rounds": torch.full((71,), 4, device=device),
    }
    arguments[name][(70, 1) if name == "probs" else 70] = value
    return arguments


@pytest.mark.parametrize("name, value, message", BAD_VALUES)
def test_bad_value(ops, name, value, message):
    """It raises on the CPU. A CUDA kernel cannot raise, and keeps the damage to its row."""
    arguments = arguments_with(name, value, ops.device)
    if ops.name != "emulated":
        with pytest.raises(ValueError, match=message):
            ops.halt(**arguments, validate=ops.name == "cuda")
    if ops.is_cuda_kernel:
        h = ops.halt(**arguments)
        index = h.sample_index if name == "uniform" else h.threshold_index
        assert index.tolist() == [1] * 70 + [0 if name == "max_rounds" else 3]
        assert isnan(h.expected_rounds[70]) == (name == "probs")


def test_a_bad_probability_after_every_exit_still_raises():
    probs = torch.ones(200, 300)
    probs[150, 290] = 2
    with pytest.raises(ValueError, match=r"got 2.0 at \[150, 290\]"):
        fx.threshold_exit(probs=probs, threshold=0.5)


def test_direct_calls_check_their_arguments():
    gates, ops = (GATES, False, 1, None, None, False), torch.ops.fastexit
    with pytest.raises(ValueError, match="uniform must have one value a row"):
        ops.sample_exit(*gates, torch.zeros(5))
    with pytest.raises(TypeError, match="threshold must be a number or a tensor"):
        ops.threshold_exit(*gates, None, None)
    with pytest.raises(ValueError, match=r"a gradient must have shape \[2, 3, 4\]"):
        ops.halt_backward(*gates, "force", None, False, GATES[:1], *[None] * 6)
    with pytest.raises(ValueError, match="losses must have one value a gate"):
        ops.expected_loss(*gates, ROWS, "force", 0.0, None, 0.0, 0.0, None, True)
    objective = (GATES, "force", 0.0, None, 0.0, 0.0, None)
    with pytest.raises(ValueError, match="grad must have one value a row"):
        ops.expected_loss_backward(*gates, *objective, torch.ones(5), True, True)
