"""Loads, stores and products of tiles, shared by every kernel.

A span is one axis of a tile: (start, positions in the tile, which of them lie inside the matrix).
An operand is a tuple of pieces that sum to a tile. ARITHMETIC says how operands are multiplied:

    "native"  one piece, multiplied in its own type
    "tf32"    one float32 piece rounded to TF32, on tensor cores
    "split"   float32 as three bfloat16 pieces, on tensor cores at float32 accuracy
    "vector"  one row of one piece, on plain multiply-add units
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

# Each addition to an accumulator rounds at the size of the whole sum, so a long sum is made in RUNS runs.
RUNS = tl.constexpr(16)
LONGEST_SPLIT_SUM = tl.constexpr(2048)  # terms in one run; the accumulator takes them 32 or more at a time
LONGEST_PLAIN_SUM = tl.constexpr(256)  # here it takes them one by one


@triton.jit
def span(block, BLOCK: tl.constexpr, size, WHOLE: tl.constexpr):
    """The `block`th BLOCK positions of an axis. WHOLE promises that all are inside, and saves the mask."""
    start = tl.cast(block, tl.int64) * BLOCK
    positions = tl.arange(0, BLOCK)
    if WHOLE:
        inside = tl.full((BLOCK,), 1, tl.int1)
    else:
        inside = positions < tl.minimum(-start + size, BLOCK).to(tl.int32)
    return start, positions, inside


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
def store(matrix, tile, down, across, stride_down):
    addresses = _addresses(matrix, down, across, stride_down, 1)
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
        operand = (high, middle, to_bfloat16_in_pairs(low, False))
    elif ARITHMETIC == "tf32":
        # Tensor cores would truncate, which more than doubles the error.
        operand = (tl.where(tl.abs(tile) < LARGEST_TF32, round_bits(tile, 13), tile),)
    else:
        operand = (tile,)
    return operand


@triton.jit
def transposed(operand):
    result = ()
    for piece in tl.static_range(len(operand)):
        result += (tl.trans(operand[piece]),)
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


@triton.constexpr_function
def steps_in_run(terms, step_terms, dtype, arithmetic):
    """How many steps of a sum go between calls of `end_run`, or 0 if one run is accurate enough.

    Coarser types lose more in their own rounding, and "vector" keeps many short sums side by side.
    """
    if arithmetic == "split":
        is_long = terms > LONGEST_SPLIT_SUM.value
    else:
        is_long = arithmetic == "native" and dtype.primitive_bitwidth > 16 and terms > LONGEST_PLAIN_SUM.value
    return -(-terms // (step_terms * RUNS.value)) if is_long else 0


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
