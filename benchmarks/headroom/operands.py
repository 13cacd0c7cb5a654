"""A warp's registers, and the operands of sm_90 assembly that name them."""

import re
from collections import defaultdict
from functools import cache

import numpy as np

LANES = np.arange(32, dtype=np.uint32)
_REGISTER = re.compile(r"(U?R)(\d+|Z)")
_CONSTANT = re.compile(r"c\[0x0\]\[(.*)\]")


def spread(value, dtype=np.uint32):
    return np.full(32, value, dtype)


@cache
def following(register, distance):
    bank, number = _REGISTER.match(register).groups()
    return register if number == "Z" else f"{bank}{int(number) + distance}"


class Registers:
    """Uniform registers are held a lane too. Writes go to the lanes in `active`."""

    def __init__(self, constants: bytes, special: dict[str, np.ndarray]):
        self.constants, self.active = constants, spread(True, bool)
        self.words = defaultdict(lambda: spread(0), special)
        self.flags = defaultdict(lambda: spread(False, bool))

    def flag(self, operand):
        if operand[0] == "!":
            return ~self.flag(operand[1:])
        return spread(True, bool) if operand.endswith("PT") else self.flags[operand]

    def word(self, operand, part=0):
        """An operand's 32 bits, or those of a later word of a wider one."""
        if operand[0] == "~":
            return ~self.word(operand[1:], part)
        if operand.startswith(("0x", "-0x")):
            return spread(int(operand, 16) >> 32 * part & 0xFFFFFFFF)
        if operand[0] == "-":
            return -self.word(operand[1:])
        if constant := _CONSTANT.match(operand):
            places = self.address(constant[1]) + 4 * part
            return np.frombuffer(b"".join(self.constants[k : k + 4] for k in places), np.uint32)
        return self.words[following(operand, part) if part else operand.partition(".H")[0]]

    def long(self, operand):
        return self.word(operand) | self.word(operand, 1).astype(np.uint64) << np.uint64(32)

    def real(self, operand, dtype=np.float32):
        if operand[0] == "-":
            return -self.real(operand[1:], dtype)
        if operand[0] == "|":
            return abs(self.real(operand.strip("|"), dtype))
        if operand[0] not in "RUc":
            return spread(float(operand.replace("QNAN", "nan")), dtype)
        return (self.word if dtype is np.float32 else self.long)(operand).view(dtype)

    def address(self, operand):
        total = spread(0, np.int64)
        for term in operand.rpartition("[")[2].rstrip("]").split("+"):
            name, _, kind = term.partition(".")
            if kind == "64":
                total += self.long(name).view(np.int64)
            else:
                total += self.word(name).view(np.int32) * int(kind[1:] or 1)
        return total

    def _write(self, bank, name, value):
        if not name.endswith(("RZ", "PT")):
            bank[name] = np.where(self.active | (name[0] == "U"), value, bank[name])

    def set_flag(self, name, value):
        self._write(self.flags, name, value)

    def set_word(self, name, value):
        self._write(self.words, name, value.astype(np.uint32))

    def set_long(self, name, value):
        self.set_word(name, value)
        self.set_word(following(name, 1), value.view(np.uint64) >> np.uint64(32))

    def set_real(self, name, value, dtype=np.float32):
        write = self.set_word if dtype is np.float32 else self.set_long
        write(name, value.astype(dtype).view(np.uint32 if dtype is np.float32 else np.uint64))
