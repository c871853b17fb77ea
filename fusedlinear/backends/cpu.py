"""Inference on the CPU in torch ops, in blocks of rows whose hidden state stays in cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.backends import torch_ops
from fusedlinear.planning.problem import power_of_two
from fusedlinear.private import has_onednn_linear, onednn_linear
from fusedlinear.spec import Spec

BLOCK_BYTES = 2**20  # a thread's share of one block's hidden state: about a core's L2 cache
LEAST_BLOCK_ROWS = 1024  # fewer would not repay a pass over the weights
WIDEST = 1024  # beyond this the products outweigh all that blocks can save
LONGEST_ONEDNN_SUM = 512  # oneDNN adds in one run, and on longer sums is less accurate than torch's GEMM
ONEDNN_ACTIVATIONS = ("sigmoid", "tanh")  # its ReLU turns NaN into 0


def block_rows(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> int | None:
    """The rows in a block, or None if calls like this one are best left whole."""
    shapes = [weight.shape for weight, _ in spec.pairs(params)]
    widest = max(outputs for outputs, _ in shapes)
    if spec.gated or not x.is_floating_point() or widest > WIDEST or any(0 in shape for shape in shapes):
        return None
    if sum(outputs for outputs, _ in shapes[:-1]) < shapes[-1][0]:  # copying the output would cost more
        return None
    rows = power_of_two(torch.get_num_threads() * BLOCK_BYTES // (widest * x.element_size()))
    rows = max(rows, LEAST_BLOCK_ROWS)
    return rows if x.numel() // x.shape[-1] > rows else None


def _onednn_block(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    for (weight, bias), activation in zip(spec.pairs(params), spec.activations, strict=True):
        if weight.shape[1] > LONGEST_ONEDNN_SUM:
            x = activation.apply_in_place(F.linear(x, weight, bias))
        elif activation.name in ONEDNN_ACTIVATIONS:
            x = onednn_linear(x, weight, bias, activation.name)
        else:
            x = activation.apply_in_place(onednn_linear(x, weight, bias, "none"))
    return x


def infer_in_blocks(spec: Spec, rows: int, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    y = x.new_empty(*x.shape[:-1], spec.pairs(params)[-1][0].shape[0])
    onednn, params = has_onednn_linear(x.dtype), [param.contiguous() for param in params]
    for source, target in zip(torch_ops.matrix(x).split(rows), torch_ops.matrix(y).split(rows), strict=True):
        # oneDNN generates code for each new shape, so it takes only the whole blocks.
        block = _onednn_block if onednn and len(source) == rows else torch_ops.infer
        target.copy_(block(spec, source, params))
    return y
