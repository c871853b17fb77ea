"""From the planner's description of a problem to the kernels' arguments."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedlinear.network.activations import IDENTITY, Activation
from fusedlinear.planning.problem import Layout, Problem
from fusedlinear_kernels import activations, epilogue

# Up to here a layer's width is compiled in, so that a width like 24 still gets wide stores.
# Wider layers share their kernels, and the self-check can use a narrow stand-in.
FIXED_WIDTH = 256


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def accumulator_dtype(name: str) -> torch.dtype:
    return torch.promote_types(torch_dtype(name), torch.float32)


def width_argument(width: int) -> Any:
    return tl.constexpr(width) if width <= FIXED_WIDTH else width


def strides_argument(layout: Layout, width: int) -> tuple[Any, ...]:
    """Dense strides are compiled in. Others may follow the batch size, so they are passed at run time."""
    return (tl.constexpr(width), 1) if layout.strides == (width, 1) else layout.strides


def device_activation(activation: Activation) -> epilogue.Activation:
    """The device functions of an activation's elementwise part."""
    name, scalars = part = activation if activation.kind.elementwise else IDENTITY
    functions = getattr(activations, name), getattr(activations, f"{name}_backward")
    return epilogue.Activation(*functions, scalars, part.kind.saves or "")


def pickers(problem: Problem) -> list[Callable[[tuple[Any, ...]], Any]]:
    """Two functions that take a tuple of the weights, and of the biases, from `(*parameters, None)`."""
    weights, biases = zip(*problem.spec.pairs(range(2 * len(problem.layers))), strict=True)
    if len(weights) == 1:
        return [itemgetter(slice(0, 1)), itemgetter(slice(1, 2))]
    return [itemgetter(*weights), itemgetter(*[-1 if at is None else at for at in biases])]


def new_rows(x: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """An output with x's leading shape. It is never a view, which autograd would not let the user edit."""
    if x.dim() == 2:
        return x.new_empty(rows, width, dtype=dtype)
    return x.new_empty(*x.shape[:-1], width, dtype=dtype)
