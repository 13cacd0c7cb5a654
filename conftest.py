"""Swaps in the sanitized native module of tests/emulation, before anything imports fastexit."""

import importlib.util
import os
import sys

if path := os.environ.get("FASTEXIT_TEST_MODULE"):
    spec = importlib.util.spec_from_file_location("fastexit._native", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
