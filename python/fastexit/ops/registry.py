"""Registers a custom op with everything that torch may ask of it.

`torch.library.custom_op` would cost more per call than a small kernel does, and would lose the
tangents of forward-mode differentiation. So each op has one autograd kernel that picks its route.

A call reaches `route` straight from `define_op`'s `call` when the dispatcher is idle, and otherwise
through `with_autograd`. Where torch leaves out autograd, it calls `below_autograd` instead.
Every way ends in `with_kernel`, `in_torch` or `fake`.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.autograd.forward_ad import unpack_dual

from fastexit._core.torch_internals import dispatcher_is_idle
from fastexit.ops.launch import are_plain, has_kernels
from fastexit.ops.sharding import accepting_dtensors

Function = Callable[..., Any]
# By the names in the schema. What is left out has no gradient.
Gradients = Mapping[str, Tensor | Sequence[Tensor] | None]

_library = torch.library.Library("fastexit", "DEF")
# With only these keys, the dispatcher's next step would be the kernel.
_PLAIN_KEYS = {
    DispatchKeySet(DispatchKey.CPU).add(DispatchKey.AutogradCPU).raw_repr(),
    DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr(),
}
_wants_grad = attrgetter("requires_grad")


class NeedsReference(NotImplementedError):
    """From a backward pass that the kernels cannot serve. Autograd then uses the reference."""


def is_exporting_to_onnx() -> bool:
    if not torch.compiler.is_exporting():
        return False
    if not torch.compiler.is_dynamo_compiling():
        return torch.onnx.is_in_onnx_export()
    from fastexit._core.traced import is_in_onnx_export

    return bool(is_in_onnx_export())


def _wants_plain_torch(keys: DispatchKeySet) -> bool:
    """torch.func's transforms and ONNX have no rules for a kernel."""
    exports = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    return exports or keys.has(DispatchKey.FuncTorchDynamicLayerBackMode)


@dataclass
class _Op:
    name: str
    tensor_arguments: list[tuple[int, str, str]]
    """The position, name and type of each."""
    pack: Function
    """From a list of outputs to what the schema returns."""
    parse: Function
    allocate: Callable[..., list[Tensor]]
    fill: Callable[..., None]
    reference: Callable[..., list[Tensor]] | None
    backward: Callable[..., Gradients] | Literal["reference"] | None

    def tensors_among(self, args: Sequence[Any]) -> list[Tensor]:
        tensors: list[Tensor] = []
        for position, name, kind in self.tensor_arguments:
            arg = args[position]
            if type(arg) is list:
                tensors += arg
            elif arg is not None:
                tensors.append(arg)
            elif kind[-1] != "?":
                raise TypeError(f"fastexit::{self.name} needs a tensor for {name}, got None")
        return tensors

    def replace_tensors(self, args: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        args, supply = list(args), iter(tensors)
        for position, _, _ in self.tensor_arguments:
            if (arg := args[position]) is not None:
                args[position] = [next(supply) for _ in arg] if type(arg) is list else next(supply)
        return args

    def with_kernel(self, *args: Any) -> Any:
        call = self.parse(*args)
        outputs = self.allocate(*call)
        self.fill(outputs, *call)
        return self.pack(outputs)

    def in_torch(self, *args: Any) -> list[Tensor]:
        if self.reference is None:
            raise NeedsReference(
                f"fastexit::{self.name} cannot be differentiated or transformed, "
                "and runs only where there are kernels"
            )
        self.tensors_among(args)
        return self.reference(*self.parse(*args))

    def packed_in_torch(self, *args: Any) -> Any:
        return self.pack(self.in_torch(*args))

    def fake(self, *args: Any) -> Any:
        self.tensors_among(args)
        return self.pack(self.allocate(*self.parse(*args)))

    def below_autograd(self, *args: Any) -> Any:
        if not (tensors := self.tensors_among(args)) or has_kernels(tensors[0]):
            return self.with_kernel(*args)
        # A compiled graph counts on the strides that the fake kernel gave.
        outputs = zip(self.allocate(*self.parse(*args)), self.in_torch(*args), strict=True)
        return self.pack([output.copy_(value) for output, value in outputs])

    def redispatch(self, keys: DispatchKeySet, *args: Any) -> Any:
        op = getattr(torch.ops.fastexit, self.name).default
        with torch.no_grad():
            return op.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)

    def with_autograd(self, keys: DispatchKeySet, *args: Any) -> Any:
        tensors, is_plain = self.tensors_among(args), keys.raw_repr() in _PLAIN_KEYS
        has_tangent = any(unpack_dual(tensor).tangent is not None for tensor in tensors)
        if has_tangent or (not is_plain and _wants_plain_torch(keys)):
            return self.packed_in_torch(*args)
        run = self.with_kernel if is_plain else partial(self.redispatch, keys)
        return self.route(run, tensors, args)

    def route(self, run: Function, tensors: list[Tensor], args: Sequence[Any]) -> Any:
        """`run` leads to the kernel, and knows nothing of gradients."""
        if not has_kernels(tensors[0]):
            return self.packed_in_torch(*args)
        if not (self.backward and torch.is_grad_enabled() and any(map(_wants_grad, tensors))):
            return run(*args)
        if torch.is_inference_mode_enabled():  # Where `enable_grad` records nothing.
            return run(*args)
        if self.backward == "reference":
            return self.packed_in_torch(*args)
        return self.pack(_Differentiable.apply((self, run, args), *tensors))  # type: ignore[no-untyped-call]


