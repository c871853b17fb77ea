"""Which chains run their backward pass on chip."""

from __future__ import annotations

import functools
from itertools import pairwise
from typing import NamedTuple

from fusedlinear.network.chain import Chain
from fusedlinear.planning.plans import SMALLEST_K, BackwardPlan, operand_bytes
from fusedlinear.planning.problem import BYTES, Device, power_of_two
from fusedlinear.planning.resources import ADDRESS_REGISTERS, has_warpgroups
from fusedlinear.planning.tiling import WARP_ROWS

WIDEST = 128  # every layer is one tile
MOST_LAYERS = 8
MOST_LAUNCHES = 3  # each recomputes the forward pass
MOST_REGISTERS = 250  # by the estimate, of the 255 that a thread can have
DERIVATIVE_REGISTERS = 16  # for a derivative that computes its activation again
ROWS_PER_THREAD = WARP_ROWS / 32  # so many elements of each column of a tile lie in one thread


class Shape(NamedTuple):
    """Of a layer's weight, with its padding."""

    inputs: int
    outputs: int


def padded_width(width: int) -> int:
    return max(SMALLEST_K, power_of_two(width))


def _registers_beside_gradients(chain: Chain, shapes: list[Shape], dtype: str, device: Device) -> float:
    """A thread keeps each layer's input, what its derivative reads, and the widest layer's working tiles."""
    sums = [
        shape.outputs
        for shape, each in zip(shapes, chain.activations, strict=True)
        if each.kind.saves == "sum"
    ]
    kept = (sum(shape.outputs for shape in shapes) + sum(sums)) * ROWS_PER_THREAD * BYTES[dtype] / 4
    operand = operand_bytes("split" if dtype == "float32" else "native", dtype) / 4
    widest = max(map(max, shapes))
    accumulators = 2 if dtype == "float32" else 1  # split arithmetic has a second one
    working = widest * ROWS_PER_THREAD * (accumulators + operand)
    # Without warpgroups, a warp takes each weight into its registers, and the compiler keeps some there.
    weights = 0 if has_warpgroups(device) else sum(k * n for k, n in shapes) * operand / 32
    return ADDRESS_REGISTERS + kept + working + weights + (DERIVATIVE_REGISTERS if sums else 0)


@functools.lru_cache(maxsize=4096)
def backward_plan(chain: Chain, widths: tuple[int, ...], dtype: str, device: Device) -> BackwardPlan | None:
    """How to run all of a chain's backward pass on chip, or None if registers are unlikely to hold it.

    The compiled kernel has the last word: if it spills, the chain is differentiated in halves.
    """
    if chain.gated or chain.depth > MOST_LAYERS or dtype == "float64" or max(widths) > WIDEST:
        return None
    shapes = [Shape(*pair) for pair in pairwise(map(padded_width, widths))]
    # Twice the warps halve each thread's share of the gradients, but a narrow weight has no work for them.
    warps = 8 if max(map(max, shapes)) > 32 and dtype != "float32" and has_warpgroups(device) else 4
    room = MOST_REGISTERS - _registers_beside_gradients(chain, shapes, dtype, device)

    launches: list[list[int]] = []
    free = 0.0
    for at, shape in enumerate(shapes):
        # A gradient too small to spread over all warps is replicated, so 8 registers is the least.
        needed = max(shape.inputs * shape.outputs / (32 * warps), 8)
        if dtype == "float32":  # the bfloat16 pieces of split operands take registers too
            needed = max(needed, 24) * 1.25
        if needed > room:
            return None
        if needed > free:
            launches.append([])
            free = room
        launches[-1].append(at)
        free -= needed
    if len(launches) > MOST_LAUNCHES:
        return None
    return BackwardPlan(WARP_ROWS * warps, warps, tuple(map(tuple, launches)))


@functools.lru_cache(maxsize=4096)
def training_cut(
    chain: Chain, widths: tuple[int, ...], dtype: str, device: Device, may_keep_x: bool
) -> list[tuple[int, int]]:
    """(start, stop) of each autograd node: chains whose backward pass runs on chip, and single layers.

    Such a chain keeps its input, which torch does only for a first weight that needs a gradient.
    """
    cut, start = [], 0
    while start < chain.depth:
        stop = start + 1
        while (start or may_keep_x) and stop < chain.depth:
            longer, _ = chain.section(start, stop + 1)
            if backward_plan(longer, widths[start : stop + 2], dtype, device) is None:
                break
            stop += 1
        cut.append((start, stop))
        start = stop
    return cut
