"""Loading a checkpoint of any family."""

from collections.abc import Mapping
from typing import Any

import torch

from fastexit._core.checks import check_choice
from fastexit._core.files import AnyPath
from fastexit.models.config import Config
from fastexit.models.decoder import LoopedDecoder
from fastexit.models.huginn import Huginn
from fastexit.models.loop_layers import LoopedLayers
from fastexit.models.pretrained import load

Family = LoopedDecoder | Huginn | LoopedLayers
FAMILIES: dict[str, type[Family]] = {
    "ouro": LoopedDecoder,
    "nanbeige": LoopedDecoder,
    "huginn_raven": Huginn,
    "looped_layers": LoopedLayers,
}


def _family(settings: Mapping[str, Any]) -> type[Family]:
    model_type = settings.get("model_type") or "ouro"
    check_choice("model_type", model_type, tuple(FAMILIES))
    return FAMILIES[model_type]


def from_pretrained(
    folder_or_hub_id: AnyPath,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    config: Config | None = None,
) -> Family:
    """Loads a checkpoint as the class that its `model_type` names, as that class's method does."""
    return load(_family, folder_or_hub_id, dtype, device, revision, config)
