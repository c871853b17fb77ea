"""A chain's backward pass on chip. It recomputes the hidden state, which costs less than reading it back.

Every layer is one tile wide. Each program keeps its weight gradients in registers over all of its tiles and
writes them once, as its own row of `partials`, so that their sum is the same on every run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.activations import FULL, HALF, HIDDEN_BFLOAT16, Activation
from fusedlinear_kernels.portable import cast, packed, widen
from fusedlinear_kernels.tiles import load, load_vector, multiply_add, operand, span, store, transposed, zeros

WARPGROUP_ROWS = tl.constexpr(64)  # the least height of a product on Hopper's fast tensor-core path
ONES = tl.constexpr(16)  # and its least width


class Axis(NamedTuple):
    size: int
    padded: int


class Layer(NamedTuple):
    inputs: Axis
    outputs: Axis
    input_stride: int  # of the weight
    output_stride: int
    bias_stride: int
    activation: Activation


class Chain(NamedTuple):
    rows: int  # in a tile
    dtype: Any  # what is computed in; x and the parameters are cast to it as they are loaded
    arithmetic: str


class Places(NamedTuple):
    """Where a layer's gradients start in a row of `partials`; -1 if this launch leaves one out."""

    weight: int
    bias: int


@triton.jit
def _span(AXIS: tl.constexpr):
    return span(0, AXIS.padded, AXIS.size, AXIS.size == AXIS.padded)


@triton.jit
def _operand(tile, CHAIN: tl.constexpr):
    return operand(tile, CHAIN.dtype, CHAIN.arithmetic)


@triton.jit
def _load_weight(weight, LAYER: tl.constexpr, CHAIN: tl.constexpr):
    tile = load(weight, _span(LAYER.inputs), _span(LAYER.outputs), LAYER.input_stride, LAYER.output_stride)
    return _operand(tile, CHAIN)


@triton.jit
def _activate(sums, scalars, LAYER: tl.constexpr, CHAIN: tl.constexpr, HIDDEN: tl.constexpr):
    """As the forward pass did."""
    if CHAIN.dtype.primitive_bitwidth > 16:
        y = LAYER.activation.forward(sums, scalars, FULL)
    else:
        y = LAYER.activation.forward(
            sums, scalars, HIDDEN_BFLOAT16 if HIDDEN and tl.bfloat16 == CHAIN.dtype else HALF
        )
    if HIDDEN:  # an infinite input times a padded zero is NaN, and the next layer would spread it
        y = cast(tl.where(_span(LAYER.outputs)[2][None, :], y, 0.0), CHAIN.dtype)
    return y


@triton.jit
def _recompute(state, held, biases, scalars, LAYERS: tl.constexpr, CHAIN: tl.constexpr, LOWEST: tl.constexpr):
    """Each layer's input, and what its activation's derivative reads."""
    inputs, saved = (), ()
    for at in tl.static_range(len(LAYERS)):
        inputs += (state,)
        sums = _product(_operand(state, CHAIN), held[at], CHAIN)
        if biases[at] is not None:
            bias = load_vector(biases[at], _span(LAYERS[at].outputs), LAYERS[at].bias_stride)
            sums += widen(cast(bias, CHAIN.dtype))[None, :]
        state = _activate(sums, scalars[at], LAYERS[at], CHAIN, at + 1 < len(LAYERS))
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
    N: tl.constexpr = LAYER.outputs.padded
    K: tl.constexpr = LAYER.inputs.padded
    weight = tl.zeros((N, K) if N >= K else (K, N), tl.float32)
    # Tensor cores sum over rows in fewer instructions than shuffles do, as a product with a tile of ones.
    # Only in 16 bits: in float32 that product spills, and ptxas 12.8 gives it wrong descriptors.
    BY_PRODUCT: tl.constexpr = N >= WARPGROUP_ROWS and CHAIN.arithmetic == "native"
    return weight, tl.zeros((N, ONES if BY_PRODUCT else 1), tl.float32)