class _Differentiable(torch.autograd.Function):
    """Takes the tensors as separate arguments, since autograd does not look inside lists."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Op, Function, Sequence[Any]], *tensors: Tensor) -> Any:
        op, run, args = call
        # Each tensor's number stands in for it, so that saved-tensor hooks can free it.
        ctx.op, ctx.template = op, op.replace_tensors(args, range(len(tensors)))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        result = run(*args)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, template, tensors, wants = ctx.op, ctx.template, ctx.saved_tensors, ctx.needs_input_grad
        results: list[Tensor | None] = [None] * len(wants)
        if all(grad is None for grad in grads):
            return tuple(results)
        numbers = {
            name: arg if type(arg) is list else [arg]
            for position, name, _ in op.tensor_arguments
            if (arg := template[position]) is not None
        }
        wanted = {name for name, own in numbers.items() for k in own if wants[1 + k]}
        try:
            found = op.backward(grads, wanted, *op.parse(*op.replace_tensors(template, tensors)))
        except NeedsReference:
            return None, *_reference_gradients(op, template, tensors, wants[1:], grads)
        for name, grad in found.items():
            for k, each in zip(numbers[name], grad if type(grad) is list else [grad], strict=False):
                results[1 + k] = each
        return tuple(results)


def _reference_gradients(
    op: _Op,
    template: Sequence[Any],
    tensors: Sequence[Tensor],
    wants: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an input computed from another one is not differentiated through twice.
        inputs = [tensor.view_as(tensor) for tensor in tensors]
        outputs = op.in_torch(*op.replace_tensors(template, inputs))
    used = [
        (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
    ]
    if not used:
        return [None] * len(tensors)
    found = iter(
        torch.autograd.grad(
            [output for output, _ in used],
            [tensor for tensor, want in zip(inputs, wants, strict=True) if want],
            [grad for _, grad in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if want else None for want in wants]


def define_op(
    schema: str,
    *,
    parse: Function = lambda *args: args,
    allocate: Callable[..., list[Tensor]],
    fill: Callable[..., None],
    reference: Callable[..., list[Tensor]] | None = None,
    backward: Callable[..., Gradients] | Literal["reference"] | None = None,
    inner_axes: Callable[..., int] | None = None,
    shared: Collection[str] = (),
    random: Collection[str] = (),
) -> Function:
    """Defines `torch.ops.fastexit.<name>`, whose first tensor decides the device.

    Returns a function of the same arguments, which skips the dispatcher when that is idle.

    Args:
        schema: Its only lists are lists of tensors.
        parse: Groups the op's arguments into the `call` that the next four get.
        allocate: `allocate(*call)` checks all but the values, and makes the outputs. It is the
            fake kernel too.
        fill: `fill(outputs, *call)` launches the kernel.
        reference: `reference(*call)` serves other devices, function transforms, ONNX and higher
            derivatives. Only backward ops go without one.
        backward: `backward(grads, the names that want one, *call)`; or "reference" to run that
            whenever a gradient is wanted. Without it, the outputs carry no gradient.
        inner_axes: Makes the function that is returned take DTensors. `accepting_dtensors`
            describes it, and `shared` and `random`, which here are names in the schema.
    """
    name, _, rest = schema.partition("(")
    listed, _, returns = rest.rpartition(") -> ")
    kinds, names = zip(*(x.partition("=")[0].split() for x in listed.split(", ")), strict=True)
    if unknown := {*shared, *random} - {*names}:
        raise ValueError(f"{name} has no argument {', '.join(unknown)}")
    tensors = [(k, names[k], kind) for k, kind in enumerate(kinds) if kind.startswith("Tensor")]
    packs: dict[str, Function] = {"Tensor": lambda outputs: outputs[0], "Tensor[]": list}
    # A backward op cannot itself be differentiated, which its missing reference will say.
    backward = "reference" if reference is None else backward
    op = _Op(name, tensors, packs.get(returns, tuple), parse, allocate, fill, reference, backward)

    # torch.compile cannot take an op that both writes to its arguments and returns a list.
    _library.define(schema, tags=() if "!" in schema else (torch.Tag.pt2_compliant_tag,))
    _library.impl(name, op.below_autograd, "CompositeExplicitAutograd")
    _library.impl(name, op.with_autograd, "Autograd", with_keyset=True)
    _library.impl(name, op.packed_in_torch, "FuncTorchBatchedDecomposition")
    with suppress(RuntimeError):  # The older vmap of vectorized Jacobians, while torch has it.
        _library.impl(name, op.packed_in_torch, "Batched")
    torch.library.register_fake(f"fastexit::{name}", op.fake, lib=_library)
    dispatched: Function = getattr(torch.ops.fastexit, name).default
    if inner_axes is not None:
        positions = ([names.index(x) for x in kind] for kind in (shared, random))
        dispatched = accepting_dtensors(dispatched, inner_axes, *positions)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            # In inference mode there is no autograd kernel to notice this.
            if is_exporting_to_onnx():
                return op.packed_in_torch(*args)
        elif dispatcher_is_idle():
            tensors = op.tensors_among(args)
            if are_plain(tensors):
                return op.route(op.with_kernel, tensors, args)
        return dispatched(*args)

    return call
