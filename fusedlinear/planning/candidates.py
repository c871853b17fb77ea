"""The steps that can serve a problem. Their limits come from reading compiled code for spills."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusedlinear.planning.costs import (
    WARPGROUP_ROWS,
    has_warpgroups,
    loads_wide,
    padded_shapes,
    shared_bytes,
    split_pays,
)
from fusedlinear.planning.plans import MOST_SCRATCH_BYTES, SMALLEST_K, ChainStep, LayerStep
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Device, Problem, cdiv, power_of_two

FEW_ROWS = 32  # up to here a layer is bound by reading its weight
VECTOR_ROWS = 4  # up to here float32 rows are cheaper one at a time than padded to a tensor-core tile
SPLIT_K_FROM = 2048  # at smaller K the second launch costs more than idle multiprocessors
MOST_TMA_ROWS = 2**30  # coordinates have 32 bits
TMA_FROM = 2**26  # multiply-adds; below this, building descriptors takes longer than the layer

WIDEST_HIDDEN = 256
WIDEST_SPLIT_HIDDEN = 128  # three pieces of a wider state do not fit in registers
WIDEST_STREAM = 8192  # keeps the self-check's inputs small
MOST_BLOCKS = 128  # tile products in one kernel; compile time grows faster than their number
MOST_LAYERS = 16
MOST_VECTOR_ROWS = 1024  # each row reads all of the weights


def _tma_fits(problem: Problem) -> bool:
    weights = [layer.weight for layer in problem.layers]
    return problem.x.lines_aligned(1) and (
        all(weight.lines_aligned(1) for weight in weights)
        or all(weight.lines_aligned(0) and not weight.lines_aligned(1) for weight in weights)
    )


def _layer_shapes(problem: Problem, device: Device, thorough: bool) -> Iterator[LayerStep]:
    """Tiles for one weight of any size. They are few, because each is a compile."""
    rows, layer = problem.rows, problem.layers[0]
    k, n = layer.inputs, layer.outputs
    tma = device.capability >= 90 and n * BYTES[problem.dtype] % ALIGNMENT == 0 and n >= 64
    tma &= rows <= MOST_TMA_ROWS and rows * k * n >= TMA_FROM and not device.emulates_tma
    short = 16 if rows <= 16 else 32

    if problem.dtype == "float64":
        # Elsewhere Triton's float64 product spills or does not compile.
        tiled = device.capability in (80, 90) and rows > VECTOR_ROWS
        yield LayerStep(32, 32, 16, 4, 3) if tiled else LayerStep(1, 8, 128, 4, 1, "vector")
    elif problem.dtype == "float32":
        arithmetic = "tf32" if problem.tf32 else "split" if split_pays(device) else None
        if rows <= VECTOR_ROWS:
            yield LayerStep(1, 8, 256, 4, 1, "vector")
        elif rows <= FEW_ROWS or arithmetic:
            # Short tiles convert their operands as they go: they never use the instruction that old
            # Hopper assemblers get wrong when its left operand is in registers.
            yield LayerStep(short, 32, 64 if arithmetic and short == 16 else 32, 4, 4, arithmetic or "native")
        if rows > FEW_ROWS:
            yield LayerStep(64, 64, 16, 4, 3)
            if arithmetic:
                yield LayerStep(64, 64, 32, 4, 4, arithmetic, staged=True)
                large = tma and has_warpgroups(device)
                # On B200 each of the six products takes tensor memory of its own.
                width = 128 if large and device.capability == 90 else 64
                yield LayerStep(128, width, 32, 8, 4, arithmetic, tma=large, staged=True)
    else:
        wide = loads_wide(problem.x, k) and all(loads_wide(each.weight, k) for each in problem.layers)
        # Narrow tiles make enough programs for every multiprocessor, but cut a transposed weight too fine.
        narrow = short == 16 and cdiv(n, 32) < device.multiprocessors and layer.weight.strides[1] == 1
        yield LayerStep(short, 16 if narrow else 32, 256 if wide else 64, 2 if narrow else 4, 4)
        if rows > FEW_ROWS:
            # Without wide loads every element takes a register on its way to shared memory.
            yield LayerStep(64, 64, 64 if wide else 32, 4, 4)
            if tma and _tma_fits(problem):
                yield LayerStep(128, 128, 64, 4 if has_warpgroups(device) else 8, 3, tma=True)
                if has_warpgroups(device):
                    yield LayerStep(128, 256, 64, 8, 4, tma=True)
            else:
                yield LayerStep(128, 128, 64 if wide else 32, 8, 3)
                if thorough and tma:  # a launch that aligns odd widths first
                    yield LayerStep(
                        128, 256 if has_warpgroups(device) else 128, 64, 8, 4, tma=True, staged=True
                    )


def layer_steps(problem: Problem, device: Device, thorough: bool = False) -> list[LayerStep]:
    """The steps for a single layer. `thorough` adds those that only timing should choose."""
    problem = problem.after_cast()
    k, n = problem.layers[0].inputs, problem.layers[0].outputs
    steps = []
    for step in _layer_shapes(problem, device, thorough):
        least = 1 if step.arithmetic == "vector" else SMALLEST_K
        width = step.n // 2 if problem.gated and step.n > 32 else step.n  # a gated layer holds two products
        step = replace(
            step, n=min(width, max(least, power_of_two(n))), k=min(step.k, max(least, power_of_two(k)))
        )
        while shared_bytes(problem, step, device) > device.shared_bytes:
            shallower = step.stages > 3 or step.k <= SMALLEST_K
            step = replace(step, stages=step.stages - 1) if shallower else replace(step, k=step.k // 2)
        steps.append(step)

        tiles = cdiv(problem.rows, step.m) * cdiv(n, step.n)
        if (problem.rows <= FEW_ROWS or thorough) and not step.tma and k >= SPLIT_K_FROM:
            splits = min(2 * device.multiprocessors // tiles, k // (2 * step.k))
            if splits > 1:
                steps.append(replace(step, splits=splits))
        if thorough and step.stages > 1:
            for other in (replace(step, stages=step.stages + more) for more in (-1, 1)):
                if other.stages > 1 and shared_bytes(problem, other, device) <= device.shared_bytes:
                    steps.append(other)
    # With tens of thousands of inputs, even the least pass of a staged step takes too much.
    return [step for step in steps if step.scratch_bytes(problem) <= MOST_SCRATCH_BYTES]


def chain_arithmetic(problem: Problem) -> str:
    return "tf32" if problem.tf32 else "split" if problem.dtype == "float32" else "native"


def _can_reside(problem: Problem, arithmetic: str) -> bool:
    """Whether registers have room for the next tile of x beside the hidden state."""
    widths = [layer.outputs for layer in problem.layers]
    if arithmetic != "native":
        return max(widths) <= 32 or (max(widths) <= 64 and problem.depth <= 4)
    wide = [width > 128 for width in widths]
    return problem.depth == 1 or not any(wide) or (sum(wide) == 1 and problem.layers[0].inputs <= 64)


def _chain_shapes(problem: Problem, device: Device) -> Iterator[ChainStep]:
    depth, inputs = problem.depth, problem.layers[0].inputs
    widest = max(layer.outputs for layer in problem.layers)
    arithmetic = chain_arithmetic(problem)
    if problem.dtype == "float32" and problem.rows <= MOST_VECTOR_ROWS:
        step = ChainStep(depth, 1, 32, 8 if widest > 32 else 4, "vector", streamed=inputs > WIDEST_HIDDEN)
        yield step if _blocks(problem, step) <= MOST_BLOCKS else replace(step, chunk=64)
    holdable = inputs <= (128 if arithmetic == "native" else 64)
    if arithmetic != "native" and widest > WIDEST_SPLIT_HIDDEN:
        return

    # A warp must have rows of its own: Triton spreads a chained product's warps over rows alone.
    chunk = 128 if arithmetic == "native" and 64 < widest <= 128 and has_warpgroups(device) else 64
    crowded = not holdable or (32 < widest <= 64 and depth == 4)
    if arithmetic == "split" and crowded and not has_warpgroups(device):
        chunk = 32  # fewer of the weights' pieces at a time
    for rows, warps in ((WARPGROUP_ROWS, 4), (2 * WARPGROUP_ROWS, 8)):
        if holdable:
            if _can_reside(problem, arithmetic):
                yield ChainStep(depth, rows, chunk, warps, arithmetic, resident=True)
            if widest <= 128 or warps == 8:
                yield ChainStep(depth, rows, chunk, warps, arithmetic)
        elif widest <= 128 or warps == 8:
            # Casting x would put a pipelined product's left operand in registers (see above).
            for stages in (3, 2, 1) if problem.x.dtype == problem.dtype else (1,):
                yield ChainStep(depth, rows, min(chunk, 64), warps, arithmetic, streamed=True, stages=stages)
    if holdable and widest <= 32 and arithmetic == "native":  # taller tiles keep enough bytes in flight
        yield ChainStep(depth, 2 * WARPGROUP_ROWS, chunk, 4, resident=True)


def _blocks(problem: Problem, step: ChainStep) -> int:
    counts = [
        (1 if step.streamed and at == 0 else len(step.chunks(layer.inputs))) * len(step.chunks(layer.outputs))
        for at, layer in enumerate(problem.layers)
    ]
    return sum(counts) * (4 if step.arithmetic == "split" else 1)  # six products, but they share layouts


def _has_room(problem: Problem, step: ChainStep, device: Device) -> bool:
    """Whether registers and tensor memory hold a float32 chain's tensor-core operands."""
    if step.arithmetic in ("native", "vector") or step.resident:
        return True
    if has_warpgroups(device):
        six_wide_sums = step.streamed and step.arithmetic == "split" and problem.layers[0].outputs > 64
        return not (six_wide_sums and device.hoards_tensor_memory)
    # Without warpgroups the weights pass through registers, and more than these spill by the kilobyte.
    weights = sum(k * n for k, n in padded_shapes(step, problem)[step.streamed :])
    return weights <= 80 * 64 if step.streamed else weights <= 96 * 64 and problem.depth <= 2


def chain_steps(problem: Problem, device: Device) -> list[ChainStep]:
    """The steps that take all of the problem's layers in one launch."""
    if problem.gated or problem.keep_sums or problem.dtype == "float64" or problem.depth > MOST_LAYERS:
        return []
    if (
        max(layer.outputs for layer in problem.layers) > WIDEST_HIDDEN
        or problem.layers[0].inputs > WIDEST_STREAM
    ):
        return []
    steps = [
        step
        for step in _chain_shapes(problem, device)
        if _blocks(problem, step) <= MOST_BLOCKS
        and _has_room(problem, step, device)
        and shared_bytes(problem, step, device) <= device.shared_bytes
    ]
    if problem.depth == 1 and problem.layers[0].activation.kind.elementwise and not problem.needs_cast:
        # A single layer gains only from weights that stay on chip over many tiles.
        return [step for step in steps if step.resident and problem.rows >= 128 * device.multiprocessors]
    # Of streams that differ only in their pipeline, the deepest.
    return [step for step in steps if replace(step, stages=step.stages + 1) not in steps]
