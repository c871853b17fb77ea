"""One layer, plain or gated: a tiled form for any operands, and a persistent TMA form for aligned ones.

`weights` and `biases` hold one entry, or a gated layer's two. `outputs` is the result, then any sums that
the backward pass wants kept. A launch makes `n` columns of them, in rows that are `output_stride` apart.
If STAGED, x and the weights are already operands (see stage.py).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.epilogue import finish
from fusedlinear_kernels.portable import cast
from fusedlinear_kernels.tiles import (
    end_run,
    load,
    multiply_add,
    pieces,
    span,
    steps_in_run,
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


@triton.jit
def _locate(index, rows, n, TILE: tl.constexpr):
    row_tiles = tl.cdiv(rows, TILE.m).to(tl.int32)
    group_tiles = tl.cast(tl.cdiv(n, TILE.n), tl.int32) * GROUP
    first = index // group_tiles * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = index % group_tiles
    return first + within % height, within // height


@triton.jit
def _accumulators(COUNT: tl.constexpr, TILE: tl.constexpr, DTYPE: tl.constexpr):
    running = ()
    for _ in tl.static_range(COUNT):
        running += (zeros(TILE.m, TILE.n, TILE.k, DTYPE, TILE.arithmetic),)
    return running


@triton.jit
def _load_operand(matrix, strides, outer, step, K: tl.constexpr, TILE: tl.constexpr, STAGED: tl.constexpr):
    """The `step`th (outer, TILE.k) block of x or of a weight."""
    inner = span(step, TILE.k, K, K % TILE.k == 0)
    if STAGED:
        operand = ()
        for piece in tl.static_range(3 if TILE.arithmetic == "split" else 1):
            operand += (load(matrix + piece * K, outer, inner, strides[0], 1),)
    else:
        operand = pieces(load(matrix, outer, inner, strides[0], strides[1]), TILE.arithmetic)
    return operand


@triton.jit
def _finish_and_store(
    products, biases, bias_strides, outputs, down, across, stride, ACTIVATION: tl.constexpr
):
    results = finish(products, biases, bias_strides, across, ACTIVATION, outputs[0].dtype.element_ty)
    for index in tl.static_range(len(outputs)):
        store(outputs[index], results[index], down, across, stride)


@triton.jit(do_not_specialize=["rows"])
def tiled_layer(
    x, weights, biases, outputs, rows: tl.int64, n, output_stride, x_strides, weight_strides, bias_strides,
    K: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr,
    STAGED: tl.constexpr, PARTIAL: tl.constexpr,
):  # fmt: skip
    """One tile a program. If PARTIAL, the grid's second axis shares out K, and `outputs` takes the
    unfinished products, each as (splits, rows, n), for `finish_partials`."""
    row_tile, column_tile = _locate(tl.program_id(0), rows, n, TILE)
    down, across = span(row_tile, TILE.m, rows, False), span(column_tile, TILE.n, n, TILE.whole_n)

    first, stride = (tl.program_id(1), tl.num_programs(1)) if PARTIAL else (0, 1)
    RUN: tl.constexpr = steps_in_run(K, TILE.k, x.dtype.element_ty, TILE.arithmetic)
    running = _accumulators(len(weights), TILE, outputs[0].dtype.element_ty)
    earlier = running
    for step in range(first, (K + TILE.k - 1) // TILE.k, stride):
        a = _load_operand(x, x_strides, down, step, K, TILE, STAGED)
        updated = ()
        for branch in tl.static_range(len(weights)):
            b = _load_operand(weights[branch], weight_strides[branch], across, step, K, TILE, STAGED)
            updated += (multiply_add(a, transposed(b), running[branch], TILE.arithmetic),)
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
            store(outputs[branch] + tl.cast(first, tl.int64) * rows * n, products[branch], down, across, n)
    else:
        _finish_and_store(products, biases, bias_strides, outputs, down, across, output_stride, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "splits"])
def finish_partials(
    partials,
    biases,
    outputs,
    rows: tl.int64,
    splits,
    n,
    output_stride,
    bias_strides,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    _finish_and_store(products, biases, bias_strides, outputs, down, across, output_stride, ACTIVATION)


@triton.jit
def _fetch_operand(matrix, outer, inner, K: tl.constexpr, TILE: tl.constexpr):
    operand = ()
    for piece in tl.static_range(3 if TILE.arithmetic == "split" else 1):
        operand += (matrix.load([outer, inner + piece * K]),)
    return operand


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
    x, y, first_sum, second_sum, weight, up_weight, biases, rows, n, bias_strides,
    K: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr, IN_BY_OUT: tl.constexpr,
):  # fmt: skip
    """Each program walks over tiles, and loads for the next one while it finishes the last.

    Matrices come as TMA descriptors, which clip at the edges and cannot travel in tuples.
    IN_BY_OUT says that the weights are stored transposed.
    """
    weights = (weight,) if up_weight is None else (weight, up_weight)
    outputs = (
        (y,) if first_sum is None else (y, first_sum) if second_sum is None else (y, first_sum, second_sum)
    )
    RUN: tl.constexpr = steps_in_run(K, TILE.k, y.dtype, TILE.arithmetic)
    tiles = tl.cdiv(rows, TILE.m) * tl.cdiv(n, TILE.n)
    # The epilogue counts tiles by itself: a value shared with the loads would stall their pipeline.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _locate(index, rows, n, TILE)
        running = _accumulators(len(weights), TILE, y.dtype)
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
        finished += tl.num_programs(0)
        row_tile, column_tile = _locate(finished, rows, n, TILE)
        halves = _halves(running)
        for half in tl.static_range(2):
            across = span(2 * column_tile + half, TILE.n // 2, n, TILE.whole_n)
            results = finish(halves[half], biases, bias_strides, across, ACTIVATION, y.dtype)
            for at in tl.static_range(len(outputs)):
                outputs[at].store([row_tile * TILE.m, across[0].to(tl.int32)], cast(results[at], y.dtype))
