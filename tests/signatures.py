"""Every public name with its parameters."""

import inspect
from dataclasses import fields, is_dataclass
from importlib import import_module

MODULES = [
    "fastexit",
    *(f"fastexit.{name}" for name in ("evaluation", "losses", "models", "policies", "reference")),
]
OPERATORS = {"__getitem__", "__len__"}


def parameters(function):
    """As they are written, without types: ["losses", "*", "dim=-1"]."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(x[0] == "*" for x in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)))
    return written


def members(cls):
    """What this package gave the class, without all that `nn.Module` does."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastexit")]
    names = {name for base in ours for name in vars(base)}
    if is_dataclass(cls):
        names |= {field.name for field in fields(cls)}
    for name in sorted(name for name in names if name in OPERATORS or not name.startswith("_")):
        member = getattr(cls, name, None)
        yield name, parameters(member) if inspect.isroutine(member) else None


def public_objects():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def describe():
    """Each name's parameters, or None for a field or property."""
    described = {}
    for path, value in public_objects():
        described[path] = parameters(value)
        if inspect.isclass(value):
            described |= {f"{path}.{name}": found for name, found in members(value)}
    return described
