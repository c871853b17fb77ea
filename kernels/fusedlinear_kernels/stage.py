"""A pass that turns a layer's input and weights into aligned operands, to keep the matmul's loop plain."""

import triton
import triton.language as tl

from fusedlinear_kernels.tiles import load, pieces, span, store


@triton.jit
def _spans(
    block, rows, K: tl.constexpr, PADDED_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
):
    """A block's rows, its columns in the source, and its columns in the target."""
    steps = (PADDED_K + BLOCK_K - 1) // BLOCK_K
    inner = span(block % steps, BLOCK_K, K, K % BLOCK_K == 0)
    across = span(block % steps, BLOCK_K, PADDED_K, PADDED_K % BLOCK_K == 0)
    return span(block // steps, BLOCK_M, rows, False), inner, across


@triton.jit
def _store_pieces(target, tile, down, across, PADDED_K: tl.constexpr, ARITHMETIC: tl.constexpr):
    parts = pieces(tile, ARITHMETIC)
    for piece in tl.static_range(len(parts)):
        store(target + piece * PADDED_K, parts[piece], down, across, len(parts) * PADDED_K, 1)


@triton.jit(do_not_specialize=["rows"])
def stage(
    call, weights, staged_x, staged_weights, rows: tl.int64, n, weight_strides,
    K: tl.constexpr, PADDED_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    ARITHMETIC: tl.constexpr, PROLOGUE: tl.constexpr,
):  # fmt: skip
    """A staged row is its pieces side by side, each padded with zeros to PADDED_K."""
    block = tl.program_id(0)
    weight_blocks = tl.cdiv(n, BLOCK_M) * ((PADDED_K + BLOCK_K - 1) // BLOCK_K)
    if block >= len(weights) * weight_blocks:
        down, inner, across = _spans(
            block - len(weights) * weight_blocks, rows, K, PADDED_K, BLOCK_M, BLOCK_K
        )
        _store_pieces(staged_x, PROLOGUE((), call, 0, down, inner), down, across, PADDED_K, ARITHMETIC)
    else:
        down, inner, across = _spans(block % weight_blocks, n, K, PADDED_K, BLOCK_M, BLOCK_K)
        for branch in tl.static_range(len(weights)):
            if block // weight_blocks == branch:
                strides = weight_strides[branch]
                tile = load(weights[branch], down, inner, strides[1], strides[2])
                _store_pieces(staged_weights[branch], tile, down, across, PADDED_K, ARITHMETIC)
