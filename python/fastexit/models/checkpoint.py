"""Checkpoint folders: a config.json beside one safetensors file, or several and their index."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastexit._core.files import AnyPath, as_path, check_target, replacing, write_tensors
from fastexit.models.config import DecoderConfig
from fastexit.models.objective import from_json, to_json
from fastexit.models.settings import to_fields, unknown
from fastexit.models.weights import some, unwrapped

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
OBJECTIVE = "fastexit_objective"
MAX_JSON_BYTES = 1 << 24
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_folder(source: AnyPath, revision: str | None) -> Path:
    folder = as_path(source)
    if folder.is_dir():
        return folder
    if not isinstance(source, str) or folder.exists() or not HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"a checkpoint must be a folder or a hub id, got {str(source)!r}")
    from huggingface_hub import snapshot_download

    wanted = [CONFIG, INDEX, "model*.safetensors"]
    return Path(snapshot_download(source, revision=revision, allow_patterns=wanted))


def _read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON, or is cut short ({error})") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(found).__name__}")
    return found


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def read_objective(folder: Path, config: DecoderConfig) -> dict[str, Any]:
    path = folder / CONFIG
    saved = _read_object(path).get(OBJECTIVE, {}) if path.exists() else {}
    with _naming(path):
        return from_json(saved, config.has_gate)


def read_config(folder: Path) -> DecoderConfig:
    path = folder / CONFIG
    if not path.exists():
        raise FileNotFoundError(
            f"there is no {path}. For weights alone, as transformers' Trainer saves them, "
            "pass config="
        )
    settings = _read_object(path)
    settings.pop(OBJECTIVE, None)
    with _naming(path):
        config = DecoderConfig(**to_fields(settings))
    if names := unknown(config.other_settings, config.model_type):
        warnings.warn(
            f"{path} has settings that LoopedDecoder does not know: {', '.join(names):.500}. They "
            "are kept but not applied, so the model may compute something else than its author's",
            stacklevel=3,
        )
    return config


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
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


def read_weights(folder: Path) -> dict[str, Tensor]:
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


def _old_shards(folder: Path) -> list[Path]:
    """Other programs would load these in place of the new weights."""
    return [path for path in folder.iterdir() if path.name == INDEX or SHARD.fullmatch(path.name)]


def describe(config: DecoderConfig, dtype: torch.dtype, objective: Mapping[str, Any]) -> str:
    """The text of config.json, once it is known to read back."""
    settings, name = config.to_dict(), str(dtype).removeprefix("torch.")
    settings["torch_dtype"] = name
    if "dtype" in settings:  # Its name in transformers 5.
        settings["dtype"] = name
    if objective:
        settings[OBJECTIVE] = to_json(objective)
    try:
        text = json.dumps(settings, indent=2) + "\n"
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"they are over the limit of {MAX_JSON_BYTES} bytes")
        to_fields(json.loads(text))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot save the config's other_settings: {error}") from None
    return text


def write(folder: Path, description: str, weights: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    outdated = _old_shards(folder)
    for path in outdated:
        check_target(path, path)
    # The hub's cache is folders of links, to files that other models and revisions share.
    with (
        replacing(folder / CONFIG, follow_link=False) as text,
        replacing(folder / WEIGHTS, follow_link=False) as tensors,
    ):
        text.write_text(description)
        write_tensors(tensors, weights, {"format": "pt"})
    for path in outdated:
        path.unlink(missing_ok=True)
