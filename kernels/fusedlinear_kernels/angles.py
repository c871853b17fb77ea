"""Exact reduction of large float32 angles (Payne and Hanek's method), behind a branch that is rarely taken.

It is written in PTX because Triton branches only for a whole tile, after a barrier, and libdevice inlines
its slow path at every element. Here a thread tests a group of its angles at once, and one loop serves them.
"""

import math

import triton
import triton.language as tl

# floor(2^168 / (2 pi)): 64 bits beyond the last place of the largest float32, which is 2^104.
TURNS_PER_RADIAN = tl.constexpr(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F)
LARGEST_GROUP = tl.constexpr(32)


@triton.constexpr_function
def group_size(elements, threads):
    """No more than a thread holds, or Triton would fill the group with arbitrary values."""
    return max(1, min(LARGEST_GROUP.value, elements // threads))


@triton.constexpr_function
def constraints(group):
    return ",".join(["=f"] * group + ["f"] * group)


@triton.constexpr_function
def reduction(group, limit, cosine, scale):
    """The assembly behind `portable.reduce_large_angles`, for `group` angles."""
    words = [hex(TURNS_PER_RADIAN.value >> shift & 0xFFFFFFFF) for shift in range(0, 192, 32)]
    threshold, radians = f"{limit:.17e}", f"{scale * math.tau / 2**64:.17e}"
    angles = [f"angle{at}" for at in range(group)]
    lines = [
        "{",
        f".reg .f32 {', '.join(angles)}, peak, size, reduced;",
        ".reg .b32 left, bits, shift, low, middle, high, digits;",
        ".reg .b64 window, part, turns;",
        ".reg .f64 wide;",
        ".reg .pred flag;",
        *[f"mov.f32 {angle}, ${group + at};" for at, angle in enumerate(angles)],
        "abs.f32 peak, angle0;",
        *[f"abs.f32 size, {angle}; max.f32 peak, peak, size;" for angle in angles[1:]],
        f"setp.gt.f32 flag, peak, {threshold};",
        "@!flag bra reduced_${:uid};",
        f"mov.b32 left, {group};",
        "reduce_${:uid}:",
        '.pragma "nounroll";',
        # The 64 bits of 1 / (2 pi) that give a fraction of a turn at this exponent, from three of its words.
        "mov.b32 bits, angle0; bfe.u32 shift, bits, 23, 8; sub.u32 shift, 254, shift;",
        f"mov.b32 low, {words[0]}; mov.b32 middle, {words[1]}; mov.b32 high, {words[2]};",
        *[
            f"setp.ge.u32 flag, shift, {32 * at}; @flag mov.b32 low, {words[at]};"
            f"@flag mov.b32 middle, {words[at + 1]}; @flag mov.b32 high, {words[at + 2]};"
            for at in (1, 2, 3)
        ],
        "shf.r.wrap.b32 low, low, middle, shift; shf.r.wrap.b32 high, middle, high, shift;",
        "mov.b64 window, {low, high};",
        # Times the signed significand. Whole turns overflow and vanish. A cosine is a quarter turn ahead.
        "and.b32 digits, bits, 0x7fffff; or.b32 digits, digits, 0x800000;",
        "setp.lt.s32 flag, bits, 0; @flag neg.s32 digits, digits;",
        f"cvt.s64.s32 turns, digits; mad.lo.s64 turns, turns, window, {hex(2**62 if cosine else 0)};",
        # Beyond a quarter turn either way, half a turn less the angle has the same sine.
        f"add.s64 part, turns, {hex(2**62)}; setp.lt.s64 flag, part, 0;",
        f"@flag neg.s64 turns, turns; @flag xor.b64 turns, turns, {hex(2**63)};",
        f"cvt.rn.f64.s64 wide, turns; mul.f64 wide, wide, {radians}; cvt.rn.f32.f64 reduced, wide;",
        "fma.rn.f32 reduced, angle0, 0f00000000, reduced;",  # NaN for an infinite angle
        f"abs.f32 size, angle0; setp.gt.f32 flag, size, {threshold};",
        "selp.f32 reduced, reduced, angle0, flag;",
        # Registers cannot be indexed, so the angles move up by one place each time round.
        *[f"mov.f32 {to}, {source};" for to, source in zip(angles, [*angles[1:], "reduced"], strict=True)],
        "sub.u32 left, left, 1; setp.ne.u32 flag, left, 0;",
        "@flag bra reduce_${:uid};",
        "reduced_${:uid}:",
        *[f"mov.f32 ${at}, {angle};" for at, angle in enumerate(angles)],
        "}",
    ]
    return "\n".join(lines)
