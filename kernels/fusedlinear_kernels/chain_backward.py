"""A chain's backward pass on chip. It recomputes the hidden state, which costs less than reading it back.

Every layer is one chunk wide. Each program keeps its weight gradients in registers over all of its tiles and
writes them once, as its own row of `partials`, so that their sum is the same on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.chain import activate_chunk, chunk_span, chunk_sums, hold_weights, operand
from fusedlinear_kernels.portable import cast, packed, widen
from fusedlinear_kernels.tiles import load, multiply_add, span, store, transposed, zeros

WARPGROUP_ROWS = tl.constexpr(64)  # the least height of a product on Hopper's fast tensor-core path
ONES = tl.constexpr(16)  # and its least width


class Places(NamedTuple):
    """Where a layer's gradients start in a row of `partials`; -1 if this launch leaves one out."""

    weight: int
    bias: int


@triton.jit
def _recompute(state, held, biases, LAYERS: tl.constexpr, CHAIN: tl.constexpr, LOWEST: tl.constexpr):
    """Each layer's input, and what its activation's derivative reads."""
    inputs, saved = (), ()
    for at in tl.static_range(len(LAYERS)):
        inputs += (state,)
        sums = chunk_sums((operand(state, CHAIN),), held[at][0], biases[at], LAYERS[at], 0, CHAIN)
        state = activate_chunk(sums, LAYERS[at], 0, CHAIN, at + 1 < len(LAYERS))
        value = cast(state if LAYERS[at].activation.saves == "output" else sums, CHAIN.dtype)
        saved += (packed(value) if at >= LOWEST and LAYERS[at].activation.saves != "" else value,)
    return inputs, saved


@triton.jit
def _product(a, b, CHAIN: tl.constexpr):
    running = zeros(a[0].shape[0], b[0].shape[1], 0, CHAIN.dtype, CHAIN.arithmetic)
    return multiply_add(a, b, running, CHAIN.arithmetic)


@triton.jit
def _no_totals(LAYER: tl.constexpr, CHAIN: tl.constexpr):
    """A weight's gradient with its longer side down, and a bias's gradient in each column of a tile."""
    N: tl.constexpr = LAYER.outputs.chunks[0]
    K: tl.constexpr = LAYER.inputs.chunks[0]
    weight = tl.zeros((N, K) if N >= K else (K, N), tl.float32)
    # Tensor cores sum over rows in fewer instructions than shuffles do, as a product with a tile of ones.
    # Only in 16 bits: in float32 that product spills, and ptxas 12.8 gives it wrong descriptors.
    BY_PRODUCT: tl.constexpr = N >= WARPGROUP_ROWS and CHAIN.arithmetic == "native"
    return weight, tl.zeros((N, ONES if BY_PRODUCT else 1), tl.float32)


@triton.jit
def _add_to_totals(totals, g, inputs, CHAIN: tl.constexpr):
    dz, h = operand(g, CHAIN), operand(inputs, CHAIN)
    if g.shape[1] >= inputs.shape[1]:
        weight = multiply_add(transposed(dz), h, totals[0], CHAIN.arithmetic)
    else:
        weight = multiply_add(transposed(h), dz, totals[0], CHAIN.arithmetic)
    if totals[1].shape[1] == ONES:
        # Subtracted, because Triton would fold an addition into the product and leave it running across
        # iterations, which old Hopper assemblers get wrong.
        bias = totals[1] - _product(
            transposed(dz), operand(tl.full((CHAIN.rows, ONES), -1, tl.float32), CHAIN), CHAIN
        )
    else:
        bias = totals[1] + tl.sum(g, 0)[:, None]
    return weight, bias


@triton.jit
def _store_totals(row, totals, LAYER: tl.constexpr, PLACES: tl.constexpr):
    outputs, inputs = chunk_span(LAYER.outputs, 0), chunk_span(LAYER.inputs, 0)
    if PLACES.weight >= 0:
        weight = totals[0] if LAYER.outputs.chunks[0] >= LAYER.inputs.chunks[0] else tl.trans(totals[0])
        store(row + PLACES.weight, weight, outputs, inputs, LAYER.inputs.size)
    if PLACES.bias >= 0:
        store(row + PLACES.bias, totals[1], outputs, span(0, totals[1].shape[1], 1, False), 1)


@triton.jit
def _run_tile(
    totals, grad, x, grad_x, held, biases, down, grad_strides, x_strides,
    LAYERS: tl.constexpr, CHAIN: tl.constexpr, LOWEST: tl.constexpr,
):  # fmt: skip
    """Stores the tile's gradient of x, and returns the totals with its share added."""
    DEPTH: tl.constexpr = len(LAYERS)
    features, outputs = chunk_span(LAYERS[0].inputs, 0), chunk_span(LAYERS[DEPTH - 1].outputs, 0)
    g = load(grad, down, outputs, grad_strides[0], grad_strides[1])
    state = load(x, down, features, x_strides[0], x_strides[1])
    inputs, saved = _recompute(state, held, biases, LAYERS, CHAIN, LOWEST)

    # From the last layer down to the lowest whose gradients this launch finds.
    updated = ()
    for at in tl.static_range(DEPTH - 1, -1, -1):
        if at < LOWEST:
            updated = (totals[at],) + updated
        else:
            g = LAYERS[at].activation.backward(widen(g), widen(saved[at]), LAYERS[at].activation.scalars)
            g = tl.where(chunk_span(LAYERS[at].outputs, 0)[2][None, :], g, 0.0)
            updated = (_add_to_totals(totals[at], g, inputs[at], CHAIN),) + updated
            g = _product(operand(g, CHAIN), transposed(held[at][0][0]), CHAIN)
            if at > LOWEST:  # without this the Hopper assembler runs every product's steps one by one
                g = packed(cast(g, CHAIN.dtype))
    if grad_x is not None:
        store(grad_x, g, down, features, LAYERS[0].inputs.size)
    return updated


@triton.jit(do_not_specialize=["rows"])
def chain_backward(
    grad, x, grad_x, partials, weights, biases, rows: tl.int64, grad_strides, x_strides,
    LAYERS: tl.constexpr, CHAIN: tl.constexpr, PLACES: tl.constexpr,
    LOWEST: tl.constexpr, ROW_LENGTH: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = len(LAYERS)
    held = hold_weights(weights, LAYERS, CHAIN)
    totals = ()
    for at in tl.static_range(DEPTH):
        totals += (_no_totals(LAYERS[at], CHAIN),)

    for tile in range(tl.program_id(0), tl.cdiv(rows, CHAIN.rows).to(tl.int32), tl.num_programs(0)):
        if not CHAIN.guarded or tl.cast(tile, tl.int64) * CHAIN.rows < rows:
            down = span(tile, CHAIN.rows, rows, False)
            totals = _run_tile(
                totals, grad, x, grad_x, held, biases, down, grad_strides, x_strides, LAYERS, CHAIN, LOWEST
            )

    for at in tl.static_range(DEPTH):
        _store_totals(partials + tl.program_id(0) * ROW_LENGTH, totals[at], LAYERS[at], PLACES[at])
