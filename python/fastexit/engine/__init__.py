"""Decoding: continuous batching, early exit and speculation for any looped model."""
