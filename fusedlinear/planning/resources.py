"""Estimates of the registers and the shared memory that a step needs.

They only order the candidates. The compiled kernel has the last word: see `planner.plan`.
"""

from __future__ import annotations

import functools

from fusedlinear.planning.plans import ChainStep, LayerStep, operand_bytes
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Device, Layout, Problem, Product
from fusedlinear.planning.tiling import Tiling, tiles_of

WARPGROUP_ROWS = 64  # below this, Hopper and later fall back to their slower tensor-core instruction
WARP_ROWS = 16  # of a tensor-core operand, which every warp that shares those rows holds in full
BARRIER_BYTES = 512
ADDRESS_REGISTERS = 24

tiling = functools.lru_cache(maxsize=1024)(Tiling)


def has_warpgroups(device: Device) -> bool:
    """Whether tensor cores read their operands straight from shared memory."""
    return device.capability // 10 in (9, 10)


def loads_wide(layout: Layout, width: int) -> bool:
    """Whether a matrix with rows `width` long is read in 16-byte pieces."""
    if layout.strides == (width, 1):
        return layout.lines_aligned(1)
    return layout.aligned and 1 in layout.strides and max(layout.strides) % ALIGNMENT == 0


def padded(width: int, step: ChainStep) -> int:
    return sum(tile.size for tile in tiles_of(0, width, step))


def held_inputs(product: Product, layout: Tiling) -> int:
    """The padded columns of a product's operand that no loop supplies."""
    return sum(tile.size for tile in layout.reads[product.value].tiles)


def _buffers(stages: int, rows: int, device: Device) -> int:
    return stages if has_warpgroups(device) and rows >= WARPGROUP_ROWS else max(stages - 1, 1)


def _layer_bytes(problem: Problem, step: LayerStep, device: Device) -> int:
    size, operand = BYTES[problem.dtype], operand_bytes(step.arithmetic, problem.dtype)
    elements = (step.m + step.n * len(problem.products)) * step.k
    buffers = _buffers(step.stages, step.m, device)
    if device.capability // 10 == 10 and step.staged and step.arithmetic == "split":
        buffers += 3  # Blackwell's pipeline grows with each product that waits for another
    total = buffers * elements * (operand if step.staged else size)
    if not step.staged and (step.arithmetic != "native" or problem.has_prologue):
        total += elements * operand
    if step.tma:
        total += step.m * step.n // 2 * max(BYTES[problem.dtypes[at]] for at in problem.network.outputs)
    return total


def _chain_bytes(problem: Problem, step: ChainStep, device: Device) -> int:
    layout, operand = tiling(problem, step), operand_bytes(step.arithmetic, problem.dtype)
    products, tensors = problem.products, problem.network.tensors
    output = step.rows * max(
        min(step.chunk, padded(problem.widths[at], step)) * BYTES[problem.dtypes[at]]
        for at in problem.network.outputs
    )
    loaded = sum(step.rows * held_inputs(each, layout) * operand for each in products if each.read < tensors)
    if step.resident:
        return (
            sum(held_inputs(each, layout) * padded(each.outputs, step) for each in products) * operand
            + loaded
            + output
        )

    most = loaded + output
    by_value = {each.value: each for each in products}
    for product in products:
        if product.value not in layout.in_loops:
            slab = held_inputs(product, layout) * min(padded(product.outputs, step), step.chunk) * operand
            most = max(most, slab + (loaded if product.read < tensors else 0))
        for run in layout.reads[product.value].loops:
            inner = sum(held_inputs(by_value[origin], layout) for origin in run.origins)
            elements = step.streamed * ((inner or step.rows) + padded(product.outputs, step))
            size = BYTES[problem.layouts[product.weight].dtype]
            is_converted = step.arithmetic != "native" or size != BYTES[problem.dtype]
            turn = elements * (
                _buffers(step.stages, step.rows, device) * size + (operand if is_converted else 0)
            )
            most = max(most, turn + (step.rows * inner * operand if has_warpgroups(device) else 0))
    return most


def shared_bytes(problem: Problem, step: LayerStep | ChainStep, device: Device) -> int:
    """Of one program."""
    if step.arithmetic in ("vector", "scalar") or not problem.products:
        return 16384
    estimate = _layer_bytes if isinstance(step, LayerStep) else _chain_bytes
    return estimate(problem, step, device) + BARRIER_BYTES  # type: ignore[arg-type]


def _waiting_bytes(problem: Problem, step: ChainStep, product: Product) -> int:
    """Of a row's values that were made before a product and are read after it."""
    network, layout = problem.network, tiling(problem, step)
    return sum(
        padded(problem.widths[value], step) * BYTES[problem.dtypes[value]]
        for value, _ in network.numbered()
        if value < product.value < max(network.readers[value], default=0)
        and value != product.read
        and not layout.is_streamed(value)
    )


def registers(problem: Problem, step: ChainStep, device: Device) -> int:
    """Of one thread, at the product that needs the most."""
    threads, layout = 32 * step.warps, tiling(problem, step)
    share = step.rows / threads  # of a column's elements
    if step.arithmetic == "vector" or not problem.products:
        return int(2 * max(problem.widths) / threads) + ADDRESS_REGISTERS
    if step.arithmetic == "scalar":
        return int(share * max(each.inputs + each.outputs for each in problem.products)) + ADDRESS_REGISTERS

    operand = operand_bytes(step.arithmetic, problem.dtype) / 4 * max(share, WARP_ROWS / 32)
    state = BYTES[problem.dtype] / 4 * share
    from_shared = has_warpgroups(device) and step.rows >= WARPGROUP_ROWS
    by_value, most = {each.value: each for each in problem.products}, 0.0
    for product in problem.products:
        if product.value in layout.in_loops:
            continue
        inputs, outputs = held_inputs(product, layout), padded(product.outputs, step)
        tile = min(outputs, step.chunk)
        needed = _waiting_bytes(problem, step, product) / 4 * share + (
            tile * share if step.arithmetic == "split" else 0
        )
        if loops := layout.reads[product.value].loops:
            inner = max(sum(held_inputs(by_value[origin], layout) for origin in run.origins) for run in loops)
            needed += outputs * share + (step.streamed * (share + operand) if inner else 0)
            needed += 0 if from_shared else (inner or step.streamed) * operand
            weights = step.streamed * outputs
        else:
            needed += tile * share + (outputs - tile) * state
            needed += (
                inputs * operand if outputs > tile else inputs * state + min(inputs, step.chunk) * operand / 2
            )
            weights = 0 if step.resident else min(inputs, step.chunk) * tile
        if step.arithmetic != "native" or not from_shared:  # the weights pass through registers
            needed += weights * BYTES[problem.dtype] / 4 / threads
        most = max(most, needed)
    if step.resident:  # the next tile of each input
        most += sum(padded(problem.widths[at], step) for at in range(problem.network.inputs)) * state
        if not from_shared:
            most += (
                sum(held_inputs(each, layout) * padded(each.outputs, step) for each in problem.products)
                * operand
                / 256
            )
    return int(most) + ADDRESS_REGISTERS
