"""Estimates of the registers and the shared memory that a step needs.

They only order the candidates. The compiled kernel has the last word: see `planner.plan`.
"""

from __future__ import annotations

import functools

from fusedlinear.network.stages import Reduce
from fusedlinear.planning.plans import ChainStep, LayerStep, operand_bytes
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Device, Layout, Problem, Product
from fusedlinear.planning.tiling import Run, Tiling, operand_registers, tiles_of

WARPGROUP_ROWS = 64  # below this, Hopper and later fall back to their slower tensor-core instruction
BARRIER_BYTES = 512
EXCHANGE_BYTES = 16384  # without tensor cores, shared memory only passes values between warps
ADDRESS_REGISTERS = 24
SPLITTING_REGISTERS = 24  # for the pieces of the weights that a loop has fetched ahead

tiling = functools.lru_cache(maxsize=1024)(Tiling)


def has_warpgroups(device: Device) -> bool:
    """Whether tensor cores read their operands straight from shared memory."""
    return device.capability // 10 in (9, 10)


def loads_wide(layout: Layout, width: int, is_compiled_in: bool = False) -> bool:
    """Whether a matrix with rows `width` long is read in 16-byte pieces.

    Of a stride that is passed and not compiled in, Triton knows only whether 16 divides it.
    """
    if layout.strides == (width, 1):
        return layout.lines_aligned(1)
    if is_compiled_in:
        return layout.lines_aligned(0) or layout.lines_aligned(1)
    return layout.aligned and 1 in layout.strides and max(layout.strides) % ALIGNMENT == 0


def padded(width: int, step: ChainStep) -> int:
    return sum(tile.size for tile in tiles_of(0, width, step))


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
        # Half a tile at a time goes out, and comes in from each input that the epilogue reads.
        before = problem.network.ancestors(problem.products[0].read)
        passing = [
            problem.network.outputs[0],
            *(at for at in range(problem.network.inputs) if at not in before),
        ]
        total += step.m * step.n // 2 * sum(BYTES[problem.dtypes[at]] for at in passing)
    return total


def _chain_bytes(problem: Problem, step: ChainStep, device: Device) -> int:
    layout, operand = tiling(problem, step), operand_bytes(step.arithmetic, problem.dtype)
    held = {value: cover.held for value, cover in layout.reads.items()}
    products, outputs = problem.products, problem.network.outputs
    output = step.rows * max(
        min(step.chunk, padded(problem.widths[at], step)) * BYTES[problem.dtypes[at]] for at in outputs
    )
    loaded = sum(
        step.rows * held[each.value] * operand for each in products if not layout.is_computed(each.read)
    )
    if step.resident:
        return (
            sum(held[each.value] * padded(each.outputs, step) for each in products) * operand
            + loaded
            + output
        )

    size = BYTES[problem.layouts[products[0].weight].dtype]
    is_converted = step.arithmetic != "native" or size != BYTES[problem.dtype]
    per_element = _buffers(step.stages, step.rows, device) * size
    if is_converted:  # the loads land in registers, and only the weights go back to shared memory
        per_element = max(step.stages - 1, 1) * size + operand // 2

    def in_loop(run: Run, beside: int) -> int:
        return (
            step.streamed
            * ((sum(held[origin] for origin in run.origins) or step.rows) + beside)
            * per_element
        )

    needs = [output, *(in_loop(run, 0) for cover in layout.outputs.values() for run in cover.loops)]
    for product in products:
        cover, width = layout.reads[product.value], padded(product.outputs, step)
        needs += [in_loop(run, width) for run in cover.loops] + [in_loop(run, 0) for run in cover.collected]
        if product.value not in layout.in_loops:
            needs.append(cover.held * min(width, step.chunk) * operand)
    return loaded + max(needs)


def shared_bytes(problem: Problem, step: LayerStep | ChainStep, device: Device) -> int:
    """Of one program."""
    if step.arithmetic in ("vector", "scalar") or not problem.products:
        return EXCHANGE_BYTES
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


def _product_registers(problem: Problem, step: ChainStep, device: Device, product: Product) -> float:
    layout, threads = tiling(problem, step), 32 * step.warps
    share, operand = step.rows / threads, operand_registers(problem, step)  # for each column
    state = BYTES[problem.dtype] / 4 * share
    cover, outputs = layout.reads[product.value], padded(product.outputs, step)
    from_shared = has_warpgroups(device) and step.rows >= WARPGROUP_ROWS
    # A split's products have an accumulator of their own beside the running sum.
    sums = share * (2 if step.arithmetic == "split" else 1)

    def inner(run: Run) -> int:
        return sum(layout.reads[origin].held for origin in run.origins)

    needs = []  # each with the elements of weights that are in use
    for run in cover.collected:
        needs.append(
            (inner(run) * operand + run.width * state + step.streamed * sums, inner(run) * step.streamed)
        )
    for run in cover.loops:
        turn = step.streamed * (
            (sums if run.origins else 0) + (0 if from_shared and not run.origins else operand)
        )
        tile = min(outputs, step.chunk) * (sums - share)
        needs.append(
            (inner(run) * operand + outputs * share + tile + turn, step.streamed * max(outputs, inner(run)))
        )
    if product.value in layout.in_loops:
        needs.append((cover.held * operand + step.streamed * sums, cover.held * step.streamed))
    elif not cover.loops:
        tile, first = min(outputs, step.chunk), min(cover.held, step.chunk)
        held = cover.held * operand if outputs > tile else cover.held * state + first * (operand - state)
        needs.append((held + tile * sums + (outputs - tile) * state, 0 if step.resident else first * tile))
    weight = 0 if step.arithmetic == "native" and from_shared else BYTES[problem.dtype] / 4 / threads
    most = max((need + weights * weight for need, weights in needs), default=0)
    return most + _waiting_bytes(problem, step, product) / 4 * share


def _reduction_registers(problem: Problem, step: ChainStep) -> float:
    """A reduction holds its whole row in float32, beside the parameters and statistics of a tile."""
    reads, share = tiling(problem, step).reads, step.rows / (32 * step.warps)
    widths = [
        reads[value].held for value, stage in problem.network.numbered() if isinstance(stage.op, Reduce)
    ]
    return max(((width + min(width, step.chunk) / 2) * share for width in widths), default=0)


def registers(problem: Problem, step: ChainStep, device: Device) -> int:
    """Of one thread, at the stage that needs the most."""
    share, products = step.rows / (32 * step.warps), problem.products
    if step.arithmetic == "vector" or not products:
        most = 2 * share * max(problem.widths)
    elif step.arithmetic == "scalar":
        most = share * max(each.inputs + each.outputs for each in products)
    else:
        most = max(_product_registers(problem, step, device, each) for each in products)
        most = max(most, _reduction_registers(problem, step))
        if step.arithmetic == "split" and step.rows >= WARPGROUP_ROWS and step.streamed:
            most += SPLITTING_REGISTERS
    if step.resident:  # the next tile of each input
        most += (
            sum(padded(width, step) for width in problem.widths[: problem.network.inputs])
            * BYTES[problem.dtype]
            / 4
            * share
        )
        if not has_warpgroups(device):  # the compiler moves some of the weights' loads out of the loop
            most += (
                sum(each.inputs * each.outputs for each in products) * operand_registers(problem, step) / 256
            )
    return int(most) + ADDRESS_REGISTERS
