"""Every difference between compiled Triton and its interpreter.

The interpreter has no bfloat16 arithmetic, truncates when it casts to bfloat16, and has neither
libdevice nor assembly.
"""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import num_threads

from fusedlinear_kernels import angles

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LARGEST_BFLOAT16 = tl.constexpr(3.3895313892515355e38)


@triton.jit
def round_bits(value, DROPPED: tl.constexpr):
    """Round float32 to nearest even, clearing its low bits. A NaN may not survive."""
    bits = value.to(tl.int32, bitcast=True)
    bits += (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)
    return (bits & -(1 << DROPPED)).to(tl.float32, bitcast=True)


@triton.jit
def widen(value):
    """To the accumulator's type: float32, or float64 for float64."""
    if INTERPRETED and value.dtype == tl.bfloat16:
        wide = (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif value.dtype == tl.float64:
        wide = value
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def cast(value, DTYPE: tl.constexpr):
    """To any floating type, rounding to nearest even."""
    if value.dtype == DTYPE:
        result = value
    elif tl.int8 == DTYPE or tl.int1 == DTYPE:  # a truth value
        result = (widen(value) != 0).to(DTYPE)
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        wide = widen(value)
        bits = tl.where(wide == wide, round_bits(wide, 16).to(tl.int32, bitcast=True) >> 16, 0x7FFF)
        result = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = widen(value).to(DTYPE)
    return result


@triton.jit
def to_bfloat16_in_pairs(value, SATURATE: tl.constexpr):
    """From float32, two to an instruction. If SATURATE, what would round to infinity stays finite."""
    if INTERPRETED:
        if SATURATE:
            value = tl.clamp(value, -LARGEST_BFLOAT16, LARGEST_BFLOAT16, propagate_nan=tl.PropagateNan.ALL)
        result = cast(value, tl.bfloat16)
    else:
        CONVERT: tl.constexpr = "cvt.rn.satfinite.bf16x2.f32" if SATURATE else "cvt.rn.bf16x2.f32"
        result = tl.inline_asm_elementwise(CONVERT + " $0, $2, $1;", "=r,f,f", [value], tl.bfloat16, True, 2)
    return result


@triton.jit
def from_bfloat16_in_pairs(value):
    """To float32. Triton would first move the upper one of each pair to a register of its own."""
    if INTERPRETED:
        wide = widen(value)
    else:
        wide = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=&r,=r,r", [value], tl.float32, True, 2
        )
    return wide


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def packed(value):
    """The same values. Hidden from the optimiser, 16-bit ones stay two to a register while they wait."""
    if not INTERPRETED and value.dtype.primitive_bitwidth == 16:
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 2)
    return value


@triton.jit
def finished(sums):
    """The same sums, once their product is complete.

    Triton would leave it running into a loop's next turn. If its left operand is in registers, Hopper
    assemblers before 13.3 may then overwrite that operand (Triton issue 9433).
    """
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums


if INTERPRETED:

    def _through_numpy(function):
        def apply(value, *constants):
            result = value * 1.0
            result.handle.data = function(result.handle.data, *[getattr(c, "value", c) for c in constants])
            return result

        return apply

    def _within_ulps(function, ulps):
        """A float32 instruction that flushes subnormals, with errors spread over all that PTX allows it."""

        def apply(z):
            exact = function(z.astype(np.float64))
            hashed = (z.view(np.uint32).astype(np.uint64) * 0x9E3779B1 % 2**32) / 2**31 - 1
            # Rounding adds the last half ulp. Powers of two come out exact.
            significand, exponent = np.frexp(exact)
            error = np.where(abs(significand) > 0.5, hashed * (ulps - 0.5) * 2.0**-24, 0)
            result = np.ldexp(significand + error, exponent).astype(np.float32)
            return np.where(abs(result) < np.finfo(np.float32).tiny, result * 0, result)

        return _through_numpy(apply)

    @_through_numpy
    def reduce_large_angles(angle, limit, cosine, scale):
        reduced = np.arcsin((np.cos if cosine else np.sin)(angle.astype(np.float64))) * scale
        return np.where(abs(angle) > limit, reduced.astype(np.float32), angle)

    def _of_two_tiles(function):
        return lambda a, b: _through_numpy(function)(a, b.handle.data)

    precise_tanh, sinh, cosh = map(_through_numpy, (np.tanh, np.sinh, np.cosh))
    atan, asinh, atanh = map(_through_numpy, (np.arctan, np.arcsinh, np.arctanh))
    exp, exp2, expm1 = map(_through_numpy, (np.exp, np.exp2, np.expm1))
    log, log2, log10, log1p = map(_through_numpy, (np.log, np.log2, np.log10, np.log1p))
    sqrt, rsqrt, rint = map(_through_numpy, (np.sqrt, lambda z: 1 / np.sqrt(z), np.rint))
    tile_power, tile_atan2 = map(_of_two_tiles, (np.power, np.arctan2))
    # Tests meet the whole of each instruction's documented error.
    hardware_exp2, hardware_reciprocal = _within_ulps(np.exp2, 2), _within_ulps(np.reciprocal, 1)
    hardware_sin = _through_numpy(lambda z: np.sin(z * np.float32(1 - 2.0**-23)) + np.float32(2.0**-20.5))
    hardware_tanh = _through_numpy(lambda z: np.tanh(z) * np.float32(1 - 2.0**-11))
else:
    precise_tanh, sinh, cosh = libdevice.tanh, libdevice.sinh, libdevice.cosh
    atan, asinh, atanh = libdevice.atan, libdevice.asinh, libdevice.atanh
    exp, exp2, expm1 = libdevice.exp, libdevice.exp2, libdevice.expm1
    log, log2, log10, log1p = libdevice.log, libdevice.log2, libdevice.log10, libdevice.log1p
    sqrt, rsqrt, rint = tl.sqrt, libdevice.rsqrt, libdevice.rint
    tile_power, tile_atan2 = libdevice.pow, libdevice.atan2

    @triton.jit
    def reduce_large_angles(angle, LIMIT: tl.constexpr, COSINE: tl.constexpr, SCALE: tl.constexpr):
        """Each angle beyond LIMIT becomes SCALE times the arcsine of its sine, or of its COSINE."""
        GROUP: tl.constexpr = angles.group_size(angle.numel, num_threads())
        ASSEMBLY: tl.constexpr = angles.reduction(GROUP, LIMIT, COSINE, SCALE)
        return tl.inline_asm_elementwise(
            ASSEMBLY, angles.constraints(GROUP), [angle], tl.float32, True, GROUP
        )

    # Triton's own exponential and division add range checks to keep subnormals, which these flush to zero.
    @triton.jit
    def hardware_exp2(z):
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)

    @triton.jit
    def hardware_reciprocal(z):
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)

    @triton.jit
    def hardware_sin(z):
        return tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)

    @triton.jit
    def hardware_tanh(z):
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)
