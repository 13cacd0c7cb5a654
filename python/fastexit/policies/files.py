"""Policies as JSON files."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any
from uuid import uuid4

from fastexit import policies
from fastexit.policies.base import Policy, describe
from fastexit.policies.combinations import Combination

FORMAT = "fastexit.policy"
VERSION = 1
MAX_BYTES = 1 << 16
MAX_NESTING = 16


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        # What a plain write would leave. safetensors makes files that only their owner can read.
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its version must be a whole number from 1, got {version!r}")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, and this fastexit reads up to {newest}: "
            "upgrade fastexit"
        )


def _built_in() -> dict[str, Any]:
    return {name: getattr(policies, name) for name in set(policies.__all__) - {"Policy", "load"}}


def _settings(kind: Any) -> list[Field[Any]]:
    """A generator is no setting: it is the state of one process."""
    kept = (field for field in fields(kind) if field.compare)
    return sorted(kept, key=lambda field: bool(field.kw_only))


def _encode(policy: Policy) -> dict[str, Any]:
    name = type(policy).__name__
    if _built_in().get(name) is not type(policy):
        raise TypeError(f"only the built-in policies can be saved, got {describe(policy)}")
    if isinstance(policy, Combination):
        return {"type": name, "policies": [_encode(member) for member in policy.policies]}
    return {"type": name, **{f.name: getattr(policy, f.name) for f in _settings(policy)}}


def _decode(entry: object, nesting: int = 0) -> Policy:
    kinds = _built_in()
    if not isinstance(entry, dict):
        raise ValueError(f'a policy must be an object with a "type", got {entry!r:.60}')
    name, given = entry.get("type"), {key: entry[key] for key in entry if key != "type"}
    if not isinstance(name, str) or name not in kinds:
        raise ValueError(f'"type" must be one of {", ".join(sorted(kinds))}, got {name!r:.60}')
    settings = _settings(kinds[name])
    known = [field.name for field in settings]
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{name} takes {' and '.join(known)}, got {unknown[0]!r:.60}")
    if missing := [f.name for f in settings if f.default is MISSING and f.name not in given]:
        raise ValueError(f'{name} needs "{missing[0]}"')
    kind: Callable[..., Policy] = kinds[name]
    if issubclass(kinds[name], Combination):
        if nesting == MAX_NESTING:
            raise ValueError(f"combinations may nest {MAX_NESTING} deep at most")
        if not isinstance(given["policies"], list):
            raise ValueError(f'{name}\'s "policies" must be a list, got {given["policies"]!r:.60}')
        return kind(*(_decode(member, nesting + 1) for member in given["policies"]))
    return kind(**given)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives {key!r:.60} {count} times")
    return dict(pairs)


def _parse(content: bytes) -> Policy:
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES} bytes, the limit for a policy file")
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON, or is cut short ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is not a policy file, which has "format": "{FORMAT}"')
    check_version(document.get("version"), VERSION)
    if unknown := sorted(document.keys() - {"format", "version", "policy"}):
        raise ValueError(f'settings belong inside "policy", got {unknown[0]!r:.60} outside it')
    return _decode(document.get("policy"))


def save(policy: Policy, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, "policy": _encode(policy)}
    content = f"{json.dumps(document, indent=2)}\n".encode()
    try:
        _parse(content)
    except ValueError as error:
        raise ValueError(f"cannot save a policy that would not load again: {error}") from None
    with replacing(path) as draft:
        draft.write_bytes(content)


def load(path: str | os.PathLike[str]) -> Policy:
    """Reads what a policy's `save` wrote. A file that is wrong in any way is a `ValueError`."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        return _parse(content)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot load a policy from {path}: {error}") from None
