"""Every private name of torch that the package uses, with its reason and its public fallback."""

import sys
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import DispatchKey, DispatchKeySet, Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

# torch has no public pytrees. Only these know the types that users register with torch, so they
# have no fallback.
from torch.utils._pytree import (
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
)

__all__ = ["register_pytree_node", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]

# (shape, strides, dtype) -> tensor
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def public_empty(device: torch.device | str) -> Empty:
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=device)


# What torch.compile's own code allocates with, on the current device. They skip the argument parser
# and the dispatcher, which for the eight outputs of a decode-size `halt` add half to the call.
empty_on_cpu: Empty = _find("_C._dynamo.guards._empty_strided_cpu") or public_empty("cpu")
empty_on_cuda: Empty = _find("_C._dynamo.guards._empty_strided_cuda") or public_empty("cuda")

# What torch.compile's own code launches with. The public call makes a Stream object each time.
current_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)

# What the dispatcher would act on. The fallback, always going through it, adds two thirds to a
# decode-size `halt`.
_keys_of_thread = _find("_C._dispatch_tls_local_include_set")
_is_profiling = _find("_C._autograd._profiler_enabled")
_CAN_TELL = None not in (
    _keys_of_thread,
    _is_profiling,
    _find("autograd.forward_ad._current_level"),
)
_BUSY = ~DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def dispatcher_is_idle() -> bool:
    """No mode, transform, tracer or profiler is active, and no tensor can have a tangent."""
    return _CAN_TELL and not (
        _keys_of_thread().raw_repr() & _BUSY
        or has_torch_function_unary(None)
        or _is_profiling()
        or forward_ad._current_level >= 0
    )


# A decoding pass calls this about twenty times a layer. The fallback assumes that a mode is on.
count_dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack") or (lambda: 1)


def explain_graph_break(reason: str) -> None:
    """While dynamo traces. Without it the graph still breaks, with torch's own message."""
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=reason)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """No public call checks a value inside a graph without a host sync, so this has no fallback."""
    torch._assert_async(condition, message)


def has_forward_hooks(module: nn.Module) -> bool:
    """torch has no public way to list hooks, so this has no fallback."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
    )


def dynamo_config() -> Any:
    """None while nothing can have been compiled. Importing dynamo to ask would take seconds."""
    return getattr(vars(torch).get("_dynamo"), "config", None)


def sharded_modules() -> list[nn.Module]:
    """Every module that `fully_shard` has wrapped. torch has no public list of them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not (dist.is_available() and dist.is_initialized()):
        return []
    wrapped = cast(Any, dist)._composable_state._module_state_mapping
    return [module for module in wrapped if isinstance(module, fsdp.FSDPModule)]


def process_groups(module: Any) -> list["dist.ProcessGroup"]:
    """One for each axis of an FSDP2 module's meshes. Its weights have no mesh while gathered."""
    state = module._get_fsdp_state()
    sets = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [group for weights in sets for group in weights.mesh_info.mesh.get_all_groups()]


def count_writes(tensor: Tensor) -> int:
    """The version counter, which counts writes in place. An inference tensor has none: 0."""
    return 0 if tensor.is_inference() else tensor._version
