"""Looped language models: Ouro, Nanbeige, Huginn and Raven, and looped transformers models."""

from fastexit.engine.generation import Generation
from fastexit.models.choices import Chosen
from fastexit.models.config import DecoderConfig
from fastexit.models.decoder import LoopedDecoder
from fastexit.models.families import from_pretrained
from fastexit.models.huginn import Huginn, HuginnConfig
from fastexit.models.loop_layers import LoopedLayers, LoopedLayersConfig, loop_layers
from fastexit.models.trajectory import Trajectory

__all__ = [
    "Chosen",
    "DecoderConfig",
    "Generation",
    "Huginn",
    "HuginnConfig",
    "LoopedDecoder",
    "LoopedLayers",
    "LoopedLayersConfig",
    "Trajectory",
    "from_pretrained",
    "loop_layers",
]
