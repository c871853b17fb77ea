"""From the planner's description of a problem to the kernels' arguments."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.planning.problem import Layout, Problem
from fusedlinear.runtime.problems import torch_dtype
from fusedlinear_kernels import activations

# Up to here a layer's width is compiled in, so that a width like 24 still gets wide stores.
# Wider layers share their kernels, and the self-check can use a narrow stand-in.
FIXED_WIDTH = 256


def accumulator_dtype(name: str) -> torch.dtype:
    return torch.promote_types(torch_dtype(name), torch.float32)


def width_argument(width: int) -> Any:
    return tl.constexpr(width) if width <= FIXED_WIDTH else width


def strides_argument(layout: Layout, width: int) -> tuple[Any, ...]:
    """Dense strides are compiled in. Others may follow the batch size, so they are passed at run time."""
    return (tl.constexpr(width), 1) if layout.strides == (width, 1) else layout.strides


def device_activation(activation: Activation) -> activations.Activation:
    functions = getattr(activations, activation.name), getattr(activations, f"{activation.name}_backward")
    return activations.Activation(*functions, activation.kind.saves or "")


def scalars_argument(activation: Activation, dtype: str) -> tuple[Any, ...]:
    """Passed, so that a new value causes no compile. Triton passes only 32 bits, which float64 cannot use."""
    return tuple(map(tl.constexpr, activation.scalars)) if dtype == "float64" else activation.scalars


class Outputs:
    """Call with the first input for the number of rows in a group, and the network's outputs, yet unwritten.

    An output is never a view, which autograd would not let the user edit.
    """

    def __init__(self, problem: Problem) -> None:
        outputs = problem.network.outputs
        self.dtypes = [torch_dtype(problem.dtypes[at]) for at in outputs]
        self._forms = list(zip([problem.widths[at] for at in outputs], self.dtypes, strict=True))
        self._problem, self._width, self._is_plain = problem, problem.widths[0], problem.shape is None
        self._is_like_input = [problem.dtypes[at] for at in outputs] == [problem.dtypes[0]]

    def __call__(self, x: Tensor) -> tuple[int, list[Tensor]]:
        if not self._is_plain:
            return self._problem.rows, [self._shaped(x, *form) for form in self._forms]
        rows = x.numel() // self._width
        if x.dim() == 2:
            if self._is_like_input:  # the usual case, where the general form would cost 4% of a small call
                return rows, [x.new_empty(rows, self._forms[0][0])]
            return rows, [x.new_empty(rows, width, dtype=dtype) for width, dtype in self._forms]
        return rows, [x.new_empty(*x.shape[:-1], width, dtype=dtype) for width, dtype in self._forms]

    def _shaped(self, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        axis, shape = self._problem.network.axis, list(self._problem.shape or ())
        shape[axis] = width
        is_channels_last = axis == -3 and len(shape) == 4 and self._problem.order[-1] == "features"
        memory = torch.channels_last if is_channels_last else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory)
