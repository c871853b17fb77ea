"""One layer, plain or gated: a tiled form for any operands, and a persistent TMA form for aligned ones.

`weights` holds one matrix, or a gated layer's two. PROLOGUE gives tiles of the layer's input, and EPILOGUE
turns finished products into tiles of each output. Both are generated, and read their operands from `before`
and `after`, or `call`. A launch makes `n` columns of the outputs. If `staged_x` is given, it and the weights
are already operands (see stage.py). Strides come as (between groups, between rows, between columns).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.portable import cast, finished
from fusedlinear_kernels.tiles import (
    end_run,
    load,
    multiply_add,
    operand,
    span,
    store,
    total,
    transposed,
    zeros,
)

GROUP = tl.constexpr(8)  # row tiles that sweep the columns together, so that they share weights in L2
PARTIAL_LANES = tl.constexpr(8)  # sums of partial products kept side by side, so that none is long


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    arithmetic: str
    whole_n: bool  # n divides the layer's width
    dtype: Any
    computes_operand: bool  # the input reaches the tensor cores through registers
    run: int  # if not 0, the steps after which a long sum starts a fresh accumulator


@triton.jit
def _locate(index, rows, n, TILE: tl.constexpr):
    row_tiles = tl.cdiv(rows, TILE.m).to(tl.int32)
    group_tiles = tl.cast(tl.cdiv(n, TILE.n), tl.int32) * GROUP
    first = index // group_tiles * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = index % group_tiles
    return first + within % height, within // height


@triton.jit
def _accumulators(COUNT: tl.constexpr, TILE: tl.constexpr):
    running = ()
    for _ in tl.static_range(COUNT):
        running += (zeros(TILE.m, TILE.n, TILE.k, TILE.dtype, TILE.arithmetic),)
    return running


@triton.jit
def _load_operand(
    matrix, strides, group, outer, inner, K: tl.constexpr, TILE: tl.constexpr, STAGED: tl.constexpr
):
    if STAGED:
        parts = ()
        for piece in tl.static_range(3 if TILE.arithmetic == "split" else 1):
            parts += (load(matrix + piece * K, outer, inner, strides[1], 1),)
    else:
        tile = load(matrix + group * strides[0], outer, inner, strides[1], strides[2])
        parts = operand(tile, TILE.dtype, TILE.arithmetic)
    return parts


@triton.jit
def _finish_and_store(products, call, outputs, strides, group, down, across, EPILOGUE: tl.constexpr):
    results = EPILOGUE(products, call, group, down, across)
    for at in tl.static_range(len(outputs)):
        store(outputs[at] + group * strides[0], results[at], down, across, strides[1], strides[2])


@triton.jit(do_not_specialize=["rows"])
def tiled_layer(
    before, after, staged_x, weights, outputs, rows: tl.int64, n, weight_strides, output_strides,
    K: tl.constexpr, TILE: tl.constexpr, PROLOGUE: tl.constexpr, EPILOGUE: tl.constexpr,
    GROUPED: tl.constexpr, PARTIAL: tl.constexpr,
):  # fmt: skip
    """One tile a program. If PARTIAL, the grid's second axis shares out K, and `outputs` takes the
    unfinished products, each as (splits, rows, n), for `finish_partials`."""
    index, group = tl.program_id(0), tl.cast(0, tl.int64)
    if GROUPED:
        tiles = (tl.cdiv(rows, TILE.m) * tl.cdiv(n, TILE.n)).to(tl.int32)
        index, group = index % tiles, (index // tiles).to(tl.int64)
    row_tile, column_tile = _locate(index, rows, n, TILE)
    down, across = span(row_tile, TILE.m, rows, False), span(column_tile, TILE.n, n, TILE.whole_n)

    first, stride = (tl.program_id(1), tl.num_programs(1)) if PARTIAL else (0, 1)
    STAGED: tl.constexpr = staged_x is not None
    RUN: tl.constexpr = TILE.run
    running = _accumulators(len(weights), TILE)
    earlier = running
    for step in range(first, (K + TILE.k - 1) // TILE.k, stride):
        inner = span(step, TILE.k, K, K % TILE.k == 0)
        if STAGED:
            a = _load_operand(staged_x, weight_strides[0], group, down, inner, K, TILE, True)
        else:
            a = operand(PROLOGUE((), before, group, down, inner), TILE.dtype, TILE.arithmetic)
        updated = ()
        for branch in tl.static_range(len(weights)):
            b = _load_operand(weights[branch], weight_strides[branch], group, across, inner, K, TILE, STAGED)
            sums = multiply_add(a, transposed(b), running[branch], TILE.arithmetic)
            updated += (finished(sums) if TILE.computes_operand else sums,)
        running = updated
        if RUN > 0 and (step // stride + 1) % RUN == 0:
            running, earlier = end_run(running, earlier)
    if RUN > 0:
        running = end_run(running, earlier)[1]

    products = ()
    for branch in tl.static_range(len(weights)):
        products += (total(running[branch], TILE.arithmetic),)
    if PARTIAL:
        for branch in tl.static_range(len(weights)):
            store(outputs[branch] + tl.cast(first, tl.int64) * rows * n, products[branch], down, across, n, 1)
    else:
        _finish_and_store(products, after, outputs, output_strides, group, down, across, EPILOGUE)


@triton.jit(do_not_specialize=["rows", "splits"])
def finish_partials(
    call,
    partials,
    outputs,
    rows: tl.int64,
    splits,
    n,
    output_strides,
    BLOCK: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    """Add the partial products in a fixed order, so that every run gives the same bits."""
    down, across = span(tl.program_id(0), 1, rows, True), span(tl.program_id(1), BLOCK, n, False)
    products = ()
    for branch in tl.static_range(len(partials)):
        row = partials[branch] + down[0] * n
        lanes = tl.zeros((PARTIAL_LANES, BLOCK), row.dtype.element_ty)
        for group in range(tl.cdiv(splits, PARTIAL_LANES)):
            lanes += load(row, span(group, PARTIAL_LANES, splits, False), across, rows * n, 1)
        products += (tl.sum(lanes, 0, keep_dims=True),)
    _finish_and_store(products, call, outputs, output_strides, 0, down, across, EPILOGUE)


@triton.jit
def _fetch_operand(matrix, outer, inner, K: tl.constexpr, TILE: tl.constexpr):
    parts = ()
    for piece in tl.static_range(3 if TILE.arithmetic == "split" else 1):
        parts += (matrix.load([outer, inner + piece * K]),)
    return parts


@triton.jit
def _halves(tiles):
    left, right = (), ()
    for index in tl.static_range(len(tiles)):
        tile = tiles[index]
        one, other = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        left, right = left + (one,), right + (other,)
    return left, right


@triton.jit(do_not_specialize=["rows"])
def persistent_layer(
    call, x, y, second_y, third_y, weight, up_weight, rows, n,
    K: tl.constexpr, TILE: tl.constexpr, EPILOGUE: tl.constexpr, IN_BY_OUT: tl.constexpr,
):  # fmt: skip
    """Each program walks over tiles, and loads for the next one while it finishes the last.

    Matrices come as TMA descriptors, which clip at the edges and cannot travel in tuples.
    IN_BY_OUT says that the weights are stored transposed.
    """
    weights = (weight,) if up_weight is None else (weight, up_weight)
    outputs = (y,) if second_y is None else (y, second_y) if third_y is None else (y, second_y, third_y)
    RUN: tl.constexpr = TILE.run
    tiles = tl.cdiv(rows, TILE.m) * tl.cdiv(n, TILE.n)
    # The epilogue counts tiles by itself: a value shared with the loads would stall their pipeline.
    done = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _locate(index, rows, n, TILE)
        running = _accumulators(len(weights), TILE)
        earlier = running
        for step in range((K + TILE.k - 1) // TILE.k):
            a = _fetch_operand(x, row_tile * TILE.m, step * TILE.k, K, TILE)
            updated = ()
            for branch in tl.static_range(len(weights)):
                if IN_BY_OUT:
                    b = (weights[branch].load([step * TILE.k, column_tile * TILE.n]),)
                else:
                    b = transposed(
                        _fetch_operand(weights[branch], column_tile * TILE.n, step * TILE.k, K, TILE)
                    )
                updated += (multiply_add(a, b, running[branch], TILE.arithmetic),)
            running = updated
            if RUN > 0 and (step + 1) % RUN == 0:
                running, earlier = end_run(running, earlier)
        if RUN > 0:
            running = end_run(running, earlier)[1]

        # Storing in halves frees the shared memory for another pipeline stage.
        done += tl.num_programs(0)
        row_tile, column_tile = _locate(done, rows, n, TILE)
        halves, down = _halves(running), span(row_tile, TILE.m, rows, False)
        for half in tl.static_range(2):
            across = span(2 * column_tile + half, TILE.n // 2, n, TILE.whole_n)
            results = EPILOGUE(halves[half], call, 0, down, across)
            for at in tl.static_range(len(outputs)):
                outputs[at].store(
                    [row_tile * TILE.m, across[0].to(tl.int32)], cast(results[at], outputs[at].dtype)
                )
