"""The JSON form of a policy. Classes register with `savable`, so it imports none of them."""

import json
from collections import Counter
from dataclasses import MISSING, Field, fields
from typing import Any, TypeVar

from fastexit._core.files import check_version

FORMAT = "fastexit.policy"
VERSION = 2  # It added RULE. A policy without one is written as version 1.
RULE = "calibrated_under"
MAX_BYTES = 1 << 16
MAX_NESTING = 16
MEMBERS = "policies"  # The one setting of a combination.

_Policy = TypeVar("_Policy")
_KINDS: dict[str, Any] = {}


def savable(kind: type[_Policy]) -> type[_Policy]:
    """Marks a built-in policy. Its name and its dataclass fields become part of the format."""
    _KINDS[kind.__name__] = kind
    return kind


def _settings(kind: Any) -> list[Field[Any]]:
    """The fields that are saved. A generator is left out, since it is the state of one process."""
    kept = (field for field in fields(kind) if field.compare)
    return sorted(kept, key=lambda field: bool(field.kw_only))


def _check_nesting(nesting: int) -> None:
    if nesting == MAX_NESTING:
        raise ValueError(f"combinations may nest {MAX_NESTING} deep at most")


def _encode(policy: object, nesting: int = 0) -> dict[str, Any]:
    kind = type(policy)
    if _KINDS.get(kind.__name__) is not kind:
        shown = getattr(policy, "inner", policy)  # What an `Adapter` stands for.
        raise TypeError(f"only the built-in policies can be saved, got a {type(shown).__name__}")
    settings = {field.name: getattr(policy, field.name) for field in _settings(kind)}
    if MEMBERS in settings:
        _check_nesting(nesting)
        settings[MEMBERS] = [_encode(member, nesting + 1) for member in settings[MEMBERS]]
    if (rule := getattr(policy, "_calibrated_under", None)) is not None:
        settings[RULE] = rule
    return {"type": kind.__name__, **settings}


def _decode(entry: object, nesting: int = 0) -> Any:
    if not isinstance(entry, dict):
        raise ValueError(f'a policy must be an object with a "type", got {entry!r:.60}')
    if RULE in entry:
        if not isinstance(rule := entry[RULE], str | None):
            raise ValueError(f'"{RULE}" must be the name of a cache rule, got {rule!r:.60}')
        policy = _decode({key: entry[key] for key in entry if key != RULE}, nesting)
        object.__setattr__(policy, "_calibrated_under", rule)  # Members keep their own rules.
        return policy
    name, given = entry.get("type"), {key: entry[key] for key in entry if key != "type"}
    if not isinstance(name, str) or name not in _KINDS:
        raise ValueError(f'"type" must be one of {", ".join(sorted(_KINDS))}, got {name!r:.60}')
    kind = _KINDS[name]
    settings = _settings(kind)
    known = [field.name for field in settings]
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{name} takes {' and '.join(known)}, got {unknown[0]!r:.60}")
    if missing := [f.name for f in settings if f.default is MISSING and f.name not in given]:
        raise ValueError(f'{name} needs "{missing[0]}"')
    if MEMBERS in known:
        _check_nesting(nesting)
        if not isinstance(given[MEMBERS], list):
            raise ValueError(f'{name}\'s "{MEMBERS}" must be a list, got {given[MEMBERS]!r:.60}')
        return kind(*(_decode(member, nesting + 1) for member in given[MEMBERS]))
    try:
        return kind(**given)
    except (TypeError, ValueError, OverflowError) as error:  # A file may hold many policies.
        raise ValueError(str(error) if name in str(error) else f"in {name}, {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it gives {key!r:.60} {count} times")
    return dict(pairs)


def from_json(content: bytes) -> Any:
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


def to_json(policy: object) -> bytes:
    try:
        encoded, version = _encode(policy), VERSION if getattr(policy, RULE) else 1
        document = {"format": FORMAT, "version": version, "policy": encoded}
        content = f"{json.dumps(document, indent=2)}\n".encode()
        from_json(content)
    except ValueError as error:
        raise ValueError(f"cannot save a policy that would not load again: {error}") from None
    return content
