"""Imported only while dynamo traces, since this decorator loads dynamo, which takes seconds."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace. Inside it, torch 2.10 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_onnx_export() -> bool:
    """Inside the trace, as in a branch of `torch.cond`, torch always says no."""
    return torch.onnx.is_in_onnx_export()
