"""Checkpoint folders: JSON settings beside one safetensors file, or several and their index.

A save is atomic. It writes its files into the `STAGING` subfolder, commits by removing the old
config.json, and then moves the files out, config.json last. So a config.json always describes the
weights beside it, for other programs too. A folder without one is read from `STAGING` first.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastexit._core.files import (
    AnyPath,
    as_path,
    check_target,
    locked,
    remove_temporaries,
    reported_as,
    write_tensors,
    writing_durably,
)
from fastexit.models.weights import some, unwrapped

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
STAGING, LOCK = "unfinished-save", ".save.lock"
# transformers' Trainer writes only tensors, so its settings are JSON in a tensor of this name.
EMBEDDED = "fastexit_settings"
MAX_JSON_BYTES = 1 << 24
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Settings = dict[str, dict[str, Any]]
"""The content of each JSON file, by its name."""


def find_folder(source: AnyPath, revision: str | None, *, with_weights: bool) -> Path:
    folder = as_path(source)
    if folder.is_dir():
        return folder
    if not isinstance(source, str) or folder.exists() or not HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"a checkpoint must be a folder or a hub id, got {str(source)!r}")
    from huggingface_hub import snapshot_download

    wanted = [CONFIG, GENERATION, *([INDEX, "model*.safetensors"] if with_weights else [])]
    return Path(snapshot_download(source, revision=revision, allow_patterns=wanted))


def _is_committed(folder: Path) -> bool:
    """Whether a save committed, but was stopped before it had moved all its files out."""
    return (folder / STAGING / CONFIG).exists() and not (folder / CONFIG).exists()


def _locate(folder: Path, name: str) -> Path:
    staged = folder / STAGING / name
    return staged if staged.exists() and _is_committed(folder) else folder / name


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON, or is cut short ({error})") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(found).__name__}")
    return found


def _read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    return _parse(path.read_bytes(), path)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def read_settings(folder: Path) -> Settings:
    paths = {name: _locate(folder, name) for name in (CONFIG, GENERATION)}
    return {name: _read_object(path) for name, path in paths.items() if path.exists()}


def _weight_files(folder: Path) -> list[Path]:
    if (whole := _locate(folder, WEIGHTS)).exists():
        return [whole]
    if not (folder / INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights are never read"
        )
    shards = _read_object(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(
        not isinstance(name, str) or Path(name).name != name for name in shards.values()
    ):
        raise ValueError(f"the weight_map of {folder / INDEX} must name files in its own folder")
    return [folder / name for name in sorted(set(shards.values()))]


def _read_weights(folder: Path) -> dict[str, Tensor]:
    """The files are mapped, so this reads little more than their headers."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    weights: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        try:
            shard = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is not safetensors, or is cut short ({error})") from None
        if repeated := weights.keys() & shard.keys():
            raise ValueError(f"{path} repeats weights of another shard: {some(repeated)}")
        weights |= shard
    return unwrapped(weights)


def _reconcile(folder: Path, files: Settings, embedded: Tensor) -> Settings:
    """Trainer's settings, unless a JSON file is newer than the weights and so a user's edit."""
    source = _weight_files(folder)[0]
    if embedded.dtype != torch.uint8 or embedded.numel() > MAX_JSON_BYTES:
        raise ValueError(f"{EMBEDDED} in {source} must be at most {MAX_JSON_BYTES} bytes of JSON")
    settings = _parse(bytes(embedded.flatten().tolist()), source)
    if not all(isinstance(content, dict) for content in settings.values()):
        raise ValueError(f"{EMBEDDED} in {source} must hold a JSON object for each file")
    for name, content in files.items():
        own, path = settings.get(name, {}), _locate(folder, name)
        if keys := [key for key in own | content if own.get(key) != content.get(key)]:
            is_edit = path.stat().st_mtime_ns > source.stat().st_mtime_ns
            settings[name] = content if is_edit else own
            warnings.warn(
                f"{path} differs in {some(keys)} from what Trainer saved with the weights. It is "
                f"{'newer, so it is used' if is_edit else 'older, so it is ignored'}. "
                "save_pretrained makes the two agree",
                stacklevel=5,
            )
    return settings


def read(folder: Path) -> tuple[Settings, dict[str, Tensor]]:
    settings, weights = read_settings(folder), _read_weights(folder)
    if repr(read_settings(folder)) != repr(settings):  # As text, since NaN equals nothing.
        raise OSError(f"another model was saved to {folder} while it was read")
    if EMBEDDED in weights:
        settings = _reconcile(folder, settings, weights.pop(EMBEDDED))
    return settings, weights


def to_text(settings: Mapping[str, Any]) -> str:
    text = json.dumps(settings, indent=2) + "\n"
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"they are over the limit of {MAX_JSON_BYTES} bytes")
    return text


def to_tensor(settings: Settings) -> Tensor:
    return torch.frombuffer(bytearray(to_text(settings).encode()), dtype=torch.uint8)


def _old_shards(folder: Path) -> list[Path]:
    """Other programs would load these in place of the new weights."""
    return [path for path in folder.iterdir() if path.name == INDEX or SHARD.fullmatch(path.name)]


def _finish_or_undo(folder: Path) -> None:
    """Finishes the last save if it committed, and otherwise removes its files."""
    staging = folder / STAGING
    if _is_committed(folder):
        for name in (WEIGHTS, GENERATION):
            if (staging / name).exists():
                (staging / name).replace(folder / name)
        for path in _old_shards(folder):
            path.unlink()
        (staging / CONFIG).replace(folder / CONFIG)
    remove_temporaries(staging)


def _has_content(path: Path, content: bytes) -> bool:
    is_plain = path.is_file() and not path.is_symlink()
    return is_plain and path.stat().st_size == len(content) and path.read_bytes() == content


def _save(folder: Path, settings: Settings, weights: Mapping[str, Tensor]) -> None:
    staging = folder / STAGING
    if (folder / GENERATION).exists():  # Or the old model's end tokens would apply to this one.
        settings = {GENERATION: {}} | settings
    contents = {name: to_text(content).encode() for name, content in settings.items()}
    staging.mkdir()
    with writing_durably(staging / WEIGHTS, folder / WEIGHTS) as temporary:
        write_tensors(temporary, weights, {"format": "pt"})
    if not _old_shards(folder) and all(_has_content(folder / x, contents[x]) for x in contents):
        # Only the weights changed. config.json stays, so one rank can load while others save.
        (staging / WEIGHTS).replace(folder / WEIGHTS)
        return
    for name in sorted(contents, key=CONFIG.__eq__):
        with writing_durably(staging / "part", folder / name) as temporary:
            temporary.write_bytes(contents[name])
        temporary.replace(staging / name)
    (folder / CONFIG).unlink(missing_ok=True)


def write(folder: Path, settings: Settings, weights: Mapping[str, Tensor]) -> None:
    """Replaces symlinks and never writes through them: the hub's cache shares their targets."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / CONFIG, folder / GENERATION, folder / WEIGHTS, *_old_shards(folder)):
        check_target(path, path)
    with reported_as(folder), locked(folder / LOCK):
        _finish_or_undo(folder)
        try:
            _save(folder, settings, weights)
        finally:
            _finish_or_undo(folder)
