"""From finished products to a layer's output. Every form of kernel ends here."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.activations import FULL, HALF, HIDDEN_BFLOAT16
from fusedlinear_kernels.portable import cast, widen
from fusedlinear_kernels.tiles import load_vector


class Activation(NamedTuple):
    forward: Any  # device functions from activations.py
    backward: Any
    scalars: tuple[float, ...]
    saves: str  # what `backward` reads: "output", "sum" or ""


@triton.jit
def load_bias(bias, columns, stride, DTYPE: tl.constexpr):
    """A row to add to a tile. Minus zero adds nothing, and compiles to nothing."""
    if bias is None:
        row = tl.full((1, 1), -0.0, tl.float32)
    else:
        row = widen(cast(load_vector(bias, columns, stride), DTYPE))[None, :]
    return row


@triton.jit
def activate(z, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, HIDDEN: tl.constexpr):
    """The activation of `z`, as exact as storing it in DTYPE needs."""
    if DTYPE.primitive_bitwidth > 16:
        y = ACTIVATION.forward(z, ACTIVATION.scalars, FULL)
    elif HIDDEN and tl.bfloat16 == DTYPE:
        y = ACTIVATION.forward(z, ACTIVATION.scalars, HIDDEN_BFLOAT16)
    else:
        y = ACTIVATION.forward(z, ACTIVATION.scalars, HALF)
    return y


@triton.jit
def finish(products, biases, bias_strides, columns, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr):
    """(output, *sums) of a layer, from its one product, or from a gated layer's two."""
    sums = ()  # type: tuple[Any, ...]
    for branch in tl.static_range(len(products)):
        sums += (products[branch] + load_bias(biases[branch], columns, bias_strides[branch], DTYPE),)
    y = activate(sums[0], ACTIVATION, DTYPE, False)
    if len(products) == 2:
        y *= sums[1]
    return (y,) + sums


@triton.jit
def softmax(chunks, LOG: tl.constexpr):
    """Softmax along rows that are held as chunks, with minus infinity in their padding."""
    peak = tl.max(chunks[0], 1, keep_dims=True)
    for j in tl.static_range(1, len(chunks)):
        peak = tl.maximum(peak, tl.max(chunks[j], 1, keep_dims=True))
    mass = tl.zeros_like(peak)
    for j in tl.static_range(len(chunks)):
        mass += tl.sum(tl.exp(chunks[j] - peak), 1, keep_dims=True)
    result = ()
    for j in tl.static_range(len(chunks)):
        if LOG:
            result += (chunks[j] - peak - tl.log(mass),)
        else:
            result += (tl.exp(chunks[j] - peak) / mass,)
    return result
