"""Imported only while dynamo traces, since this decorator loads dynamo, which takes seconds."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Evaluated outside the trace. Inside it, torch 2.10 returns True under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_onnx_export() -> bool:
    """Evaluated outside the trace. Inside it, as in `torch.cond`, torch always returns False."""
    return torch.onnx.is_in_onnx_export()
