"""A pass that turns x and the weights into aligned operands, so that the matmul's inner loop stays plain."""

import triton
import triton.language as tl

from fusedlinear_kernels.tiles import load, pieces, span, store


@triton.jit
def _stage_block(source, target, block, rows, strides, K: tl.constexpr, PADDED_K: tl.constexpr,
                 BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, ARITHMETIC: tl.constexpr):  # fmt: skip
    steps = (PADDED_K + BLOCK_K - 1) // BLOCK_K
    down = span(block // steps, BLOCK_M, rows, False)
    tile = load(source, down, span(block % steps, BLOCK_K, K, K % BLOCK_K == 0), strides[0], strides[1])
    operand = pieces(tile, ARITHMETIC)
    across = span(block % steps, BLOCK_K, PADDED_K, PADDED_K % BLOCK_K == 0)
    for piece in tl.static_range(len(operand)):
        store(target + piece * PADDED_K, operand[piece], down, across, len(operand) * PADDED_K)


@triton.jit(do_not_specialize=["rows"])
def stage(
    x, weights, staged_x, staged_weights, rows: tl.int64, n, x_strides, weight_strides,
    K: tl.constexpr, PADDED_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, ARITHMETIC: tl.constexpr,
):  # fmt: skip
    """A staged row is its pieces side by side, each padded with zeros to PADDED_K."""
    block = tl.program_id(0)
    weight_blocks = tl.cdiv(n, BLOCK_M) * ((PADDED_K + BLOCK_K - 1) // BLOCK_K)
    if block >= len(weights) * weight_blocks:
        block -= len(weights) * weight_blocks
        _stage_block(x, staged_x, block, rows, x_strides, K, PADDED_K, BLOCK_M, BLOCK_K, ARITHMETIC)
    else:
        for branch in tl.static_range(len(weights)):
            if block // weight_blocks == branch:
                _stage_block(weights[branch], staged_weights[branch], block % weight_blocks, n,
                             weight_strides[branch], K, PADDED_K, BLOCK_M, BLOCK_K, ARITHMETIC)  # fmt: skip
