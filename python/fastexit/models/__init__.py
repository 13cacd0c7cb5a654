"""A looped decoder that loads Ouro checkpoints."""

from fastexit.models.config import DecoderConfig
from fastexit.models.decoder import LoopedDecoder
from fastexit.models.generation import Generation
from fastexit.models.trajectory import Trajectory

__all__ = ["DecoderConfig", "Generation", "LoopedDecoder", "Trajectory"]
