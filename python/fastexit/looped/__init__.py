"""Any looped language model: its interface, the cache rules, the unroll and the cache."""

from fastexit.looped.context import Context
from fastexit.looped.kv_cache import KVCache

__all__ = ["Context", "KVCache"]
