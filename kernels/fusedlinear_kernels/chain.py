"""A whole MLP in one launch: each tile of rows passes through every layer without leaving the chip.

A tile's hidden state is a tuple of chunks, side by side. A slab is the part of a weight that makes one
output chunk: a tuple with a tile for each input chunk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.epilogue import Activation, activate, load_bias, softmax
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
    zeros,
)


class Axis(NamedTuple):
    size: int
    chunks: tuple[int, ...]  # padded widths; all but the last are equal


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
    resident: bool  # the weights stay on chip, and a program walks over many tiles
    streamed: bool  # the first layer's inputs go by in a pipelined loop
    softmax: str  # "softmax", "log_softmax" or ""
    guarded: bool  # each tile runs inside an `if` that always holds, so that its products share tensor memory


@triton.jit
def chunk_span(AXIS: tl.constexpr, J: tl.constexpr):
    WIDTH: tl.constexpr = AXIS.chunks[J]
    START: tl.constexpr = J * AXIS.chunks[0]
    return span(START // WIDTH, WIDTH, AXIS.size, AXIS.size >= START + WIDTH)


@triton.jit
def _load_chunks(matrix, strides, down, AXIS: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(AXIS.chunks)):
        chunks += (load(matrix, down, chunk_span(AXIS, i), strides[0], strides[1]),)
    return chunks


@triton.jit
def _load_weight(weight, inner, LAYER: tl.constexpr, J: tl.constexpr):
    return load(weight, inner, chunk_span(LAYER.outputs, J), LAYER.input_stride, LAYER.output_stride)


@triton.jit
def _load_slab(weight, LAYER: tl.constexpr, J: tl.constexpr):
    slab = ()
    for i in tl.static_range(len(LAYER.inputs.chunks)):
        slab += (_load_weight(weight, chunk_span(LAYER.inputs, i), LAYER, J),)
    return slab


@triton.jit
def operand(tile, CHAIN: tl.constexpr):
    return pieces(cast(tile, CHAIN.dtype), CHAIN.arithmetic)


@triton.jit
def _operands(tiles, CHAIN: tl.constexpr):
    result = ()
    for i in tl.static_range(len(tiles)):
        result += (operand(tiles[i], CHAIN),)
    return result


@triton.jit
def hold_weights(weights, LAYERS: tl.constexpr, CHAIN: tl.constexpr):
    """Every layer's slabs, as operands."""
    held = ()
    for at in tl.static_range(len(LAYERS)):
        slabs = ()
        for j in tl.static_range(len(LAYERS[at].outputs.chunks)):
            slabs += (_operands(_load_slab(weights[at], LAYERS[at], j), CHAIN),)
        held += (slabs,)
    return held


@triton.jit
def _accumulator(LAYER: tl.constexpr, J: tl.constexpr, CHAIN: tl.constexpr):
    return zeros(CHAIN.rows, LAYER.outputs.chunks[J], LAYER.inputs.chunks[0], CHAIN.dtype, CHAIN.arithmetic)


@triton.jit
def _load_bias(bias, LAYER: tl.constexpr, J: tl.constexpr, CHAIN: tl.constexpr):
    return load_bias(bias, chunk_span(LAYER.outputs, J), LAYER.bias_stride, CHAIN.dtype)


@triton.jit
def chunk_sums(inputs, slab, bias, LAYER: tl.constexpr, J: tl.constexpr, CHAIN: tl.constexpr):
    """One output chunk before its activation, from operands."""
    running = _accumulator(LAYER, J, CHAIN)
    for i in tl.static_range(len(inputs)):
        running = multiply_add(inputs[i], slab[i], running, CHAIN.arithmetic)
    return total(running, CHAIN.arithmetic) + _load_bias(bias, LAYER, J, CHAIN)


@triton.jit
def activate_chunk(z, LAYER: tl.constexpr, J: tl.constexpr, CHAIN: tl.constexpr, HIDDEN: tl.constexpr):
    y, inside = activate(z, LAYER.activation, CHAIN.dtype, HIDDEN), chunk_span(LAYER.outputs, J)[2][None, :]
    if HIDDEN:  # an infinite input times a padded zero is NaN, and the next layer would spread it
        y = cast(tl.where(inside, y, 0.0), CHAIN.dtype)
    elif CHAIN.softmax != "":
        y = tl.where(inside, y, float("-inf"))
    return y


