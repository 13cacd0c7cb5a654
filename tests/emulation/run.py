"""Runs the kernel tests under AddressSanitizer: on each instruction set, and on emulated CUDA.

python -m tests.emulation.run [pytest arguments]
"""

import os
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / f"emulation-{sys.implementation.cache_tag}"


def build() -> Path:
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", BUILD, *options], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", str(os.cpu_count())], check=True)
    return next(BUILD.glob("_native*.so"))


def runtime_library(name: str) -> str:
    compiler = os.environ.get("CXX", "c++")
    return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    environment = {
        **os.environ,
        "FASTEXIT_TEST_MODULE": str(build()),
        # Python is not linked to either, and the sanitizer looks up C++'s throw as it starts.
        "LD_PRELOAD": f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
    }
    # With file descriptors captured, a sanitizer's report would die with the process.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "kernel and not slow"]
    sys.exit(subprocess.run([*command, *sys.argv[1:]], env=environment, cwd=ROOT).returncode)
