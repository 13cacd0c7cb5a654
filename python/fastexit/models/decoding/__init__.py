"""The engine behind `LoopedDecoder.generate`. docs/contributing.md describes a pass."""
