"""Keeps ranks in one loop together when its step calls sharded modules.

FSDP2 gathers a module's weights in each call and reduces their gradients after each, so every rank
of its mesh must call it as often as the others.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastexit._core.torch_internals import process_groups, sharded_modules


def any_rank(groups: list["dist.ProcessGroup"], own: bool, device: torch.device) -> bool:
    if not groups:
        return own
    flag = torch.full((), int(own), device=device)
    for group in groups:
        dist.all_reduce(flag, dist.ReduceOp.MAX, group)
    return bool(flag)


class Ranks:
    """The ranks that loop with this one: those of `group`, or else those that share a module which
    `step` has called inside this context.

    The hooks go on the sharded modules alone. A global one would recompile every compiled module.
    """

    def __init__(self, step: object, group: "dist.ProcessGroup | None" = None) -> None:
        self.groups = [] if group is None else [group]
        self._unseen = sharded_modules() if group is None else []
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
            self.groups = list(dict.fromkeys([*self.groups, *process_groups(module)]))

    def any(self, own: bool, device: torch.device) -> bool:
        """Whether `own` is true on any of the ranks."""
        return any_rank(self.groups, own, device)
