"""Gate tensors for every code path of the scans, and a comparison that zeros would not pass."""

from math import log

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

# (rows, rounds), each for the path that it takes.
SHAPES = {
    "one round": (37, 1),
    "one row": (1, 5),
    "dense four, whole vectors": (128, 4),
    "dense four, ragged": (133, 4),
    "rounds that split a block": (70, 7),
    "several tiles and threads": (2200, 9),
    "chunks when rounds come first": (150, 33),
    "chunks in any layout": (35, 301),
    "checkpoints": (3, 4099),
}


def rounds_first(values):
    return values.movedim(-1, 0).contiguous().movedim(0, -1)


def misaligned(values):
    return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)


def padded_rows(values):
    return torch.cat([values, torch.full_like(values[..., :1], torch.nan)], -1)[..., :-1]


def no_unit_stride(values):
    return torch.stack([values, torch.full_like(values, torch.nan)], -1)[..., 0]


LAYOUTS = [torch.Tensor.contiguous, rounds_first, misaligned, padded_rows, no_unit_stride]


def make_gates(kind, shape, dtype=torch.float32, device="cpu"):
    """Low enough that the last rounds still have mass."""
    logits = 1.5 * torch.randn(shape, dtype=torch.float64) - log(shape[-1])
    return (logits if kind == "logits" else logits.sigmoid()).to(device, dtype)


def rounding(dtype, rounds):
    """The relative error to allow in a product over the rounds."""
    return torch.finfo(dtype).eps * (24 + 8 * rounds**0.5)


def assert_relatively_close(actual, expected, tolerance):
    torch.testing.assert_close(
        actual.double(), expected, rtol=tolerance, atol=1e-36, equal_nan=True
    )


def assert_rows_close(actual, expected, tolerance, floor=0.0):
    """For sums whose terms may cancel: the error is relative to the largest value of a row."""
    stored = torch.finfo(actual.dtype)
    scale = expected.abs().amax(-1, keepdim=True) + floor
    allowed = tolerance * scale + stored.eps * (expected.abs() + stored.tiny)
    assert actual.shape == expected.shape
    assert ((actual.double() - expected).abs() / allowed).max() <= 1
