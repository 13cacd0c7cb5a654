"""`make gpu-check`: all that one short visit to a GPU can tell. See docs/contributing.md."""
