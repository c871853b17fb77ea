"""From tensors to the planner's description of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.network.chain import Chain
from fusedlinear.planning.problem import ALIGNMENT, Layer, Layout, Problem, power_of_two
from fusedlinear.runtime.checks import compute_dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: Tensor) -> Layout:
    """Of a vector or a matrix."""
    dense = (tensor.shape[1], 1) if tensor.dim() == 2 else (1,)
    strides = dense if tensor.is_contiguous() else tensor.stride()  # a size of 1 may have any stride
    return Layout(dtype_name(tensor.dtype), strides, tensor.data_ptr() % ALIGNMENT == 0)


def rows_layout(tensor: Tensor) -> Layout | None:
    """The layout of a tensor's rows, or None if no one stride steps through its leading dimensions."""
    try:
        return layout_of(tensor.view(-1, tensor.shape[-1]))
    except RuntimeError:
        return None


def dense_layout(tensor: Tensor) -> Layout:
    """Of a fresh copy of a tensor's rows."""
    return Layout(dtype_name(tensor.dtype), (tensor.shape[-1], 1))


def problem_of(spec: Chain, x: Tensor, params: Sequence[Tensor], keep_sums: bool = False) -> Problem:
    """If `rows_layout(x)` is None, the problem is that of a contiguous copy of x."""
    layers = tuple(
        Layer(
            weight.shape[1],
            weight.shape[0],
            activation,
            layout_of(weight),
            None if bias is None else layout_of(bias),
        )
        for (weight, bias), activation in zip(spec.pairs(params), spec.activations, strict=True)
    )
    dtype = compute_dtype(x)
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rows = power_of_two(x.numel() // x.shape[-1])
    return Problem(
        rows, dtype_name(dtype), rows_layout(x) or dense_layout(x), layers, spec.gated, tf32, keep_sums
    )
