"""`torch.ops.fastexit.head_loss` and `head_readout`: the output head, in bounded memory.

These ops are loops over matmuls, so the overhead of `torch.library.custom_op` is negligible. With
it, the chunked loop runs on every device, and the backward pass can reuse the forward's gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import result_dtype
from fastexit._core.head import (
    Head,
    LinearReadout,
    Targets,
    as_readout,
    check_head,
    check_target_values,
    check_targets,
    parse_head,
    parse_targets,
)
from fastexit._core.states import check_like
from fastexit.ops.head_chunks import Gradients, empty_operand, fill_losses, fill_readout
from fastexit.ops.launch import are_plain
from fastexit.ops.registry import is_exporting_to_onnx
from fastexit.reference import head as reference
from fastexit.reference.loss import weighted

_HEAD_SCHEMA = "Tensor[] states, bool stacked, Tensor weight, Tensor? bias, ScalarType dtype"
_HEAD_FIELDS = len(Head._fields)


def _parameters(head: Head) -> list[Tensor]:
    return [*head.states, head.weight, *([] if head.bias is None else [head.bias])]


def _wants_reference(tensors: list[Tensor]) -> bool:
    """Neither torch.func's transforms nor ONNX have rules for these ops."""
    if torch.compiler.is_compiling():
        return is_exporting_to_onnx()
    return any(
        torch.func.debug_unwrap(x) is not x or unpack_dual(x).tangent is not None for x in tensors
    )


def _require(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"the head's ops need a tensor for {name}, got None")


def _parse_loss(args: Sequence[Any]) -> tuple[Any, ...]:
    classes, counted, *rest = args[_HEAD_FIELDS:]
    return Head(*args[:_HEAD_FIELDS]), Targets(classes, counted), *rest


def _zeros(head: Head, targets: Targets, mass: Tensor, wanted: list[bool]) -> list[Tensor]:
    """The losses, then the gradients that are wanted: of the states, the weight and the bias."""
    _require(weight=head.weight, targets=targets.classes, counted=targets.counted, mass=mass)
    check_head(head)
    check_targets(head, targets)
    wide = result_dtype(head.dtype)
    check_like("mass", mass, head.as_states().weight_shape(), head.weight, wide)
    # A float16 gradient could be out of range until the backward pass has scaled it.
    of_states = wide if torch.float16 in (head.dtype, head.states[0].dtype) else None
    of_head = [x for x, on in zip((head.weight, head.bias), wanted[1:], strict=True) if on]
    return [
        mass.new_zeros(mass.shape),
        *(x.new_zeros(x.shape, dtype=of_states) for x in head.states if wanted[0]),
        *(empty_operand(x, x.shape, wide)[0].zero_() for x in of_head if x is not None),
    ]


def _as_gradients(parts: int, wanted: Sequence[bool], tensors: Sequence[Tensor]) -> Gradients:
    """`parts` is the number of tensors that hold the states."""
    supply = iter(tensors)
    states = [next(supply) for _ in range(parts) if wanted[0]]
    return Gradients(states, *(next(supply, None) if on else None for on in wanted[1:]))


@torch.library.custom_op(
    "fastexit::head_loss",
    mutates_args=(),
    schema=f"({_HEAD_SCHEMA}, Tensor targets, Tensor counted, Tensor mass, bool summed, "
    "bool validate, bool[] wanted) -> Tensor[]",
)
def _loss_op(*args: Any) -> list[Tensor]:
    """sum(mass * losses) of each row or of all, then what `_zeros` lists."""
    head, targets, mass, summed, validate, wanted = _parse_loss(args)
    losses, *gradients = _zeros(head, targets, mass, wanted)
    check_target_values(head, targets, validate)
    with torch.no_grad(), without_autocast(mass):
        mass = torch.where(targets.counted[..., None], mass, 0)
        fill_losses(head, targets, mass, losses, _as_gradients(len(head.states), wanted, gradients))
        terms = weighted(mass, losses)
        return [terms.sum() if summed else terms.sum(-1).contiguous(), losses, *gradients]


@_loss_op.register_fake
def _fake_loss(*args: Any) -> list[Tensor]:
    head, targets, mass, summed, _, wanted = _parse_loss(args)
    return [mass.new_empty(() if summed else mass.shape[:-1]), *_zeros(head, targets, mass, wanted)]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    head, targets, mass, ctx.summed, _, wanted = _parse_loss(inputs)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*targets, mass, head.weight, head.bias, *head.states)
    ctx.stacked, ctx.dtype = head.stacked, head.dtype
    ctx.loss_per_mass = torch.where((mass == 0) & ~output[1].isfinite(), 0, output[1])
    # Not as saved tensors, so that the first backward pass can take them and scale them in place.
    ctx.precomputed = (list(wanted), output[2:]) if ctx.summed else None


def _saved_call(ctx: Any) -> tuple[Head, Targets, Tensor]:
    classes, counted, mass, weight, bias, *states = ctx.saved_tensors
    return Head(states, ctx.stacked, weight, bias, ctx.dtype), Targets(classes, counted), mass


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    # On a GPU, a factor without an axis would first be rounded to the gradient's dtype.
    factor = factor if factor.is_cpu else factor[None]
    return gradient.mul_(factor) if are_plain([gradient, factor]) else gradient * factor


