"""Decoding: continuous batching, early exit and speculation for any looped model."""

from fastexit.engine.generation import Generation
from fastexit.engine.request import Request
from fastexit.engine.scheduler import Engine

__all__ = ["Engine", "Generation", "Request"]
