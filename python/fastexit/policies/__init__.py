"""Label-free stopping rules."""

__all__: list[str] = []
