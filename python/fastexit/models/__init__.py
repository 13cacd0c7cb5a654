"""A looped decoder that loads Ouro and Nanbeige checkpoints."""

from fastexit.engine.generation import Generation
from fastexit.models.config import DecoderConfig
from fastexit.models.decoder import LoopedDecoder
from fastexit.models.trajectory import Trajectory

__all__ = ["DecoderConfig", "Generation", "LoopedDecoder", "Trajectory"]
