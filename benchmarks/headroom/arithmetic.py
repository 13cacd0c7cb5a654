"""What the sm_90 instructions that only touch registers do, as far as these kernels use them.

Each takes the registers, the opcode's modifiers, and the operands. A uniform instruction (UIADD3)
is its plain twin. MUFU is rounded correctly here, where the hardware may be two units off.
"""

import operator

import numpy as np

from benchmarks.headroom.operands import spread

INSTRUCTIONS = {}
_ORDERS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def instruction(*names):
    return lambda function: INSTRUCTIONS.update(dict.fromkeys(names, function))


def _split_flags(operands):
    """The predicates that lead the operands, and the rest."""
    count = next(k for k, x in enumerate(operands) if not x.lstrip("!U").startswith("P"))
    return operands[:count], operands[count:]


def _integer(r, operand, mods):
    word = r.word(operand)
    return (word if "U32" in mods else word.view(np.int32)).astype(np.int64)


def _addend(r, operand):
    """Negation is a complement plus one, which matters for the carry."""
    if operand[0] == "-" and operand[1] != "0":
        return (~r.word(operand[1:])).astype(np.int64) + 1
    return r.word(operand).astype(np.int64)


def _add(r, to, carries_out, total, carries_in):
    total = total + sum(r.flag(carry).astype(np.int64) for carry in carries_in)
    r.set_word(to, total)
    for k, carry in enumerate(carries_out):
        r.set_flag(carry, total >> 32 > k)


def _lookup(table, a, b, c):
    result = a & ~a
    for k in range(8):
        if int(table, 16) >> k & 1:
            result |= (a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c)
    return result


def _funnel(r, low, high):
    return r.word(low) | r.word(high).astype(np.uint64) << np.uint64(32)


@instruction("MOV", "S2R", "S2UR", "LDC", "CS2R", "R2UR")
def _move(r, mods, to, source):
    if "64" in mods or source == "SRZ":
        return r.set_long(to, spread(0, np.uint64) if source == "SRZ" else r.long(source))
    value = r.word(source) & np.uint32(0xFF if "U8" in mods else 0xFFFFFFFF)
    r.set_word(to, spread(value[r.active][0]) if to[0] == "U" else value)


@instruction("IADD3", "VIADD")
def _add_three(r, mods, to, *operands):
    carries, rest = _split_flags(operands)
    _add(r, to, carries, sum(_addend(r, x) for x in rest[:3]), rest[3:])


@instruction("IMAD")
def _multiply_add(r, mods, to, *operands):
    carries, (a, b, c, *carries_in) = _split_flags(operands)
    product = _integer(r, a, mods) * _integer(r, b, mods)
    if "WIDE" not in mods and "HI" not in mods:
        return _add(r, to, (), product + _addend(r, c), carries_in)
    addend = r.long(c)
    total = product.view(np.uint64) + addend + sum(r.flag(x).astype(np.uint64) for x in carries_in)
    r.set_long(to, total) if "WIDE" in mods else r.set_word(to, total >> np.uint64(32))
    for carry in carries:
        r.set_flag(carry, total < addend)


@instruction("LEA")
def _shift_add(r, mods, to, *operands):
    carries, (a, b, *rest) = _split_flags(operands)
    if "HI" in mods:
        wide = _integer(r, a, ()).view(np.uint64) if "SX32" in mods else _funnel(r, a, rest.pop(0))
        shifted = (wide << np.uint64(int(rest[0], 16)) >> np.uint64(32)).astype(np.int64)
    else:
        shifted = (r.word(a) << np.uint32(int(rest[0], 16))).astype(np.int64)
    _add(r, to, carries, shifted + _addend(r, b), rest[1:])


@instruction("SHF")
def _shift(r, mods, to, low, distance, high):
    wide = _funnel(r, low, high)
    most, distance = 64 if {"U64", "S64"} & {*mods} else 32, r.word(distance)
    distance = distance % most if "W" in mods else np.minimum(distance, most)
    wide = wide.view(np.int64) if {"S32", "S64"} & {*mods} else wide
    wide = wide << distance if mods[0] == "L" else wide >> distance
    r.set_word(to, wide >> np.uint32(32) if "HI" in mods else wide)


@instruction("LOP3")
def _logic(r, mods, *operands):
    flags, (to, a, b, c, table, _) = _split_flags(operands)
    result = _lookup(table, r.word(a), r.word(b), r.word(c))
    r.set_word(to, result)
    for flag in flags:
        r.set_flag(flag, result != 0)


@instruction("PLOP3")
def _flag_logic(r, mods, to, _, a, b, c, table, __):
    r.set_flag(to, _lookup(table, r.flag(a), r.flag(b), r.flag(c)))


@instruction("PRMT")
def _permute(r, mods, to, low, selector, high):
    result, wide = spread(0, np.uint64), _funnel(r, low, high)
    for k in range(4):
        choice = r.word(selector) >> 4 * k
        byte = wide >> (choice & 7) * 8 & 0xFF
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * k
    r.set_word(to, result)


@instruction("SEL")
def _select(r, mods, to, a, b, flag):
    r.set_word(to, np.where(r.flag(flag), r.word(a), r.word(b)))


@instruction("FSEL")
def _select_reals(r, mods, to, a, b, flag):
    r.set_real(to, np.where(r.flag(flag), r.real(a), r.real(b)))


@instruction("VIMNMX", "VIADDMNMX")
def _bound(r, mods, to, *operands):
    *addends, other, smaller = operands
    total = sum(_integer(r, x, mods) for x in addends)
    other = _integer(r, other, mods)
    r.set_word(to, np.where(r.flag(smaller) == (total < other), total, other))


