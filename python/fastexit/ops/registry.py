"""Registers a custom op with everything that torch may ask of it.

`torch.library.custom_op` would cost more per call than a small kernel does, and would lose the
tangents of forward-mode differentiation. So each op has one autograd kernel that picks its route.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fastexit.ops.launch import has_kernels
from fastexit.ops.sharding import accepting_dtensors

Implementation = Callable[..., Any]
# (gradients of the outputs, which tensor inputs want one, *the op's arguments) -> gradients of the
# tensor inputs. Lists of tensors are flattened, and trailing Nones may be left out. NotImplemented
# hands the job to the reference.
Backward = Callable[..., Sequence[Tensor | None]]

_library = torch.library.Library("fastexit", "DEF")
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BELOW_AUTOGRAD_BITS = _BELOW_AUTOGRAD.raw_repr()
# With only these keys left, the dispatcher's next step would be the kernel.
_PLAIN_KEYS = {DispatchKeySet(key).raw_repr() for key in (DispatchKey.CPU, DispatchKey.CUDA)}


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _requires_grad(args: tuple[Any, ...], positions: Sequence[int]) -> bool:
    for position in positions:
        arg = args[position]
        if type(arg) is list:
            if any(tensor.requires_grad for tensor in arg):
                return True
        elif arg is not None and arg.requires_grad:
            return True
    return False


def _is_batched(grads: Sequence[Tensor | None]) -> bool:
    """As in a vectorized Jacobian, which uses an older vmap than torch.func's."""
    return any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grads)


@dataclass
class _Call:
    """A call with its tensors taken out, since autograd only tracks those passed one by one."""

    run: Implementation
    reference: Implementation
    backward: Backward
    template: tuple[Any, ...]
    returns_list: bool = False

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        supply = iter(tensors)
        return [
            next(supply)
            if arg is Tensor
            else [next(supply) for _ in arg]
            if type(arg) is list
            else arg
            for arg in self.template
        ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        result = call.run(*call.arguments(tensors))
        call.returns_list = type(result) is list
        return tuple(result) if call.returns_list else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        results: Sequence[Tensor | None] = NotImplemented
        if all(grad is None for grad in grads):
            results = ()
        elif not (torch.is_grad_enabled() or _is_transformed() or _is_batched(grads)):
            results = call.backward(grads, wanted, *call.arguments(tensors))
        if results is NotImplemented:
            results = _reference_gradients(call, tensors, wanted, grads)
        return None, *results, *[None] * (len(tensors) - len(results))


def _reference_gradients(
    call: _Call, tensors: Sequence[Tensor], wanted: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an input computed from another one is not differentiated through twice.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        outputs = tree_leaves(call.reference(*call.arguments(inputs)))
    used = [
        (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
    ]
    if not used:
        return []
    found = iter(
        torch.autograd.grad(
            [output for output, _ in used],
            [tensor for tensor, want in zip(inputs, wanted, strict=True) if want],
            [grad for _, grad in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if want else None for want in wanted]


def _apply(
    run: Implementation, reference: Implementation, backward: Backward, args: tuple[Any, ...]
) -> Any:
    tensors: list[Tensor] = []
    template: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            template.append(Tensor)
        elif type(arg) is list:
            tensors += arg
            template.append([Tensor] * len(arg))
        else:
            template.append(arg)
    call = _Call(run, reference, backward, tuple(template))
    result = _Differentiable.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return list(result) if call.returns_list else result


def define_op(
    schema: str,
    *,
    native: Implementation,
    fake: Implementation,
    reference: Implementation | None = None,
    backward: Backward | None = None,
    inner_axes: Callable[..., int] | None = None,
) -> Implementation:
    """Defines `torch.ops.fastexit.<name>`. Its first argument, or that list's first item, decides
    the device, and its only lists are lists of tensors.

    `reference` serves other devices, function transforms and higher derivatives; only backward ops
    go without one. Without `backward`, the outputs carry no gradient. With `inner_axes`, the
    function that is returned takes DTensors, as `accepting_dtensors` describes.
    """
    name = schema.partition("(")[0]
    # torch.compile cannot take an op that both writes to its arguments and returns a list.
    _library.define(schema, tags=() if "!" in schema else (torch.Tag.pt2_compliant_tag,))
    op: Any = getattr(torch.ops.fastexit, name).default
    tensor_positions = [k for k, x in enumerate(op._schema.arguments) if "Tensor" in str(x.type)]

    def can_run(args: tuple[Any, ...]) -> bool:
        first = args[0][0] if type(args[0]) is list and args[0] else args[0]
        return reference is None or type(first) is list or has_kernels(first)

    def on_other_device(*args: Any) -> Any:
        if reference is None:
            raise NotImplementedError(f"fastexit::{name} runs on CPU and CUDA tensors only")
        # A compiled graph counts on the strides that the fake kernel gave.
        outputs, structure = tree_flatten(fake(*args))
        for output, value in zip(outputs, tree_leaves(reference(*args)), strict=True):
            output.copy_(value)
        return tree_unflatten(outputs, structure)

    def on_cuda(*args: Any) -> Any:
        return native(*args) if can_run(args) else on_other_device(*args)

    def redispatch(keys: DispatchKeySet, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _BELOW_AUTOGRAD, *args)

    def with_autograd(keys: DispatchKeySet, *args: Any) -> Any:
        if reference is not None and (_is_transformed() or not can_run(args)):
            return reference(*args)
        is_plain = keys.raw_repr() & _BELOW_AUTOGRAD_BITS in _PLAIN_KEYS
        run = native if is_plain else partial(redispatch, keys)
        if torch.is_grad_enabled() and _requires_grad(args, tensor_positions):
            if reference is None:
                raise NotImplementedError(f"fastexit::{name} cannot be differentiated")
            if backward is not None:
                return _apply(run, reference, backward, args)
        return run(*args)

    _library.impl(name, native, "CPU")
    _library.impl(name, on_cuda, "CUDA")
    _library.impl(name, on_other_device, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd", with_keyset=True)
    if reference is not None:
        _library.impl(name, reference, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(op, fake, lib=_library)
    if inner_axes is None:
        return op  # type: ignore[no-any-return]
    names = [argument.name for argument in op._schema.arguments]
    shared, draws = ([k for k, x in enumerate(names) if x == kind] for kind in ("prior", "uniform"))
    return accepting_dtensors(op, inner_axes, shared, draws)
