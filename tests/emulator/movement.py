"""Loads, stores, calls, shuffles, barriers and asynchronous copies."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

import numpy as np

from emulator.memory import Fault, cells
from emulator.program import RAW, Instruction, Threads, bits, handles
from emulator.scalar import decode

TENSOR_MAP = struct.Struct("<8Q")  # as null_libcuda.c fills it
TMA_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 8: 8, 9: 2, 11: 4}  # by CUtensorMapDataType


def _names(operand: str | list[str]) -> list[str]:
    return operand if isinstance(operand, list) else [operand]


def _locate(t: Threads, i: Instruction, operand: str, size: int) -> tuple[str, np.ndarray]:
    """The memory that a load or a store means, and the bytes of each running thread in it."""
    space = next((each for each in ("shared", "local", "global") if f".{each}" in i.text), None)
    at = cells(t.address(operand, 32 if space in ("shared", "local") else 64)[t.on], size)
    return space or ("local" if t.local.holds(at) else "global"), at


def swizzled(at: np.ndarray, row_bytes: int) -> np.ndarray:
    return at ^ (((at >> 7) & (row_bytes // 16 - 1)) << 4)


def store_shared(t: Threads, at: np.ndarray, data: np.ndarray, warps: np.ndarray) -> None:
    t.shared.write(at, data, warps)
    t.shared.unfenced[at] = True


def retire(t: Threads, i: Instruction, kind: str) -> list:
    """Commit a group of asynchronous work, or wait: the work that has then finished."""
    groups = t.groups[kind]
    if "commit_group" in i.suffixes:
        groups.append([])
        return []
    count = len(groups) if "wait_all" in i.suffixes else max(len(groups) - 1 - int(i.operands[0], 0), 0)
    t.groups[kind] = groups[count:] or [[]]
    return [work for group in groups[:count] for work in group]


@handles("ld")
def load(t: Threads, i: Instruction) -> None:
    names, width = _names(i.operands[0]), bits(i.kinds[0])
    size = len(names) * width // 8
    data = np.zeros((t.count, size), np.uint8)
    if ".param" in i.text:
        name, _, offset = i.operands[1][1:-1].partition("+")
        if name not in t.arguments:  # a called function's argument or result
            return t.put(names[0], t.registers[name])
        data[:] = np.frombuffer(t.arguments[name], np.uint8, size, int(offset or "0"))
    else:
        space, at = _locate(t, i, i.operands[1], size)
        if space == "shared":
            data[t.on] = t.shared.read(at, t.warp_bit[t.on, None])
        elif space == "local":
            data[t.on] = t.local.read(t.tid[t.on], at)
        else:
            data[t.on] = t.memory.read(at)
    for name, column in zip(names, data.view(RAW[width]).T, strict=True):
        t.put(name, decode(column, i.kinds[0]) if i.kinds[0][0] == "s" else column)


@handles("st")
def store(t: Threads, i: Instruction) -> None:
    if ".param" in i.text:
        return t.put(i.operands[0][1:-1].removesuffix("+0"), t.raw(i.operands[1], bits(i.kinds[0])))
    data = np.stack([t.raw(name, bits(i.kinds[0])) for name in _names(i.operands[1])], 1).view(np.uint8)[t.on]
    space, at = _locate(t, i, i.operands[0], data.shape[1])
    if space == "shared":
        store_shared(t, at, data, t.warp_bit[t.on, None])
    elif space == "local":
        t.local.write(t.tid[t.on], at, data)
    else:
        t.memory.write(at, data)


@handles("call")
def call(t: Threads, i: Instruction) -> None:
    (result,), name, arguments = i.operands
    t.put(result, t.call(name, arguments))


@handles("shfl")
def shuffle(t: Threads, i: Instruction) -> None:
    value, other = t.raw(i.operands[1], 32), t.raw(i.operands[2], 32).astype(np.int64) & 31
    lane = {"bfly": t.lane ^ other, "idx": other, "up": t.lane - other, "down": t.lane + other}[i.suffixes[1]]
    t.put(i.operands[0], value[t.tid - t.lane + np.where((lane >= 0) & (lane < 32), lane, t.lane)])


@handles("elect")
def elect(t: Threads, i: Instruction) -> None:
    leader, chosen = i.operands[0].split("|")
    t.put(leader, t.lane * 0)
    t.put(chosen, t.lane == 0)


@handles("bar", "barrier")
def barrier(t: Threads, i: Instruction) -> None:
    if "warp" not in i.suffixes:
        if t.active is not None:
            raise Fault("a barrier that only some threads reach")
        t.shared.barrier()


@handles("fence")
def fence(t: Threads, i: Instruction) -> None:
    if "async" in i.suffixes:
        t.shared.unfenced[:] = False


@handles("prefetch", "griddepcontrol", "createpolicy")
def hint(t: Threads, i: Instruction) -> None:
    """Changes no result."""


@dataclass
class Mbarrier:
    count: int
    missing: int  # arrivals
    bytes: int = 0
    phase: int = 0
    copies: list[tuple[int, np.ndarray]] = field(default_factory=list)  # each with its phase

    def update(self, arrivals: int, size: int) -> None:
        self.missing, self.bytes = self.missing - arrivals, self.bytes + size
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase + 1


@handles("mbarrier")
def mbarrier(t: Threads, i: Instruction) -> None:
    where = next(each for each in i.operands if each[0] == "[")
    places = t.address(where, 32)[t.on]
    place, number = int(places[0]), 0 if i.operands[-1] == where else int(t.raw(i.operands[-1], 32)[t.on][0])
    if "init" in i.suffixes:
        t.barriers[place] = Mbarrier(number, number)
    elif "inval" in i.suffixes:
        del t.barriers[place]
    elif "arrive" in i.suffixes:
        t.barriers[place].update(len(places), len(places) * number * ("expect_tx" in i.suffixes))
    else:
        state = t.barriers[place]
        if "parity" not in i.suffixes or state.phase % 2 == number % 2:
            raise Fault("a wait that nothing would end")
        while state.copies and state.copies[0][0] < state.phase:
            t.shared.landing[state.copies.pop(0)[1]] = False
        t.put(i.operands[0], t.lane >= 0)


def _box(t: Threads, operand: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """A 2-D TMA box: its global addresses, which of them the matrix holds, their offsets, the swizzle."""
    name, *corner = operand[1:-1].replace("{", "").replace("}", "").split(",")
    described = list(t.arguments.values())[int(t.raw(name, 64)[t.on][0])]
    base, dtype, columns, rows, stride, width, height, swizzle = TENSOR_MAP.unpack_from(described)
    left, top = (int(decode(t.raw(each, 32), "s32")[t.on][0]) for each in corner)
    size = TMA_BYTES[dtype]
    down, across = top + np.arange(height)[:, None], left * size + np.arange(width * size)
    inside = (down >= 0) & (down < rows) & (across >= 0) & (across < columns * size)
    return base + down * stride + across, inside, np.arange(inside.size).reshape(inside.shape), 16 << swizzle


def _tensor_copy(t: Threads, i: Instruction) -> None:
    storing, warp = "bulk_group" in i.suffixes, int(t.warp_bit[t.on][0])
    at, inside, offsets, row_bytes = _box(t, i.operands[not storing])
    start = int(t.address(i.operands[storing], 32)[t.on][0])
    if start % 128:
        raise Fault("a TMA box that is not 128-byte aligned in shared memory")
    places = swizzled(start + offsets, row_bytes)
    if storing:
        t.memory.write(at[inside][:, None], t.shared.borrow(places)[inside][:, None])
        t.groups["bulk"][-1].append((places, warp))
        return
    data = np.zeros(at.shape, np.uint8)
    data[inside] = t.memory.read(at[inside][:, None])[:, 0]
    t.shared.write(places, data, warp)
    t.shared.writers[places], t.shared.unfenced[places], t.shared.landing[places] = 0, False, True
    state = t.barriers[int(t.address(i.operands[2], 32)[t.on][0])]
    state.copies.append((state.phase, places))
    state.update(0, -places.size)


@handles("cp")
def copy(t: Threads, i: Instruction) -> None:
    if "tensor" in i.suffixes:
        for thread in t.tid[t.on]:
            t.active = t.tid == thread
            _tensor_copy(t, i)
    elif "bulk" in i.suffixes:
        for places, warp in retire(t, i, "bulk"):
            t.shared.give_back(places, warp)
    elif "global" in i.suffixes:
        size, warps = int(i.operands[2], 0), t.warp_bit[t.on, None]
        wanted = np.arange(size) < t.raw(i.operands[-1], 32)[t.on, None]
        source, data = t.address(i.operands[1])[t.on], np.zeros(wanted.shape, np.uint8)
        data[wanted] = t.memory.read(cells(source * wanted[:, 0], size)[wanted][:, None])[:, 0]
        places = cells(t.address(i.operands[0], 32)[t.on], size)
        t.shared.write(places, data, warps)
        t.shared.unfenced[places], t.shared.landing[places] = False, True
        t.groups["copy"][-1].append((places, warps))
    else:
        for places, warps in retire(t, i, "copy"):
            t.shared.landing[places] = False
            np.bitwise_or.at(t.shared.writers, places, warps)
