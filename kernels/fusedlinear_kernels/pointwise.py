"""The elementwise functions that are more than one expression, and are not named activations."""

import triton
import triton.language as tl

from fusedlinear_kernels.activations import exp_minus_one
from fusedlinear_kernels.portable import exp, log1p, tile_atan2, tile_power


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _as_tiles(a, b):
    """Either may be a number, or a tile that has yet to broadcast."""
    ones = tl.zeros_like(a * b) + 1
    return a * ones, b * ones


@triton.jit
def power(base, exponent):
    base, exponent = _as_tiles(base, exponent)
    return tile_power(base, exponent)


@triton.jit
def atan2(y, x):
    y, x = _as_tiles(y, x)
    return tile_atan2(y, x)


@triton.jit
def lerp(start, end, weight):
    """From the nearer end, so that a weight of 0 or 1 is exact."""
    return tl.where(
        weight * weight < 0.25, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


@triton.jit
def sign(z):
    return tl.where(z > 0, 1.0, tl.where(z < 0, -1.0, 0.0)).to(z.dtype)


@triton.jit
def mish(z):
    # With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2). Beyond 20 that rounds to 1.
    e = exp(minimum(z, 20.0))
    n = e * (e + 2)
    return z * (n / (n + 2))


@triton.jit
def celu(z, alpha, GRADE: tl.constexpr):
    return tl.where(z > 0, z, exp_minus_one(z / alpha, GRADE) * alpha)


@triton.jit
def selu(z, GRADE: tl.constexpr):
    return tl.where(z > 0, z * 1.0507009873554805, exp_minus_one(z, GRADE) * 1.7580993408473766)


@triton.jit
def hardsigmoid(z):
    return minimum(maximum(z + 3, 0.0), 6.0) * 0.16666666666666666


@triton.jit
def logsigmoid(z):
    return minimum(z, 0.0) - log1p(exp(-tl.abs(z)))
