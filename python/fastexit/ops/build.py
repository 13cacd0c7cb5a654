"""What was built, and the switches that are read at import."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

from fastexit._core.checks import check_choice

# A module that is there but does not load is an error, and not a reason to fall back.
HAS_NATIVE = find_spec("fastexit._native") is not None
if HAS_NATIVE:
    from fastexit import _native
HAS_BFLOAT16_MATMUL = HAS_NATIVE and _native.has_bfloat16_products
IS_AMD = HAS_NATIVE and _native.is_amd


@dataclass(frozen=True)
class BuildInfo:
    """The result of `build_info`."""

    version: str
    compiler: str
    openmp: bool
    """Without it, the CPU kernels run on one thread."""
    instruction_set: str
    """The one in use."""
    instruction_sets: tuple[str, ...]
    """Those that are built and that this processor has."""
    cuda_version: str | None
    """None when the CUDA kernels were not built."""
    cuda_architectures: tuple[str, ...]
    native: bool = True
    """False when no kernels were built, so that every op runs its reference."""

    def __str__(self) -> str:
        if not self.native:
            return (
                f"fastexit {self.version}, without kernels (FASTEXIT_NATIVE=OFF): "
                "every op uses the PyTorch reference"
            )
        threads = "OpenMP threads" if self.openmp else "one thread (built without OpenMP)"
        cuda = f"{self.cuda_version}, for {', '.join(self.cuda_architectures)}"
        return (
            f"fastexit {self.version}, built by {self.compiler}\n"
            f"CPU: {self.instruction_set} (of {', '.join(self.instruction_sets)}), {threads}\n"
            f"CUDA: {cuda if self.cuda_version else 'not built; CUDA tensors use the reference'}"
        )


def build_info() -> BuildInfo:
    """Says what was built and which instruction set is in use. `python -m fastexit` prints it."""
    if not HAS_NATIVE:
        from importlib.metadata import version

        return BuildInfo(version("fastexit"), "", False, "", (), None, (), native=False)
    return BuildInfo(
        _native.version,
        _native.compiler,
        _native.openmp,
        _native.instruction_set(),
        tuple(_native.instruction_sets()),
        _native.cuda_version,
        tuple(_native.cuda_architectures.split()),
    )


if HAS_NATIVE and (_chosen := os.environ.get("FASTEXIT_INSTRUCTION_SET")):
    check_choice("FASTEXIT_INSTRUCTION_SET", _chosen, tuple(_native.instruction_sets()))
    _native.set_instruction_set(_chosen)

_huge_pages = os.environ.get("FASTEXIT_HUGE_PAGES", "").upper() or "ON"
check_choice("FASTEXIT_HUGE_PAGES", _huge_pages, ("ON", "OFF"))
ADVISES_HUGE_PAGES = HAS_NATIVE and _huge_pages == "ON"
