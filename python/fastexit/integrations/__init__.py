"""Adapters for other libraries. Each is imported only on request, and needs its library."""
