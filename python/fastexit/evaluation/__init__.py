"""Measuring stopping rules: the only layer that sees correctness labels."""

__all__: list[str] = []