@triton.jit
def _add_to_totals(totals, g, inputs, CHAIN: tl.constexpr):
    dz, h = _operand(g, CHAIN), _operand(inputs, CHAIN)
    if g.shape[1] >= inputs.shape[1]:
        weight = multiply_add(transposed(dz), h, totals[0], CHAIN.arithmetic)
    else:
        weight = multiply_add(transposed(h), dz, totals[0], CHAIN.arithmetic)
    if totals[1].shape[1] == ONES:
        # Subtracted, because Triton would fold an addition into the product and leave it running across
        # iterations, which old Hopper assemblers get wrong.
        bias = totals[1] - _product(
            transposed(dz), _operand(tl.full((CHAIN.rows, ONES), -1, tl.float32), CHAIN), CHAIN
        )
    else:
        bias = totals[1] + tl.sum(g, 0)[:, None]
    return weight, bias


@triton.jit
def _store_totals(row, totals, LAYER: tl.constexpr, PLACES: tl.constexpr):
    outputs, inputs = _span(LAYER.outputs), _span(LAYER.inputs)
    if PLACES.weight >= 0:
        weight = totals[0] if LAYER.outputs.padded >= LAYER.inputs.padded else tl.trans(totals[0])
        store(row + PLACES.weight, weight, outputs, inputs, LAYER.inputs.size, 1)
    if PLACES.bias >= 0:
        store(row + PLACES.bias, totals[1], outputs, span(0, totals[1].shape[1], 1, False), 1, 1)


@triton.jit
def _run_tile(
    totals, grad, x, grad_x, held, biases, scalars, down, grad_strides, x_strides,
    LAYERS: tl.constexpr, CHAIN: tl.constexpr, LOWEST: tl.constexpr,
):  # fmt: skip
    """Stores the tile's gradient of x, and returns the totals with its share added."""
    DEPTH: tl.constexpr = len(LAYERS)
    features, outputs = _span(LAYERS[0].inputs), _span(LAYERS[DEPTH - 1].outputs)
    g = load(grad, down, outputs, grad_strides[0], grad_strides[1])
    state = load(x, down, features, x_strides[0], x_strides[1])
    inputs, saved = _recompute(state, held, biases, scalars, LAYERS, CHAIN, LOWEST)

    # From the last layer down to the lowest whose gradients this launch finds.
    updated = ()
    for at in tl.static_range(DEPTH - 1, -1, -1):
        if at < LOWEST:
            updated = (totals[at],) + updated
        else:
            g = LAYERS[at].activation.backward(widen(g), widen(saved[at]), scalars[at])
            g = tl.where(_span(LAYERS[at].outputs)[2][None, :], g, 0.0)
            updated = (_add_to_totals(totals[at], g, inputs[at], CHAIN),) + updated
            g = _product(_operand(g, CHAIN), transposed(held[at]), CHAIN)
            if at > LOWEST:  # without this the Hopper assembler runs every product's steps one by one
                g = packed(cast(g, CHAIN.dtype))
    if grad_x is not None:
        store(grad_x, g, down, features, LAYERS[0].inputs.size, 1)
    return updated


@triton.jit(do_not_specialize=["rows"])
def chain_backward(
    grad, x, grad_x, partials, weights, biases, scalars, rows: tl.int64, grad_strides, x_strides,
    LAYERS: tl.constexpr, CHAIN: tl.constexpr, PLACES: tl.constexpr,
    LOWEST: tl.constexpr, ROW_LENGTH: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = len(LAYERS)
    held, totals = (), ()
    for at in tl.static_range(DEPTH):
        held += (_load_weight(weights[at], LAYERS[at], CHAIN),)
        totals += (_no_totals(LAYERS[at], CHAIN),)

    for tile in range(tl.program_id(0), tl.cdiv(rows, CHAIN.rows).to(tl.int32), tl.num_programs(0)):
        down = span(tile, CHAIN.rows, rows, False)
        totals = _run_tile(
            totals,
            grad,
            x,
            grad_x,
            held,
            biases,
            scalars,
            down,
            grad_strides,
            x_strides,
            LAYERS,
            CHAIN,
            LOWEST,
        )

    for at in tl.static_range(DEPTH):
        _store_totals(partials + tl.program_id(0) * ROW_LENGTH, totals[at], LAYERS[at], PLACES[at])
