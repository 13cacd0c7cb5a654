from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

class Kernel(Protocol):
    def __call__(
        self, args: dict[str, Any], device: int, context: int, allocate: Callable[[int], Tensor], /
    ) -> bool: ...

class Kernels(Protocol):
    def __getattr__(self, name: str) -> Kernel: ...

compiler: str
cuda_architectures: str
cuda_version: str | None
has_bfloat16_products: bool
is_amd: bool
max_rounds: int
openmp: bool
version: str

kernels: Kernels

def cuda_problem(device: int, /) -> str | None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def launches() -> dict[str, int]: ...
def prefer_huge_pages(data: int, size: int, /) -> None: ...
def set_instruction_set(name: str, /) -> None: ...