@triton.jit
def _stream_inputs(x, x_strides, weight, bias, down, LAYER: tl.constexpr, CHAIN: tl.constexpr):
    """The first layer's sums, for inputs too wide to hold."""
    WIDTH: tl.constexpr = LAYER.inputs.chunks[0]
    running = ()
    for j in tl.static_range(len(LAYER.outputs.chunks)):
        running += (_accumulator(LAYER, j, CHAIN),)
    RUN: tl.constexpr = steps_in_run(LAYER.inputs.size, WIDTH, CHAIN.dtype, CHAIN.arithmetic)
    earlier = running
    for step in range((LAYER.inputs.size + WIDTH - 1) // WIDTH):
        inner = span(step, WIDTH, LAYER.inputs.size, LAYER.inputs.size % WIDTH == 0)
        a, updated = operand(load(x, down, inner, x_strides[0], x_strides[1]), CHAIN), ()
        for j in tl.static_range(len(running)):
            b = operand(_load_weight(weight, inner, LAYER, j), CHAIN)
            updated += (multiply_add(a, b, running[j], CHAIN.arithmetic),)
        running = updated
        if RUN > 0 and (step + 1) % RUN == 0:
            running, earlier = end_run(running, earlier)
    if RUN > 0:
        running = end_run(running, earlier)[1]
    sums = ()
    for j in tl.static_range(len(running)):
        sums += (total(running[j], CHAIN.arithmetic) + _load_bias(bias, LAYER, j, CHAIN),)
    return sums


@triton.jit
def _run_tile(state, y, weights, biases, down, LAYERS: tl.constexpr, CHAIN: tl.constexpr):
    """From a tile of x (if streamed, of the first layer's sums) to the stored output.

    `weights` is held operands if resident. Otherwise each slab loads from L2 while the one before is used.
    """
    DEPTH: tl.constexpr = len(LAYERS)
    FIRST: tl.constexpr = 1 if CHAIN.streamed else 0
    if not CHAIN.resident and FIRST < DEPTH:
        ahead = _load_slab(weights[FIRST], LAYERS[FIRST], 0)
    for at in tl.static_range(DEPTH):
        inputs = state if at < FIRST else _operands(state, CHAIN)
        state = ()
        for j in tl.static_range(len(LAYERS[at].outputs.chunks)):
            if at < FIRST:
                z = inputs[j]
            elif CHAIN.resident:
                z = chunk_sums(inputs, weights[at][j], biases[at], LAYERS[at], j, CHAIN)
            else:
                slab = _operands(ahead, CHAIN)
                if j + 1 < len(LAYERS[at].outputs.chunks):
                    ahead = _load_slab(weights[at], LAYERS[at], j + 1)
                elif at + 1 < DEPTH:
                    ahead = _load_slab(weights[at + 1], LAYERS[at + 1], 0)
                z = chunk_sums(inputs, slab, biases[at], LAYERS[at], j, CHAIN)
            state += (activate_chunk(z, LAYERS[at], j, CHAIN, at + 1 < DEPTH),)
            if at + 1 == DEPTH and CHAIN.softmax == "":
                store(y, state[j], down, chunk_span(LAYERS[at].outputs, j), LAYERS[at].outputs.size)
    if CHAIN.softmax != "":
        state = softmax(state, CHAIN.softmax == "log_softmax")
        for j in tl.static_range(len(state)):
            store(y, state[j], down, chunk_span(LAYERS[DEPTH - 1].outputs, j), LAYERS[DEPTH - 1].outputs.size)


@triton.jit(do_not_specialize=["rows"])
def chain(x, y, weights, biases, rows: tl.int64, x_strides, LAYERS: tl.constexpr, CHAIN: tl.constexpr):
    first, stride = tl.program_id(0), tl.num_programs(0)
    down = span(first, CHAIN.rows, rows, False)
    if CHAIN.streamed:
        state = _stream_inputs(x, x_strides, weights[0], biases[0], down, LAYERS[0], CHAIN)
    else:
        state = _load_chunks(x, x_strides, down, LAYERS[0].inputs)

    if CHAIN.resident:
        held = hold_weights(weights, LAYERS, CHAIN)
        for tile in range(first, tl.cdiv(rows, CHAIN.rows).to(tl.int32), stride):
            # The next tile loads while this one is computed. Done by hand, this serves odd widths too.
            ahead = _load_chunks(x, x_strides, span(tile + stride, CHAIN.rows, rows, False), LAYERS[0].inputs)
            if not CHAIN.guarded or tl.cast(tile, tl.int64) * CHAIN.rows < rows:
                _run_tile(state, y, held, biases, span(tile, CHAIN.rows, rows, False), LAYERS, CHAIN)
            state = ahead
    else:
        _run_tile(state, y, weights, biases, down, LAYERS, CHAIN)
