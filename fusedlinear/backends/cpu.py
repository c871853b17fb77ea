"""Inference on the CPU in torch ops, arranged so that the hidden state stays in cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.backends import torch_ops
from fusedlinear.spec import Spec

# A thread's share of one hidden block. Two of them and the weights fit the L2 cache of any recent core.
BLOCK_BYTES = 256 * 1024
# Fewer rows than this would not repay a pass over the weights.
LEAST_BLOCK_ROWS = 1024


def block_rows(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> int | None:
    """The rows in a block, or None if this call is best left whole."""
    widest = max(weight.shape[0] for weight, _ in spec.pairs(params))
    if widest == 0 or x.numel() == 0 or (spec.depth == 1 and not spec.gated):
        return None
    rows = torch.get_num_threads() * BLOCK_BYTES // (widest * x.element_size())
    rows = max(rows, LEAST_BLOCK_ROWS)
    return rows if x.numel() // x.shape[-1] > 2 * rows else None


def infer_in_blocks(spec: Spec, rows: int, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    y = x.new_empty(*x.shape[:-1], spec.pairs(params)[-1][0].shape[0])
    for source, target in zip(torch_ops.matrix(x).split(rows), torch_ops.matrix(y).split(rows), strict=True):
        target.copy_(torch_ops.infer(spec, source, params))
    return y