@instruction("IABS")
def _magnitude(r, mods, to, a):
    r.set_word(to, abs(_integer(r, a, mods)))


@instruction("ISETP")
def _compare(r, mods, to, _, a, b, joined, low=None):
    a, b = _integer(r, a, mods), _integer(r, b, mods)
    holds = _ORDERS[mods[0]](a, b)
    holds = holds if low is None else np.where(a == b, r.flag(low), holds)
    r.set_flag(to, next(_JOINS[x] for x in mods if x in _JOINS)(holds, r.flag(joined)))


@instruction("P2R")
def _pack_flags(r, mods, to, _, rest, chosen):
    packed = sum(r.flag(f"P{k}").astype(np.uint32) << k for k in range(7))
    r.set_word(to, packed & r.word(chosen) | r.word(rest) & ~r.word(chosen))


@instruction("R2P")
def _unpack_flags(r, mods, _, source, chosen):
    for k in range(7):
        if int(chosen, 16) >> k & 1:
            r.set_flag(f"P{k}", r.word(source) >> k & 1 == 1)


def _real_order(r, mods, a, b, joined):
    a, b = r.real(a), r.real(b)
    unordered = np.isnan(a) | np.isnan(b)
    holds = unordered if mods[0] == "NAN" else ~unordered
    if mods[0][:2] in _ORDERS:
        holds = np.where(unordered, mods[0].endswith("U"), _ORDERS[mods[0][:2]](a, b))
    return _JOINS[mods[-1]](holds, r.flag(joined))


@instruction("FSETP")
def _compare_reals(r, mods, to, _, *operands):
    r.set_flag(to, _real_order(r, mods, *operands))


@instruction("FSET")
def _compare_to_real(r, mods, to, *operands):
    r.set_real(to, _real_order(r, mods[1:], *operands))


def _round(r, mods, to, exact):
    result = exact.astype(np.float32)
    for mode, is_past, toward in (
        ("RM", result > exact, -np.inf),
        ("RP", result < exact, np.inf),
        ("RZ", abs(result) > abs(exact), 0),
    ):
        if mode in mods:
            result = np.where(is_past, np.nextafter(result, np.float32(toward)), result)
    r.set_real(to, np.fmin(np.fmax(result, 0), 1) if "SAT" in mods else result)


@instruction("FADD")
def _add_reals(r, mods, to, a, b):
    r.set_real(to, r.real(a) + r.real(b))


@instruction("FMUL")
def _multiply_reals(r, mods, to, a, b):
    r.set_real(to, r.real(a) * r.real(b))


@instruction("FFMA")
def _fuse(r, mods, to, a, b, c):
    _round(r, mods, to, r.real(a).astype(np.longdouble) * r.real(b) + r.real(c))


@instruction("DADD")
def _add_doubles(r, mods, to, a, b):
    r.set_real(to, r.real(a, np.float64) + r.real(b, np.float64), np.float64)


@instruction("FMNMX")
def _bound_reals(r, mods, to, a, b, smaller):
    least, most = (np.minimum, np.maximum) if "NAN" in mods else (np.fmin, np.fmax)
    a, b = r.real(a), r.real(b)
    r.set_real(to, np.where(r.flag(smaller), least(a, b), most(a, b)))


@instruction("MUFU")
def _special(r, mods, to, a):
    function = {"EX2": np.exp2, "RCP": np.reciprocal, "RSQ": lambda x: x**-0.5}[mods[0]]
    result = function(r.real(a).astype(np.float64))
    r.set_real(to, np.where(abs(result) < 2.0**-126, 0 * result, result))


@instruction("FCHK")
def _needs_careful_division(r, mods, to, a, b):
    sizes = abs(np.stack([r.real(a), r.real(b)]))
    r.set_flag(to, ~((sizes > 2.0**-60) & (sizes < 2.0**60)).all(0))


@instruction("HFMA2")
def _set_halves(r, mods, to, a, b, high, low):
    """The compiler's way to set a register on an idle unit."""
    assert a.endswith("RZ") and b == "RZ", "arithmetic on halves is not simulated"
    halves = [float(x.replace("QNAN", "nan")) for x in (low, high)]
    r.set_word(to, spread(np.array(halves, np.float16).view(np.uint32)[0]))


@instruction("HADD2")
def _widen_half(r, mods, to, _, a):
    r.set_real(to, (r.word(a) >> 16 * a.endswith("H1")).astype(np.uint16).view(np.float16))


def _narrow(value, kind):
    if kind == "F16":
        return value.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


@instruction("F2FP")
def _pack_halves(r, mods, to, high, low):
    r.set_word(to, _narrow(r.real(high), mods[0]) << 16 | _narrow(r.real(low), mods[0]))


@instruction("F2F")
def _convert(r, mods, to, a):
    types = {"F32": np.float32, "F64": np.float64}
    value = r.real(a, types[mods[1]])
    if mods[0] in types:
        return r.set_real(to, value, types[mods[0]])
    r.set_word(to, _narrow(value, mods[0]))


@instruction("F2I")
def _truncate(r, mods, to, a):
    value = np.nan_to_num(r.real(a, np.float64 if "F64" in mods else np.float32))
    if "S64" in mods or "U64" in mods:
        return r.set_long(to, value.astype(np.int64 if "S64" in mods else np.uint64))
    limits = np.iinfo(np.uint32 if "U32" in mods else np.int32)
    r.set_word(to, value.astype(np.float64).clip(limits.min, limits.max).astype(np.int64))


@instruction("I2F", "I2FP")
def _to_real(r, mods, to, a):
    wide = {"S64": np.int64, "U64": np.uint64}.get(mods[0])
    _round(r, mods, to, (r.long(a).view(wide) if wide else _integer(r, a, mods)).astype(float))
