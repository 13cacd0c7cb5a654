"""The loop that skips finished rows, KV cache rules and routers."""

__all__: list[str] = []
