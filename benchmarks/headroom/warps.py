"""Runs a block of a disassembled kernel on host memory, and counts what its warps issue."""

import ctypes
import struct
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from benchmarks.headroom.arithmetic import INSTRUCTIONS
from benchmarks.headroom.operands import LANES, Registers, following, spread

SECTOR_BYTES = 32
_INSTRUCTION_BYTES = 16
_STACK_BYTES = 8192
# Where sm_90 keeps these in constant bank 0, and where a block's own shared memory starts.
_STACK_POINTER, _PARAMETERS, _SHARED = 0x28, 0x210, 0x400
_WIDTHS = {"U8": 1, "U16": 2, "64": 8, "128": 16}


@dataclass(frozen=True)
class Launch:
    blocks: int
    threads: int
    shared_bytes: int
    parameters: bytes


class Warp:
    """Of lanes that have diverged, those at the lowest address go first."""

    def __init__(self, code, registers, shared, counts):
        self.code, self.registers, self.counts = code, registers, counts
        self.shared, self.local = shared, np.zeros((32, _STACK_BYTES), np.uint8)
        self.addresses, self.alive = spread(0, np.int64), spread(True, bool)
        self.waiting, self.joining = spread(False, bool), defaultdict(lambda: spread(False, bool))

    def run(self):
        """Pauses at each barrier of the block."""
        r = self.registers
        while self.alive.any():
            ready = self.alive & ~self.waiting
            address = self.addresses[ready].min() if ready.any() else self._rejoin()
            here = self.alive & ~self.waiting & (self.addresses == address)
            guard, name, mods, operands = self.code[address]
            r.active = here & r.flag(guard)
            self.addresses[here] += _INSTRUCTION_BYTES
            self.counts["instructions"] += 32
            if not r.active.any():
                continue
            if action := INSTRUCTIONS.get(name.removeprefix("U")):
                action(r, mods, *operands)
            elif name == "BAR" and mods[0] == "SYNC":
                yield
            elif name in ("LDG", "STG", "LDS", "STS", "LDL", "STL"):
                self._access(name, mods, *operands)
            else:
                self._steer(name, mods, operands)

    def _rejoin(self):
        """Frees the lanes at a BSYNC that all of its lanes have reached."""
        for address in np.unique(self.addresses[self.alive]):
            here = self.alive & (self.addresses == address)
            (barrier,) = self.code[address - _INSTRUCTION_BYTES].operands
            if not (self.joining[barrier] & self.alive & ~here).any():
                self.waiting[here], self.joining[barrier] = False, spread(False, bool)
                return address
        raise RuntimeError("the warp's lanes wait for each other")

    def _steer(self, name, mods, operands):
        r = self.registers
        if name in ("BRA", "EXIT", "BREAK") and operands and "P" in operands[0]:
            r.active = r.active & r.flag(operands[0])
        if name == "CALL" or (name == "BRA" and "DIV" not in mods):
            self.addresses[r.active] = int(operands[-1], 16)
        elif name == "RET":
            self.addresses[r.active] = r.word(operands[0].split()[0])[r.active]
        elif name == "EXIT":
            self.alive &= ~r.active
        elif name == "BSSY":
            self.joining[operands[0]] = r.active
        elif name == "BREAK":
            self.joining[operands[-1]] = self.joining[operands[-1]] & ~r.active
        elif name == "BSYNC":
            self.waiting |= r.active
        elif name == "SHFL":
            assert r.active.all(), "only part of a warp reached a shuffle"
            _, to, value, lane, _ = operands
            lanes = r.word(lane) ^ LANES if mods[0] == "BFLY" else r.word(lane)
            r.set_word(to, r.word(value)[lanes % 32])
        elif name not in ("NOP", "WARPSYNC", "BRA"):
            raise NotImplementedError(f"the instruction {name} is not simulated")

    def _access(self, name, mods, *operands):
        r, loads = self.registers, name[0] == "L"
        register, place = operands if loads else operands[::-1]
        width = next((_WIDTHS[x] for x in mods if x in _WIDTHS), 4)
        names = [following(register, k) for k in range(max(width // 4, 1))]
        places = r.address(place)
        assert not (places[r.active] % width).any(), "a misaligned access"
        if name == "STG":
            self.counts["bytes stored"] += width * int(r.active.sum())
            self.counts["sectors stored"] += len(np.unique(places[r.active] // SECTOR_BYTES))
        elif name == "STS":
            assert places[r.active].max() + width <= self.shared.size, "past the shared memory"
            places += self.shared.ctypes.data
        elif name == "LDS":
            places += self.shared.ctypes.data
        elif name != "LDG":
            self.counts["local accesses"] += 32
            places += self.local.ctypes.data + LANES.astype(np.int64) * _STACK_BYTES
        words = np.stack([spread(0) if loads else r.word(x) for x in names], 1)
        for lane in np.flatnonzero(r.active):
            ends = words.ctypes.data + int(lane) * words.strides[0], int(places[lane])
            ctypes.memmove(*(ends if loads else ends[::-1]), width)
        for k, x in enumerate(names if loads else ()):
            r.set_word(x, words[:, k])


def run_block(code, launch: Launch, block: int) -> Counter:
    constants = bytearray(_PARAMETERS) + launch.parameters + bytes(4)
    struct.pack_into("6I", constants, 0, launch.threads, 1, 1, launch.blocks, 1, 1)
    struct.pack_into("I", constants, _STACK_POINTER, _STACK_BYTES)
    shared, counts = np.full(_SHARED + launch.shared_bytes, 0xFF, np.uint8), Counter()
    warps = []
    for first in range(0, launch.threads, 32):
        special = {"SR_TID.X": LANES + first, "SR_CTAID.X": spread(block), "SR_LANEID": LANES}
        warps.append(Warp(code, Registers(bytes(constants), special), shared, counts).run())
    with np.errstate(all="ignore"):
        while warps:
            warps = [warp for warp in warps if next(warp, "ended") is None]
    return counts
