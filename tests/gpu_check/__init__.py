"""`make gpu-check`: all that one short visit to a GPU can tell. docs/gpu-check.md describes it."""
