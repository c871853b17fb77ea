"""Tensor-core instructions. Each adds its products exactly, then truncates the sum to float32."""

from __future__ import annotations

import re

import numpy as np

from emulator.memory import cells
from emulator.movement import retire, store_shared, swizzled
from emulator.program import RAW, Instruction, Threads, bits, handles
from emulator.scalar import decode, encode


@handles("ldmatrix", "stmatrix")
def move_matrices(t: Threads, i: Instruction) -> None:
    loading = i.name == "ldmatrix"
    names, where = i.operands if loading else i.operands[::-1]
    rows = cells(t.address(where, 32).reshape(-1, 4, 8)[:, : len(names)], 16).reshape(-1, len(names), 8, 8, 2)
    rows = rows.swapaxes(2, 3) if "trans" in i.suffixes else rows
    at = rows.reshape(-1, len(names), 32, 4).swapaxes(1, 2).reshape(t.count, -1)[t.on]
    if not loading:
        data = np.stack([t.raw(name, 32) for name in names], 1).view(np.uint8)
        return store_shared(t, at, data[t.on], t.warp_bit[t.on, None])
    data = np.zeros((t.count, 4 * len(names)), np.uint8)
    data[t.on] = t.shared.read(at, t.warp_bit[t.on, None])
    for name, column in zip(names, data.view(np.uint32).T, strict=True):
        t.put(name, column)


def _fragment(t: Threads, names: list[str], kind: str, row_blocks: int) -> np.ndarray:
    """Each warp's matrix. Four threads share a row of 8, and registers go down the blocks, then across."""
    raw = np.stack([t.raw(name, max(bits(kind), 32)) for name in names], 1).view(RAW[bits(kind)])
    values = decode(raw, kind).reshape(
        -1, 8, 4, len(names) // row_blocks, row_blocks, raw.shape[1] // len(names)
    )
    return values.transpose(0, 4, 1, 3, 2, 5).reshape(len(values), 8 * row_blocks, -1)


def _accumulate(t: Threads, targets: list[str], sources: list[str], product: np.ndarray, kind: str) -> None:
    warps, height, width = product.shape
    mine = (
        product.reshape(warps, height // 8, 8, width // 8, 4, 2)
        .transpose(3, 1, 5, 0, 2, 4)
        .reshape(-1, t.count)
    )
    if sources:
        mine = mine + decode(np.stack([t.raw(name, bits(kind)) for name in sources]), kind)
    for name, value in zip(targets, encode(mine, kind, toward_zero=True), strict=True):
        t.put(name, value)


def _shape(i: Instruction) -> tuple[int, ...]:
    return tuple(map(int, re.search(r"\.m(\d+)n(\d+)k(\d+)", i.text).groups()))


@handles("mma")
def warp_product(t: Threads, i: Instruction) -> None:
    targets, a, b, sources = i.operands
    product = _fragment(t, a, i.kinds[1], _shape(i)[0] // 8) @ _fragment(t, b, i.kinds[2], 1).swapaxes(1, 2)
    _accumulate(t, targets, sources, product, i.kinds[0])


def _described(t: Threads, name: str, lines: int, k: int, kind: str, transposed: bool) -> np.ndarray:
    """Each warpgroup's (lines, k) matrix in shared memory."""
    size, matrices = bits(kind) // 8, []
    line, along = np.arange(lines)[:, None], np.arange(k)
    for group, descriptor in enumerate(map(int, t.raw(name, 64)[::128])):
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        row = (16, 128, 64, 32)[descriptor >> 62]
        if transposed:
            leading, stride = (stride, leading) if row == 16 else (leading, stride)
            at = line * size % row + line * size // row * leading + along % 8 * row + along // 8 * stride
        else:
            at = line % 8 * row + line // 8 * stride + along * size % row + along * size // row * leading
        places = cells(swizzled(start + at, row), size)
        matrices.append(decode(t.shared.borrow(places).view(RAW[8 * size])[..., 0], kind))
        t.groups["product"][-1].append((places, 15 << 4 * group))
    return np.stack(matrices)


@handles("wgmma")
def warpgroup_product(t: Threads, i: Instruction) -> None:
    if "mma_async" not in i.suffixes:
        for places, warps in [] if "fence" in i.suffixes else retire(t, i, "product"):
            t.shared.give_back(places, warps)
        return
    (_, n, k), (targets, a, b, keep, sign_a, sign_b, *transposed) = _shape(i), i.operands
    flipped = [flag == "1" for flag in ["0", "0", *transposed][-2:]]
    if isinstance(a, list):
        left = _fragment(t, a, i.kinds[1], 2).reshape(-1, 64, k)
    else:
        left = _described(t, a, 64, k, i.kinds[1], flipped[0])
    product = left @ _described(t, b, n, k, i.kinds[2], flipped[1]).swapaxes(1, 2) * int(sign_a) * int(sign_b)
    _accumulate(t, targets, targets if t.raw(keep, 1)[0] else [], product.reshape(-1, 16, n), i.kinds[0])
