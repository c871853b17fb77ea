"""Every difference between compiled Triton and its interpreter.

The interpreter has no bfloat16 arithmetic, truncates when it casts to bfloat16, and has no libdevice.
"""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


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
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        wide = widen(value)
        bits = tl.where(wide == wide, round_bits(wide, 16).to(tl.int32, bitcast=True) >> 16, 0x7FFF)
        result = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = widen(value).to(DTYPE)
    return result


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


if INTERPRETED:

    def _through_numpy(function):
        def apply(value):
            result = value + 0.0
            result.handle.data = function(result.handle.data)
            return result

        return apply

    tanh, expm1, log1p = map(_through_numpy, (np.tanh, np.expm1, np.log1p))
    # Tests meet the whole of each instruction's documented error.
    hardware_sin = _through_numpy(lambda z: np.sin(z * np.float32(1 - 2.0**-23)) + np.float32(2.0**-20.5))
    hardware_tanh = _through_numpy(lambda z: np.tanh(z) * np.float32(1 - 2.0**-11))
else:
    tanh, expm1, log1p = libdevice.tanh, libdevice.expm1, libdevice.log1p

    @triton.jit
    def hardware_sin(z):
        return tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)

    @triton.jit
    def hardware_tanh(z):
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)