def _reference_gradients(ctx: Any, grad: Tensor) -> tuple[Gradients, Tensor]:
    """Those of the head and of the mass, in a form that can be differentiated or batched."""
    head, targets, mass = _saved_call(ctx)

    def total(states: list[Tensor], weight: Tensor, bias: list[Tensor], mass: Tensor) -> Tensor:
        own = head._replace(states=states, weight=weight, bias=bias[0] if bias else None)
        return reference.head_loss(own, targets, mass, ctx.summed, False)[0]

    biases = [] if head.bias is None else [head.bias]
    pull_back = torch.func.vjp(total, head.states, head.weight, biases, mass)[1]
    of_states, of_weight, of_bias, of_mass = pull_back(grad)
    return Gradients(of_states, of_weight, of_bias[0] if of_bias else None), of_mass


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    """Autograd casts each gradient to the dtype of its input."""
    grad, precomputed, ctx.precomputed = grads[0], ctx.precomputed, None
    of_states, _, of_weight, of_bias = ctx.needs_input_grad[:4]
    wanted = [any(of_states), of_weight, of_bias]
    if grad is None:
        found, of_mass = Gradients([], None, None), None
    elif torch.is_grad_enabled() or (type(grad) is Tensor and not are_plain([grad])):  # Batched.
        found, of_mass = _reference_gradients(ctx, grad)
    else:
        if precomputed is not None and precomputed[0] == wanted:
            tensors = [_scaled(gradient, grad) for gradient in precomputed[1]]
        elif any(wanted):  # The rows have factors of their own, or this is a second pass.
            head, targets, mass = _saved_call(ctx)
            tensors = _loss_op(*head, *targets, mass * grad[..., None], True, False, wanted)[2:]
        else:
            tensors = []
        found, of_mass = (
            _as_gradients(len(of_states), wanted, tensors),
            ctx.loss_per_mass * grad[..., None],
        )
    nothing: list[None] = [None] * len(of_states)
    of_head = found.states or nothing, None, found.weight, found.bias, None
    return *of_head, None, None, of_mass, None, None, None


_loss_op.register_autograd(_backward, setup_context=_setup_context)


def head_loss(
    head: Head, targets: Targets, mass: Tensor, summed: bool, validate: bool
) -> list[Tensor]:
    """sum(mass * losses), of each row or of all; and the losses, which carry no gradient.

    The gradients of a sum are known up to one factor once its logits are, so the forward pass
    computes them.
    """
    if _wants_reference([*_parameters(head), *targets, mass]):
        return reference.head_loss(head, targets, mass, summed, validate)
    precompute = summed and torch.is_grad_enabled()
    groups = head.states, [head.weight], [] if head.bias is None else [head.bias]
    wanted = [precompute and any(x.requires_grad for x in group) for group in groups]
    outputs: list[Tensor] = _loss_op(*head, *targets, mass, summed, validate, wanted)
    return outputs[:2]


def _parse_readout(args: Sequence[Any]) -> tuple[Head, Targets | None]:
    classes, counted = args[_HEAD_FIELDS:]
    return Head(*args[:_HEAD_FIELDS]), None if classes is None else Targets(classes, counted)


def _empty_readout(*args: Any) -> list[Tensor]:
    head, targets = _parse_readout(args)
    _require(weight=head.weight)
    check_head(head)
    if targets is not None:
        _require(counted=targets.counted)
        check_targets(head, targets)
    dtypes = [torch.int64] + [result_dtype(head.dtype)] * (4 if targets is None else 5)
    return [head.weight.new_empty(head.as_states().weight_shape(), dtype=x) for x in dtypes]


@torch.library.custom_op(
    "fastexit::head_readout",
    mutates_args=(),
    schema=f"({_HEAD_SCHEMA}, Tensor? targets, Tensor? counted) -> Tensor[]",
)
def _readout_op(*args: Any) -> list[Tensor]:
    outputs, (head, targets) = _empty_readout(*args), _parse_readout(args)
    if targets is not None:
        check_target_values(head, targets)
    with torch.no_grad(), without_autocast(head.weight):
        fill_readout(head, targets, outputs)
    return outputs


_readout_op.register_fake(_empty_readout)


def linear_readout(
    states: Tensor | Sequence[Tensor],
    weight: Tensor,
    targets: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
) -> LinearReadout:
    """Each round's `readout_signals` and cross-entropy, without holding the logits.

    The logits are states @ weight.T + bias, in autocast's dtype where that is on. Nothing has a
    gradient. The first round's kl is NaN.

    Args:
        states: [..., rounds, hidden], or a list with a [..., hidden] tensor for each round.
        weight: [vocabulary, hidden].
        targets: One class a row, [...]. One outside the vocabulary is a `ValueError`, or on a GPU
            a loss of NaN.
        ignore_index: A row with this target has a loss of 0.

    >>> states = torch.tensor([[1.0, 1.0], [1.0, 3.0]]).log()  # Two rounds of one token.
    >>> read = linear_readout(states, torch.eye(2), torch.tensor(1))
    >>> read.signals.confidence, read.signals.kl, read.loss
    (tensor([0.5000, 0.7500]), tensor([   nan, 0.1438]), tensor([0.6931, 0.2877]))
    """
    head = parse_head(states, weight, bias)
    parsed = None if targets is None else parse_targets(head, targets, ignore_index)
    if _wants_reference([*_parameters(head), *(parsed or ())]):
        return as_readout(reference.head_readout(head, parsed))
    with torch.no_grad():
        return as_readout(_readout_op(*head, *(parsed or (None, None))))
