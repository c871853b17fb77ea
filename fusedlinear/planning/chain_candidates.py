"""The steps that take a whole problem through the chip in one launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusedlinear.network.stages import Reduce
from fusedlinear.planning.plans import ChainStep
from fusedlinear.planning.problem import Device, Problem, power_of_two
from fusedlinear.planning.resources import WARPGROUP_ROWS, has_warpgroups, registers, shared_bytes, tiling
from fusedlinear.planning.tiling import tiles_of

MOST_REGISTERS = 240  # by the estimate, of the 255 that a thread can have
MOST_LAYERS = 16
MOST_TILE_PRODUCTS = 64  # written out in one kernel; compile time grows faster than their number
WIDEST = 8192  # of any value; keeps the self-check's inputs small
MOST_WEIGHTS = 8192 * 256  # of a layer; each program reads them all, so larger layers need tiles of their own

MOST_VECTOR_ROWS = 1024  # each row reads all of the weights
MOST_SHORT_ROWS = 4096  # beyond them, tall tiles fill the GPU too
WIDEST_SCALAR = 32
MOST_UNROLLED_WEIGHTS = 192  # loads of single weights in one kernel; compile time grows with their square
WIDEST_RESIDENT = 256  # a wider hidden value is better made in a loop
FEWEST_SCALAR_ROWS = 200  # for each multiprocessor; with fewer, such tall tiles leave most of them idle
ROWWISE_ELEMENTS = 4096  # in a tile: a few wide loads a thread


def _rowwise(problem: Problem) -> ChainStep:
    """For stages with no product."""
    reduced = [
        problem.widths[stage.reads[0]] for stage in problem.network.stages if isinstance(stage.op, Reduce)
    ]
    width = power_of_two(max(reduced, default=min(max(problem.widths), 128)))
    rows = min(max(ROWWISE_ELEMENTS // width, 1), 128)
    return ChainStep(rows=rows, chunk=max(width, 16), warps=4, streamed=0 if reduced else 128)


def _tall_tiles(problem: Problem, device: Device) -> Iterator[ChainStep]:
    """A warp has 16 rows of its own, because Triton spreads a chained product's warps over rows alone."""
    arithmetic, widest = problem.arithmetic, max(each.outputs for each in problem.products)
    is_native = arithmetic == "native"
    chunk = 128 if is_native and has_warpgroups(device) else 64
    for warps in (4, 8):
        step = ChainStep(rows=16 * warps, chunk=chunk, warps=warps, arithmetic=arithmetic)
        if widest <= WIDEST_RESIDENT or len(problem.products) == 1:
            yield replace(step, resident=True)
        yield step
        for columns in (64, 32):
            for stages in (3, 2, 1):
                yield replace(step, chunk=2 * chunk if is_native else chunk, streamed=columns, stages=stages)
    if is_native and widest <= 32:  # taller tiles keep enough bytes in flight
        yield ChainStep(rows=2 * WARPGROUP_ROWS, chunk=chunk, warps=4, resident=True)


def _shapes(problem: Problem, device: Device) -> Iterator[ChainStep]:
    products, rows = problem.products, problem.groups * problem.rows
    if not products:
        yield _rowwise(problem)
        return
    widest = max(each.outputs for each in products)
    if problem.dtype == "float32" and rows <= MOST_VECTOR_ROWS:
        for chunk in (32, 64):
            yield ChainStep(
                rows=1, chunk=chunk, warps=8 if widest > 32 else 4, arithmetic="vector", streamed=128
            )
    if 4 < rows <= MOST_SHORT_ROWS and widest > 64:  # the warps share 16 rows, and each takes some columns
        for stages in (3, 2, 1):
            columns = 64 if problem.arithmetic == "native" else 32
            yield ChainStep(
                rows=16, chunk=256, warps=8, arithmetic=problem.arithmetic, streamed=columns, stages=stages
            )
    if rows >= FEWEST_SCALAR_ROWS * device.multiprocessors and max(problem.widths) <= WIDEST_SCALAR:
        # Each load of a weight serves all of a thread's rows, so a thread takes as many as it has room for.
        is_long = sum(each.inputs * each.outputs for each in products) > MOST_UNROLLED_WEIGHTS
        columns = 1 if is_long else 0  # a loop over single columns, or none
        # With that many weights, 16-bit tensor cores win in spite of their padding.
        for thread_rows in (8, 4, 2) if problem.dtype == "float32" or not is_long else ():
            yield ChainStep(rows=128 * thread_rows, chunk=1, warps=4, arithmetic="scalar", streamed=columns)
    yield from _tall_tiles(problem, device)


def _tile_products(problem: Problem, step: ChainStep) -> float:
    layout, count = tiling(problem, step), 0
    for each in problem.products:
        cover = layout.reads[each.value]
        outputs = 1 if each.value in layout.in_loops else len(tiles_of(0, each.outputs, step))
        count += (len(cover.tiles) + len(cover.loops)) * outputs
    # A split is six products, but they share their layouts.
    scalar = MOST_TILE_PRODUCTS / MOST_UNROLLED_WEIGHTS
    return count * {"split": 2, "vector": 0.5, "scalar": scalar}.get(step.arithmetic, 1)


def chain_steps(problem: Problem, device: Device, most_registers: int = MOST_REGISTERS) -> list[ChainStep]:
    products = problem.products
    dtypes = {dtype for at, dtype in enumerate(problem.dtypes) if not problem.is_number(at)}
    if "float64" in dtypes or len({problem.dtypes[each.value] for each in products}) > 1:
        return []
    if len(products) > MOST_LAYERS or max(problem.widths) > WIDEST:
        return []
    if any(each.inputs * each.outputs > MOST_WEIGHTS for each in products):
        return []
    steps: list[ChainStep] = []
    for step in _shapes(problem, device):
        if step.streamed and not tiling(problem, step).has_loops:
            if step.rows >= WARPGROUP_ROWS and products and step.arithmetic != "scalar":
                continue  # with nothing to loop over, it repeats a tall tile that is already listed
            step = replace(step, streamed=0, stages=1)
        # Of streams that differ only in their pipeline, the deepest that fits.
        is_new = not any(replace(step, stages=each.stages) == each for each in steps)
        # With no warpgroups, a 16-bit stream spills on eight warps where it does not on four.
        if step.streamed and step.arithmetic == "native" and not has_warpgroups(device):
            is_new &= not (
                step.rows > WARPGROUP_ROWS and any(each.streamed and each.warps == 4 for each in steps)
            )
        if (
            is_new
            and (not products or registers(problem, step, device) <= most_registers)
            and _tile_products(problem, step) <= MOST_TILE_PRODUCTS
            and shared_bytes(problem, step, device) <= device.shared_bytes
        ):
            steps.append(step)
    if problem.is_one_layer and not problem.casts:
        # A single layer gains only from weights that stay on chip over many tiles.
        has_many_tiles = problem.groups * problem.rows >= 128 * device.multiprocessors
        return [step for step in steps if step.resident and has_many_tiles]
    return steps
