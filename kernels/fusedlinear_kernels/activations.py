"""Each elementwise activation beside its derivative, in float32 or float64.

`name(z, scalars, GRADE)` gives the activation. `name_backward(grad, saved, scalars)` gives the gradient of
the sum, where `saved` is the output or the sum, as fusedlinear.network.activations says.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedlinear_kernels.portable import (
    expm1,
    hardware_exp2,
    hardware_reciprocal,
    hardware_sin,
    hardware_tanh,
    log1p,
    precise_tanh,
    reduce_large_angles,
)

# How finely the result will be stored. A coarser grade allows a cheaper formula.
FULL = tl.constexpr(0)  # float32 or float64
HALF = tl.constexpr(1)  # a 16-bit type
HIDDEN_BFLOAT16 = tl.constexpr(2)  # bfloat16, and read only by the next layer

WHOLE = tl.constexpr(1.5 * 2**23)  # adding it rounds a float32 to a whole number
LOG2_E = tl.constexpr(1.4426950408889634)
SIGN_BIT = tl.constexpr(-(2**31))

# Angles beyond these take the exact reduction.
LARGE_ANGLE = tl.constexpr(8192.0)  # below it, the half turns times each part of pi are exact in float32
LARGE_HARDWARE_ANGLE = tl.constexpr(1024.0)  # below it, the instruction's own reduction is off by 1.2e-4
REDUCED_MARK = tl.constexpr(2.0**64)  # a reduced angle times this is still large, and so can be told apart


class Activation(NamedTuple):
    """What a backward kernel is told of one."""

    forward: Any
    backward: Any
    saves: str  # what `backward` reads: "output", "sum" or ""


@triton.jit
def identity(z, scalars, GRADE: tl.constexpr):
    return z


@triton.jit
def identity_backward(grad, saved, scalars):
    return grad


@triton.jit
def relu(z, scalars, GRADE: tl.constexpr):
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu_backward(grad, y, scalars):
    return tl.where(y <= 0, 0.0, grad)


@triton.jit
def _logistic(z):
    if z.dtype == tl.float64:
        y = 1 / (1 + tl.exp(-z))
    else:
        y = hardware_reciprocal(1 + hardware_exp2(z * -LOG2_E))
    return y


@triton.jit
def sigmoid(z, scalars, GRADE: tl.constexpr):
    if GRADE == HIDDEN_BFLOAT16:
        # The special-function unit is a narrow layer's bottleneck, so divide by a cubic step (1.3e-4).
        # 0.5 tanh(z / 2) + 0.5 would be cheaper still, but loses every digit of a small result.
        d = 1 + hardware_exp2(tl.minimum(z * -LOG2_E, 125.0, propagate_nan=tl.PropagateNan.ALL))
        y = (0x7EF311C7 - d.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        error = 1 - d * y
        y += y * (error + error * error)
    else:
        y = _logistic(z)
    return y


@triton.jit
def sigmoid_backward(grad, y, scalars):
    return grad * (1 - y) * y


@triton.jit
def _tanh_away_from_zero(z):
    """Near zero the subtraction cancels."""
    return 1 - 2 * hardware_reciprocal(1 + hardware_exp2(z * (2 * LOG2_E)))


@triton.jit
def tanh(z, scalars, GRADE: tl.constexpr):
    if z.dtype == tl.float64:
        y = precise_tanh(z)
    elif GRADE == FULL:
        # A minimax fit near zero. Elsewhere a positive argument keeps the subtracted term small.
        s = z * z
        fit = (0.0196649082 - 0.004769486 * s) * s - 0.0533902563
        near = z + z * (s * ((fit * s + 0.133265211) * s - 0.333330684))
        far = _tanh_away_from_zero(tl.abs(z)).to(tl.int32, bitcast=True)
        far |= z.to(tl.int32, bitcast=True) & SIGN_BIT
        y = tl.where(tl.abs(z) < 0.75, near, far.to(tl.float32, bitcast=True))
    elif GRADE == HALF:  # relative error 3e-5
        y = tl.where(tl.abs(z) < 0.0078125, z, _tanh_away_from_zero(z))
    else:
        y = hardware_tanh(z)
    return y


@triton.jit
def tanh_backward(grad, y, scalars):
    return grad * (1 - y * y)


@triton.jit
def _normal_cdf(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def gelu(z, scalars, GRADE: tl.constexpr):
    if GRADE == FULL:
        cdf = _normal_cdf(z)
    elif GRADE == HIDDEN_BFLOAT16:
        # As below, with a relative error of 3e-4 out to 5.5. This fit goes on falling, and so needs no clamp.
        t = tl.abs(z)
        fit = ((4.98815472e-03 - 2.41187071e-04 * t) * t - 4.52382976e-02) * t - 4.68181905e-01
        tail = hardware_exp2((fit * t - 1.14767513) * t - 1)
        cdf = tl.where(z < 0, tail, 1 - tail)
    else:
        # A minimax fit to log2 of the normal tail: relative error 3e-5 out to 4, and 1.4e-4 out to 6.
        t = tl.minimum(tl.abs(z), 8.0)
        fit = (2.5832006636e-05 * t - 6.5904661853e-04) * t + 7.4964450275e-03
        fit = ((fit * t - 5.2051452999e-02) * t - 4.6013615584e-01) * t - 1.1507474349
        tail = hardware_exp2(fit * t - 1)
        cdf = tl.where(z < 0, tl.where(z < -8, 0.0, tail), 1 - tail)
    return z * cdf


@triton.jit
def gelu_backward(grad, z, scalars):
    return grad * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)


@triton.jit
def _gelu_tanh_gate(z):
    # (1 + tanh(u)) / 2 is the logistic function of 2u.
    return _logistic(1.5957691216057308 * z * (1 + 0.044715 * z * z))


@triton.jit
def gelu_tanh(z, scalars, GRADE: tl.constexpr):
    return z * _gelu_tanh_gate(z)


@triton.jit
def gelu_tanh_backward(grad, z, scalars):
    gate = _gelu_tanh_gate(z)
    return grad * (gate + z * gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * z * z))


@triton.jit
def silu(z, scalars, GRADE: tl.constexpr):
    return z * _logistic(z)


@triton.jit
def silu_backward(grad, z, scalars):
    gate = _logistic(z)
    return grad * gate * (1 + z * (1 - gate))


@triton.jit
def leaky_relu(z, scalars, GRADE: tl.constexpr):
    return tl.where(z > 0, z, z * scalars[0])


@triton.jit
def leaky_relu_backward(grad, z, scalars):
    return tl.where(z > 0, grad, grad * scalars[0])


@triton.jit
def exp_minus_one(z, GRADE: tl.constexpr):
    if GRADE == FULL:
        y = expm1(z)
    elif GRADE == HALF:  # a series where the subtraction would cancel: relative error 4e-5
        y = tl.where(tl.abs(z) < 0.1, z + z * z * (0.5 + z * 0.16666667), hardware_exp2(z * LOG2_E) - 1)
    else:  # its first term alone: relative error 5e-4
        y = tl.where(tl.abs(z) < 0.00048828125, z, hardware_exp2(z * LOG2_E) - 1)
    return y


@triton.jit
def elu(z, scalars, GRADE: tl.constexpr):
    return tl.where(z > 0, z, exp_minus_one(z, GRADE) * scalars[0])


@triton.jit
def elu_backward(grad, z, scalars):
    return tl.where(z <= 0, grad * tl.exp(z) * scalars[0], grad)


@triton.jit
def softplus(z, scalars, GRADE: tl.constexpr):
    scaled = z * scalars[0]
    return tl.where(scaled > scalars[1], z, log1p(tl.exp(scaled)) / scalars[0])


@triton.jit
def softplus_backward(grad, z, scalars):
    scaled = z * scalars[0]
    return tl.where(scaled > scalars[1], grad, grad * _logistic(scaled))


@triton.jit
def _fold(angle, SHIFT: tl.constexpr):
    """The angle within a quarter turn of zero whose sine is sin(angle + SHIFT pi), up to LARGE_ANGLE."""
    # The lowest bit is the parity of the half turns.
    rounded = angle * 0.3183098861837907 + WHOLE if SHIFT == 0 else angle * 0.3183098861837907 + SHIFT + WHOLE
    whole = rounded - WHOLE - SHIFT
    # Pi in three parts, so that the subtraction loses nothing.
    r = ((angle - whole * 3.140625) - whole * 9.67502593994140625e-4) - whole * 1.509957990978376e-7
    sign = rounded.to(tl.int32, bitcast=True) << 31
    return (r.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def _folded_sine(r):
    """A minimax fit within a quarter turn of zero."""
    s = r * r
    return r + r * s * (((2.6019453207e-6 * s - 1.9807941968e-4) * s + 8.3330447689e-3) * s - 0.1666665877)


@triton.jit
def sin(z, scalars, GRADE: tl.constexpr):
    angle = z * scalars[0]
    if z.dtype == tl.float64:
        y = tl.sin(angle)
    elif GRADE == FULL:
        y = _folded_sine(_fold(reduce_large_angles(angle, LARGE_ANGLE, False, 1.0), 0))
    else:
        # The instruction is off by a float32 rounding of the angle, which shows in a large one's output.
        if GRADE == HALF:
            angle = reduce_large_angles(angle, LARGE_ANGLE, False, 1.0)
            turns = angle * 0.15915494309189535 + WHOLE - WHOLE
            angle = (angle - turns * 6.28125) - turns * 1.9353071795864769e-3
        else:
            angle = reduce_large_angles(angle, LARGE_HARDWARE_ANGLE, False, 1.0)
        # It is also off by 1e-6 near zero, where an angle is its own sine.
        y = tl.where(tl.abs(angle) < 0.015625, angle, hardware_sin(angle))
    return y


@triton.jit
def cos(angle):
    if angle.dtype == tl.float64:
        cosine = tl.cos(angle)
    else:
        # A reduced angle has had its quarter turn added, so it must not be folded again.
        angle = reduce_large_angles(angle, LARGE_ANGLE, True, REDUCED_MARK)
        cosine = _folded_sine(
            tl.where(tl.abs(angle) > LARGE_ANGLE, angle * (1 / REDUCED_MARK), _fold(angle, 0.5))
        )
    return cosine


@triton.jit
def sin_backward(grad, z, scalars):
    return grad * cos(z * scalars[0]) * scalars[0]


@triton.jit
def step(z, scalars, GRADE: tl.constexpr):
    return tl.where(z >= 0, 1.0, tl.where(z < 0, 0.0, z))


@triton.jit
def step_backward(grad, saved, scalars):
    return tl.zeros_like(grad)
