"""Loads, stores and products of tiles, shared by every kernel.

A span is one axis of a tile: (start, positions in the tile, which of them lie inside the matrix).
An operand is a tuple of pieces that sum to a tile. ARITHMETIC says how operands are multiplied:

    "native"  one piece, multiplied in its own type
    "tf32"    one float32 piece rounded to TF32, on tensor cores
    "split"   float32 as three bfloat16 pieces, on tensor cores at float32 accuracy
    "vector"  one row of one piece, on plain multiply-add units
    "scalar"  tiles one column wide times single weights, on the same units; the generator writes these out
"""

import triton
import triton.language as tl

from fusedlinear_kernels.portable import (
    cast,
    dot,
    from_bfloat16_in_pairs,
    round_bits,
    to_bfloat16_in_pairs,
    widen,
)

LARGEST_TF32 = tl.constexpr(3.4011621342146535e38)
INFINITY_TO_ONE = tl.constexpr(0x40000000)  # the one bit in which they differ


@triton.jit
def columns(start, SIZE: tl.constexpr, stop, WHOLE: tl.constexpr):
    """SIZE positions of an axis that ends at `stop`. WHOLE promises that all are inside: no mask."""
    start = tl.cast(start, tl.int64)
    positions = tl.arange(0, SIZE)
    if WHOLE:
        inside = tl.full((SIZE,), 1, tl.int1)
    else:
        inside = positions < tl.minimum(-start + stop, SIZE).to(tl.int32)
    return start, positions, inside


@triton.jit
def span(block, BLOCK: tl.constexpr, size, WHOLE: tl.constexpr):
    """The `block`th BLOCK positions of an axis."""
    return columns(tl.cast(block, tl.int64) * BLOCK, BLOCK, size, WHOLE)


@triton.jit
def gathered(positions, inside):
    """The span of any positions."""
    return tl.cast(0, tl.int64), positions, inside


@triton.jit
def lane_bits(words, SIZE: tl.constexpr):
    """A truth value for each lane, from the word of 16 bits that it shares with its neighbours."""
    lanes = tl.arange(0, SIZE)
    return ((lanes * 0 + words) >> (lanes % 16)) & 1 != 0


@triton.jit
def first_column(tile):
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == 0, tile, 0.0), 1, keep_dims=True)


@triton.jit
def _addresses(matrix, down, across, stride_down, stride_across):
    # One scalar for the corner leaves offsets that the assembler can fold into its instructions.
    corner = matrix + (down[0] * stride_down + across[0] * stride_across)
    return (
        corner + down[1].to(tl.int64)[:, None] * stride_down + across[1].to(tl.int64)[None, :] * stride_across
    )


@triton.jit
def load(matrix, down, across, stride_down, stride_across):
    """A tile, with zeros outside the matrix."""
    addresses = _addresses(matrix, down, across, stride_down, stride_across)
    return tl.load(addresses, down[2][:, None] & across[2][None, :], 0.0)


@triton.jit
def store(matrix, tile, down, across, stride_down, stride_across):
    addresses = _addresses(matrix, down, across, stride_down, stride_across)
    tl.store(addresses, cast(tile, matrix.dtype.element_ty), down[2][:, None] & across[2][None, :])


@triton.jit
def load_vector(vector, along, stride):
    return tl.load(vector + (along[0] + along[1]) * stride, along[2], 0.0)


@triton.jit
def pieces(tile, ARITHMETIC: tl.constexpr):
    """A tile as an operand."""
    if ARITHMETIC == "split":
        # An infinity goes in the low piece, which meets only the other operand's high piece, and leaves its
        # sign in the high piece. There it would meet zeros and corrections of either sign, and make NaN.
        infinite, bits = tl.abs(tile) == float("inf"), tile.to(tl.int32, bitcast=True)
        finite = tl.where(infinite, bits ^ INFINITY_TO_ONE, bits).to(tl.float32, bitcast=True)
        high = to_bfloat16_in_pairs(finite, True)
        rest = finite - from_bfloat16_in_pairs(high)
        middle = to_bfloat16_in_pairs(rest, False)
        low = tl.where(infinite, finite * float("inf"), rest - from_bfloat16_in_pairs(middle))
        parts = (high, middle, to_bfloat16_in_pairs(low, False))
    elif ARITHMETIC == "tf32":
        # Tensor cores would truncate, which more than doubles the error.
        parts = (tl.where(tl.abs(tile) < LARGEST_TF32, round_bits(tile, 13), tile),)
    else:
        parts = (tile,)
    return parts


@triton.jit
def operand(tile, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr):
    return pieces(cast(tile, DTYPE), ARITHMETIC)


@triton.jit
def transposed(parts):
    result = ()
    for piece in tl.static_range(len(parts)):
        result += (tl.trans(parts[piece]),)
    return result


@triton.jit
def zeros(M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr):
    """An accumulator for (M, K) by (K, N) products of DTYPE. Read it with `total`."""
    return tl.zeros(
        (K if ARITHMETIC == "vector" else M, N), tl.float64 if tl.float64 == DTYPE else tl.float32
    )


@triton.jit
def multiply_add(a, b, running, ARITHMETIC: tl.constexpr):
    if ARITHMETIC == "split":
        # Six of the nine products matter; the smallest go first. Tensor cores truncate as they add,
        # so the running sum is added outside them.
        part = dot(a[2], b[0], tl.zeros_like(running), None)
        part = dot(a[0], b[2], part, None)
        part = dot(a[1], b[1], part, None)
        part = dot(a[1], b[0], part, None)
        part = dot(a[0], b[1], part, None)
        running += dot(a[0], b[0], part, None)
    elif ARITHMETIC == "vector":
        running += tl.trans(widen(a[0])) * widen(b[0])
    else:
        running = dot(a[0], b[0], running, "tf32" if ARITHMETIC == "tf32" else "ieee")
    return running


@triton.jit
def end_run(running, earlier):
    """(fresh accumulators, the sums of all runs so far), from a tuple of each."""
    fresh, sums = (), ()
    for at in tl.static_range(len(running)):
        fresh += (tl.zeros_like(running[at]),)
        sums += (earlier[at] + running[at],)
    return fresh, sums


@triton.jit
def total(running, ARITHMETIC: tl.constexpr):
    if ARITHMETIC == "vector":
        running = tl.sum(running, 0, keep_dims=True)
    return running
