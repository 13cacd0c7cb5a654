"""Keeps ranks in one loop together when its step calls sharded modules.

FSDP2 gathers a module's weights in each call and reduces their gradients after each, so every rank
of its mesh must call it as often as the others.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle


def _sharded_modules() -> list[nn.Module]:
    """Every module that `fully_shard` has wrapped. torch has no public list of them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not (dist.is_available() and dist.is_initialized()):
        return []
    wrapped = vars(dist)["_composable_state"]._module_state_mapping
    return [module for module in wrapped if isinstance(module, fsdp.FSDPModule)]


def _process_groups(module: Any) -> list["dist.ProcessGroup"]:
    """One for each axis of its meshes. Its weights cannot tell, as they may be gathered now."""
    state = module._get_fsdp_state()
    sets = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [group for weights in sets for group in weights.mesh_info.mesh.get_all_groups()]


class Ranks:
    """The ranks that loop with this one: those of `group`, or else those that share a module which
    `step` has called inside this context.

    The hooks go on the sharded modules alone. A global one would recompile every compiled module.
    """

    def __init__(self, step: object, group: "dist.ProcessGroup | None" = None) -> None:
        self.groups = [] if group is None else [group]
        self._unseen = _sharded_modules() if group is None else []
        self._hooks: list[RemovableHandle] = []
        for module in self._unseen:  # A method from `register_fsdp_forward_method` runs no hooks.
            if getattr(step, "__self__", None) is module and step in vars(module).values():
                self._notice(module, ())
                break

    def __enter__(self) -> "Ranks":
        if self._unseen:
            notice = torch.compiler.disable(self._notice)
            self._hooks = [module.register_forward_pre_hook(notice) for module in self._unseen]
        return self

    def __exit__(self, *exception: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _notice(self, module: nn.Module, _: object) -> None:
        if module in self._unseen:
            self._unseen.remove(module)
            self.groups = list(dict.fromkeys([*self.groups, *_process_groups(module)]))

    def any(self, own: bool, device: torch.device) -> bool:
        """Whether `own` is true on any of the ranks."""
        if not self.groups:
            return own
        flag = torch.full((), int(own), device=device)
        for group in self.groups:
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
        return bool(flag)
