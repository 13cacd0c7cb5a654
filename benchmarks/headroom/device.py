"""Makes fastexit's calls on CPU tensors run the built CUDA machine code, in simulation.

The build's own objects are linked against a stand-in for the CUDA runtime, so the kernel, its grid
and its parameters are those that a GPU would get.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

from benchmarks.headroom.warps import Launch, run_block

ROOT = Path(__file__).parents[2]


class Instruction(NamedTuple):
    guard: str
    name: str
    mods: tuple[str, ...]
    operands: tuple[str, ...]


class Kernel(NamedTuple):
    code: dict[int, Instruction]
    registers: int
    parameters: list[tuple[int, int]]
    """Each one's offset and size."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_size_t),
    )


_Handler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(_Config), ctypes.POINTER(ctypes.c_void_p)
)


def _tool(name: str) -> Path:
    return next(x.locate() for x in files(f"nvidia-cuda-{name}") if x.name == name)


@cache
def _dump(binary: Path, *options: str) -> str:
    environment = os.environ | {"NVDISASM_PATH": str(_tool("nvdisasm").parent)}
    command = [_tool("cuobjdump"), *options, binary]
    return subprocess.check_output(command, env=environment, cwd=binary.parent, text=True)


@cache
def disassemble(library: Path, name: str) -> Kernel:
    _dump(library, "-xelf", "all")
    cubins = [x for x in library.parent.glob("*.sm_90.cubin") if name.encode() in x.read_bytes()]
    if not cubins:
        raise LookupError(f"the build has no sm_90 code for {name}: build with CUDAARCHS=90")
    text = _dump(cubins[0], "-sass", "-res-usage", "-fun", name)
    code = {}
    for address, guard, opcode, rest in re.findall(r"/\*(\w+)\*/ +(?:@(\S+) )?(\S+)(.*?);", text):
        opcode, *mods = opcode.split(".")
        operands = tuple(x.strip() for x in rest.replace(".reuse", "").split(",") if x.strip())
        code[int(address, 16)] = Instruction(guard or "PT", opcode, tuple(mods), operands)
    section = _dump(cubins[0], "-elf").partition(f"\n.nv.info.{name}\n")[2].partition("\n.nv.")[0]
    found = re.findall(r"Offset\s*: (\w+)\s+Size\s*: (\w+)", section)
    parameters = sorted((int(offset, 16), int(size, 16)) for offset, size in found)
    return Kernel(code, int(re.search(rf"{name}:\s+REG:(\d+)", text)[1]), parameters)


def _link(build: Path, library: Path) -> None:
    # An old build folder may also hold the objects of sources that are gone.
    objects = [x for x in build.rglob("*.o") if any(ROOT.glob(f"csrc/**/{x.stem}"))]
    if not any(x.name.endswith(".cu.o") for x in objects):
        raise FileNotFoundError(f"{build} has no CUDA objects: run `make build` with nvcc on PATH")
    # The rest of the runtime has nothing to do here but succeed.
    undefined = subprocess.check_output(["nm", "-u", *objects], text=True)
    source = Path(__file__).with_name("runtime.cpp").read_text()
    for name in set(re.findall(r"U (_*cuda\w+)", undefined)):
        source += "" if f" {name}(" in source else f'extern "C" int {name}() {{ return 0; }}\n'
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-fopenmp", "-o", library]
    subprocess.run([*command, *objects, "-xc++", "-"], input=source, text=True, check=True)


def _on_first_card(kernel, args, _device, _threads, allocate):
    return kernel(args, 0, 0, allocate)


class Device:
    """Takes the place of fastexit's native module, so it comes before any import of fastexit."""

    def __init__(self, build: Path, folder: Path) -> None:
        self._library = folder / "_native.so"
        _link(build, self._library)
        spec = importlib.util.spec_from_file_location("fastexit._native", self._library)
        native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(native)
        self._handler = _Handler(self._launch)
        ctypes.CDLL(self._library).set_launch_handler(self._handler)
        for name, kernel in vars(native.kernels).copy().items():
            if not name.startswith("_"):
                setattr(native.kernels, name, partial(_on_first_card, kernel))
        self._most_blocks, self._launches = sys.maxsize, []

    @contextmanager
    def counting(self, most_blocks: int):
        """Gives (kernel, counts) for each launch. Its first blocks stand for all of them."""
        self._most_blocks, self._launches = most_blocks, []
        try:
            yield self._launches
        finally:
            self._most_blocks, self._launches = sys.maxsize, []

    def _launch(self, name, config, arguments) -> int:
        try:
            kernel, config = disassemble(self._library, name.decode()), config.contents
            parameters = b""
            for k, (offset, size) in enumerate(kernel.parameters):
                parameters = parameters.ljust(offset, b"\0") + ctypes.string_at(arguments[k], size)
            launch = Launch(config.grid[0], config.block[0], config.shared, parameters)
            blocks = range(min(launch.blocks, self._most_blocks))
            counts = sum((run_block(kernel.code, launch, k) for k in blocks), Counter())
            scale = launch.blocks / len(blocks)
            self._launches.append((kernel, Counter({k: n * scale for k, n in counts.items()})))
        except (
            Exception
        ):  # It cannot pass through the C++ caller, which raises an error of its own.
            traceback.print_exc()
            return 1
        return 0
