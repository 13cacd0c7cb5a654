"""Keeps weights tied through the torch calls that would untie them."""

from torch import nn

SharedParameters = list[tuple[nn.Parameter, list[tuple[nn.Module, str]]]]


def find_shared(model: nn.Module) -> SharedParameters:
    """Each parameter that several modules share, with those modules and its name in each."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(weight, []).append((module, name))
    return [(weight, uses) for weight, uses in owners.items() if len(uses) > 1]


def share_again(shared: SharedParameters) -> None:
    """The first owner that was given a new parameter gives it to the others."""
    for old, uses in shared:
        now = [getattr(module, name) for module, name in uses]
        new = next((weight for weight in now if weight is not old), old)
        for (module, name), weight in zip(uses, now, strict=True):
            if weight is not new:
                setattr(module, name, new)


def _before_load(model: nn.Module, *_: object) -> None:
    vars(model)["_shared"] = find_shared(model)


def _after_load(model: nn.Module, _: object) -> None:
    share_again(vars(model).pop("_shared"))


def keep_through_loading(model: nn.Module) -> None:
    """`load_state_dict(assign=True)` gives each owner a parameter of its own."""
    model.register_load_state_dict_pre_hook(_before_load)
    model.register_load_state_dict_post_hook(_after_load)
