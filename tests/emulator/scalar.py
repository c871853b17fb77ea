"""Instructions that each thread runs on its own registers. Approximate ones are computed exactly."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from emulator.program import RAW, Instruction, Threads, bits, handles

SIGNED = {8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}
FLOATS = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
TINY = 2.0**-126


def decode(raw: np.ndarray, kind: str) -> np.ndarray:
    """Bits as numbers. Floats come as float64."""
    if kind == "bf16":
        return (raw.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if kind == "tf32":  # tensor cores drop the low bits
        return (raw & np.uint32(0xFFFFE000)).view(np.float32).astype(np.float64)
    if kind in FLOATS:
        return raw.view(FLOATS[kind]).astype(np.float64)
    return raw.view(SIGNED[bits(kind)]) if kind[0] == "s" else raw


def encode(value: np.ndarray, kind: str, toward_zero: bool = False) -> np.ndarray:
    if kind == "bf16":
        wide = encode(value, "f32", toward_zero)
        rounded = wide if toward_zero else wide + 0x7FFF + ((wide >> 16) & 1)
        return np.where(np.isnan(value), 0x7FFF, rounded >> 16).astype(np.uint16)
    if kind not in FLOATS:
        return value.astype((SIGNED if kind[0] == "s" else RAW)[bits(kind)])
    near = value.astype(FLOATS[kind])
    raw = near.view(RAW[bits(kind)])
    return raw - (np.abs(near) > np.abs(value)) if toward_zero else raw


def _flushed(value: np.ndarray, i: Instruction) -> np.ndarray:
    return np.where(np.abs(value) < TINY, value * 0, value) if "ftz" in i.suffixes else value


def _inputs(t: Threads, i: Instruction, operands: list[str], kind: str) -> list[np.ndarray]:
    """A pair of 16-bit floats comes as a last axis of two."""
    raw = [t.raw(operand, bits(kind)) for operand in operands]
    if kind.endswith("x2"):
        return [decode(np.ascontiguousarray(each).view(np.uint16).reshape(-1, 2), kind[:-2]) for each in raw]
    return [_flushed(decode(each, kind), i) for each in raw]


def _output(t: Threads, i: Instruction, value: np.ndarray, kind: str) -> None:
    value = _flushed(value, i) if "f" in kind else value
    value = np.maximum(value, 0) if "relu" in i.suffixes else value
    value = np.clip(np.nan_to_num(value), 0, 1) if "sat" in i.suffixes and "f" in kind else value
    if "satfinite" in i.suffixes:
        largest = {"bf16": 255 * 2.0**120, "f16": 65504.0}[kind.removesuffix("x2")]
        value = np.clip(value, -largest, largest)
    raw = encode(value, kind.removesuffix("x2"), "rz" in i.suffixes)
    t.put(i.operands[0], raw.view(np.uint32)[:, 0] if kind.endswith("x2") else raw)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


PLAIN = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": np.abs, "div": _divide,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sqrt": np.sqrt,
    "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a), "copysign": lambda a, b: np.copysign(b, a),
    "rem": np.fmod, "popc": np.bitwise_count,
}  # fmt: skip


@handles("addc", "subc", "madc")
def with_carry(t: Threads, i: Instruction) -> None:
    """A 32-bit step of longer arithmetic. A name that ends in c reads the carry, and `.cc` writes it."""
    if bits(i.kinds[0]) != 32 or (i.name.startswith("mad") and i.kinds[0] != "u32"):
        raise NotImplementedError
    *factors, b = (t.raw(each, 32).astype(np.uint64) for each in i.operands[1:])
    product = reduce(operator.mul, factors)
    a = (product >> 32 if "hi" in i.suffixes else product & 0xFFFFFFFF).astype(np.int64)
    b = b.astype(np.int64) + (t.carry if i.name.endswith("c") else 0)
    value = a - b if i.name.startswith("sub") else a + b
    if "cc" in i.suffixes:
        t.carry[t.on] = (value >> 32 != 0)[t.on]
    t.put(i.operands[0], value)


@handles("clz")
def leading_zeros(t: Threads, i: Instruction) -> None:
    width = bits(i.kinds[0])
    t.put(i.operands[0], np.array([width - int(each).bit_length() for each in t.raw(i.operands[1], width)]))


@handles(*PLAIN)
def plain(t: Threads, i: Instruction) -> None:
    if "cc" in i.suffixes:
        return with_carry(t, i)
    _output(t, i, PLAIN[i.name](*_inputs(t, i, i.operands[1:], i.kinds[0])), i.kinds[0])


def _halves(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two floats of 26 bits that add up to a float64 (Veltkamp's split)."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _float64_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """NumPy has none. The rounding errors of the product and of the sum are found exactly, and put back."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    total = product + c
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    sum_error = (product - (total - (total - product))) + (c - (total - product))
    error = product_error + sum_error
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


