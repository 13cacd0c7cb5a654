"""The engine behind `LoopedDecoder.generate`. docs/architecture.md describes a pass."""
