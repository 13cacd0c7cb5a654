"""Every public name with its parameters. Run this module to rewrite data/signatures.txt."""

import inspect
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).parent / "data" / "signatures.txt"
MODULES = [
    "fastexit",
    *(f"fastexit.{name}" for name in ("evaluation", "losses", "models", "policies", "reference")),
]


def parameters(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def members(cls):
    """What this package gave the class, without all that `nn.Module` does."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastexit")]
    names = {name for base in ours for name in vars(base)}
    if is_dataclass(cls):
        names |= {field.name for field in fields(cls)}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        yield name + (parameters(member) if inspect.isroutine(member) else "")


def public_objects():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def describe():
    lines, seen = [], {}
    for path, value in public_objects():
        if seen.setdefault(value, path) != path:
            lines.append(f"{path} = {seen[value]}")
            continue
        lines.append(path + parameters(value))
        if inspect.isclass(value):
            lines += [f"{path}.{member}" for member in members(value)]
    return lines


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n", "utf-8")