@handles("mul", "mad", "fma")
def multiply(t: Threads, i: Instruction) -> None:
    if "cc" in i.suffixes:
        return with_carry(t, i)
    kind = i.kinds[0]
    a, b = _inputs(t, i, i.operands[1:3], kind)
    if "wide" in i.suffixes:
        kind = f"{kind[0]}{2 * bits(kind)}"
        a, b = encode(a, kind), encode(b, kind)
    if "hi" in i.suffixes:
        value = ((a.astype(object) * b.astype(object)) >> bits(kind)).astype(a.dtype)
    elif (i.name, kind) == ("fma", "f64"):
        return _output(t, i, _float64_fma(a, b, *_inputs(t, i, i.operands[3:], kind)), kind)
    else:
        value = a * b
    value = reduce(operator.add, _inputs(t, i, i.operands[3:], kind), value)
    if "rm" in i.suffixes:  # libdevice's exponential rounds down
        near = value.astype(FLOATS[kind])
        value = np.where(near > value, np.nextafter(near, -np.inf), near)
    _output(t, i, value, kind)


@handles("min", "max")
def extreme(t: Threads, i: Instruction) -> None:
    values = _inputs(t, i, i.operands[1:], i.kinds[0])
    choose = getattr(np, f"{i.name}imum" if "NaN" in i.suffixes else f"f{i.name}")
    if "xorsign" in i.suffixes:
        a, b = values
        value = choose(np.abs(a), np.abs(b)) * np.where(np.signbit(a) ^ np.signbit(b), -1, 1)
    else:
        value = reduce(choose, values)
    _output(t, i, value, i.kinds[0])


@handles("shl", "shr")
def shift(t: Threads, i: Instruction) -> None:
    (value,) = _inputs(t, i, i.operands[1:2], i.kinds[0])
    amount = np.minimum(t.raw(i.operands[2], 32), 64).astype(value.dtype)
    t.put(i.operands[0], value << amount if i.name == "shl" else value >> amount)


@handles("shf")
def funnel_shift(t: Threads, i: Instruction) -> None:
    low, high, amount = (t.raw(each, 32).astype(np.uint64) for each in i.operands[1:])
    amount, both = amount & 31 if "wrap" in i.suffixes else np.minimum(amount, 32), high << 32 | low
    t.put(i.operands[0], (both << amount) >> 32 if "l" in i.suffixes else both >> amount)


@handles("bfe")
def bit_field(t: Threads, i: Instruction) -> None:
    (value,), width = _inputs(t, i, i.operands[1:2], i.kinds[0]), bits(i.kinds[0])
    start, length = (t.raw(each, 32).astype(value.dtype) for each in i.operands[2:])
    length = np.minimum(length, width - start)
    t.put(i.operands[0], (value << (width - start - length)) >> (width - length))


@handles("prmt")
def permute(t: Threads, i: Instruction) -> None:
    low, high, choice = (t.raw(each, 32).astype(np.uint64) for each in i.operands[1:])
    result = np.zeros_like(low)
    for at in range(4):
        byte = ((high << 32 | low) >> 8 * (choice >> 4 * at & 7)) & 255
        result |= np.where(choice >> 4 * at & 8, (byte >> 7) * 255, byte) << 8 * at
    t.put(i.operands[0], result)


@handles("lop3")
def logic(t: Threads, i: Instruction) -> None:
    a, b, c = (t.raw(each, 32) for each in i.operands[1:4])
    rows = [row for row in range(8) if int(i.operands[4], 0) >> row & 1]
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
    t.put(i.operands[0], reduce(operator.or_, terms))


@handles("setp")
def compare(t: Threads, i: Instruction) -> None:
    a, b = _inputs(t, i, i.operands[1:3], i.kinds[0])
    test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(i.suffixes[0], i.suffixes[0])
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        result = unordered if test == "nan" else ~unordered
    else:
        result = np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
    for name, column in zip(
        i.operands[0].split("|"), result.T if result.ndim == 2 else (result, ~result), strict=False
    ):
        t.put(name, PLAIN[i.suffixes[1]](column, t.raw(i.operands[3], 1)) if i.operands[3:] else column)


@handles("selp")
def select(t: Threads, i: Instruction) -> None:
    a, b = (t.raw(each, bits(i.kinds[0])) for each in i.operands[1:3])
    t.put(i.operands[0], np.where(t.raw(i.operands[3], 1), a, b))


@handles("mov", "cvta")
def move(t: Threads, i: Instruction) -> None:
    (target, source), width = i.operands, bits(i.kinds[0])
    if isinstance(source, list):
        value = np.stack([t.raw(each, width // len(source)) for each in source], 1).view(RAW[width])[:, 0]
    else:
        value = t.raw(source, width)
    if not isinstance(target, list):
        return t.put(target, value)
    parts = np.ascontiguousarray(value).view(RAW[width // len(target)]).reshape(t.count, -1)
    for name, part in zip(target, parts.T, strict=True):
        t.put(name, part)


@handles("cvt")
def convert(t: Threads, i: Instruction) -> None:
    to, source = i.kinds
    if to == "tf32":
        return t.put(i.operands[0], (t.raw(i.operands[1], 32) + 0x1000) & np.uint32(0xFFFFE000))
    values = _inputs(t, i, i.operands[1:], source)
    value = np.stack(values[::-1], 1) if to.endswith("x2") else values[0]
    for suffix, function in (("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)):
        value = function(value) if suffix in i.suffixes else value
    if "f" in source and "f" not in to:
        limits = np.iinfo(encode(value, to).dtype)
        value = np.clip(np.nan_to_num(value), limits.min, limits.max)
    _output(t, i, value.astype(np.float64) if "f" in to else value, to)
