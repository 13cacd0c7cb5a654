"""Builds the package, and proves that the card takes its kernels and not the reference."""

import os
import subprocess
import sys

from tests.gpu_check.runner import UNFINISHED, report_check


def launches(device: str) -> int:
    from fastexit import _native

    return sum(n for name, n in _native.launches().items() if (name == "cuda") == (device != "cpu"))


def build(device: str) -> None:
    environment = {**os.environ, "FASTEXIT_CUDA": "ON" if device == "cuda" else "AUTO"}
    command = ["make", "build", "VENV=", f"PYTHON={sys.executable}"]
    subprocess.run(command, env=environment, check=True)


def run_a_kernel(device: str) -> None:
    import fastexit
    import torch

    print(f"{fastexit.build_info()}\ntorch {torch.__version__}, Python {sys.version}")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("this torch sees no GPU")
    mass = fastexit.exit_mass(probs=torch.full((2,), 0.25, device=device)).tolist()
    if mass != [0.25, 0.75] or not launches(device):
        sys.exit(f"exit_mass gave {mass}, from {launches(device)} launches on {device}")


if __name__ == "__main__":
    if sys.argv[2:]:
        run_a_kernel(sys.argv[1])
    else:
        report_check("make build", UNFINISHED)
        build(sys.argv[1])
        report_check("make build", "passed")
        report_check("a first kernel", UNFINISHED)
        # An editable install shows only in an interpreter that starts after it.
        if subprocess.run([sys.executable, "-m", __spec__.name, sys.argv[1], "built"]).returncode:
            report_check("a first kernel", "failed")
            sys.exit(1)
        report_check("a first kernel", "passed")
