"""Ouro checkpoints: a config.json beside one safetensors file, or several and their index."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastexit._core.checks import check_dtype
from fastexit._core.files import AnyPath, as_path, replacing, write_tensors
from fastexit.models.config import DecoderConfig
from fastexit.models.settings import to_fields

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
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


def read_config(folder: Path) -> DecoderConfig:
    settings = _read_object(folder / CONFIG)
    try:
        return DecoderConfig(**to_fields(settings))
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot use {folder / CONFIG}: {error}") from None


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
            raise ValueError(f"{path} repeats weights of another shard: {_some(repeated)}")
        weights |= shard
    return weights


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def check_weights(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    problems = [
        f"{problem}: {_some(names)}"
        for problem, names in (
            ("lacks weights", expected.keys() - weights.keys()),
            ("has weights that its config has no place for", weights.keys() - expected.keys()),
        )
        if names
    ]
    if problems:
        raise ValueError(f"the checkpoint {'; and it '.join(problems)}")
    for name, weight in weights.items():
        check_dtype(name, weight)
        if weight.shape != expected[name].shape:
            raise ValueError(
                f"{name} must have shape {list(expected[name].shape)} by the checkpoint's config, "
                f"got {list(weight.shape)}"
            )


def write(folder: Path, config: DecoderConfig, weights: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dtype: torch.dtype = next(iter(weights.values())).dtype
    settings = {**config.to_dict(), "torch_dtype": str(dtype).removeprefix("torch.")}
    with replacing(folder / CONFIG) as text, replacing(folder / WEIGHTS) as tensors:
        text.write_text(json.dumps(settings, indent=2) + "\n")
        write_tensors(tensors, weights, {"format": "pt"})
