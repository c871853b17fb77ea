"""Compares a compiled variant with torch ops on small private inputs, before its first use.

Triton and its assembler have shipped wrong code for single GPU generations. The caller's inputs may be all
zeros, and prove nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.backends.triton.arguments import FIXED_WIDTH, torch_dtype
from fusedlinear.planning.problem import Layout, Problem, cdiv

# The check looks for broken code, so its limit is far outside the rounding of a right result.
TIMES_TORCH_ERROR = 8
ROUNDINGS = 8


def small_width(width: int) -> int:
    """A narrow layer's width that compiles to the same kernel."""
    return width if width <= FIXED_WIDTH else FIXED_WIDTH + (width % FIXED_WIDTH or FIXED_WIDTH)


def small_layout(layout: Layout, shape: tuple[int, int], width: int) -> Layout:
    """A layout of `shape` that compiles and loads as `layout` does with rows `width` long."""
    if layout.strides == (width, 1):
        return layout._replace(strides=(shape[1], 1))
    strides = tuple(
        stride if stride <= 1 else 16 * (cdiv(shape[1 - axis], 16) + 1) + math.gcd(stride, 16) % 16
        for axis, stride in enumerate(layout.strides)
    )
    return layout._replace(strides=strides)


def small_problem(problem: Problem, rows: int, narrow: bool) -> Problem:
    """A stand-in that compiles to the same kernels. Only a single layer's width can be made `narrow`."""
    k, layers = problem.layers[0].inputs, problem.layers
    if narrow:
        n = small_width(layers[0].outputs)
        layers = tuple(
            each._replace(outputs=n, weight=small_layout(each.weight, (n, k), k)) for each in layers
        )
    return problem._replace(rows=rows, x=small_layout(problem.x, (rows, k), k), layers=layers)


class Inputs:
    """Random tensors from a generator of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def tensor(self, layout: Layout, *shape: int, scale: float = 1.0) -> Tensor:
        offset = int(not layout.aligned)
        extent = (
            1 + offset + sum((size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True))
        )
        values = torch.randn(extent, generator=self._generator, device=self._device, dtype=torch.float32)
        return values.mul_(scale).to(torch_dtype(layout.dtype)).as_strided(shape, layout.strides, offset)

    def call(self, problem: Problem) -> tuple[Tensor, list[Tensor]]:
        """x and parameters, scaled so that each activation sees sums near 1."""
        params = []
        for layer in problem.layers:
            scale = 1 / layer.activation.gain
            params.append(
                self.tensor(layer.weight, layer.outputs, layer.inputs, scale=scale / layer.inputs**0.5)
            )
            if layer.bias is not None:
                params.append(self.tensor(layer.bias, layer.outputs, scale=scale / 2))
        return self.tensor(problem.x, problem.rows, problem.layers[0].inputs), params


def coarse_dtype(problem: Problem) -> torch.dtype:
    """The dtype whose rounding a right result shows. TF32 has float16's digits."""
    return torch.float16 if problem.tf32 else torch_dtype(problem.dtype)


def avoid_kinks(problem: Problem, x: Tensor, params: Sequence[Tensor], names: Sequence[str]) -> None:
    """Overwrite each row of x that has a sum close to the kink of one of the `names`d activations.

    There a right result may fall on either side. They become copies of the row that is farthest from any.
    """
    dtype, margin = torch_dtype(problem.dtype), torch.finfo(coarse_dtype(problem)).eps
    state = x.to(dtype).double()
    distance = torch.full_like(state[:, 0], math.inf)
    for (weight, bias), layer in zip(
        problem.spec.pairs(params), problem.layers[: problem.depth], strict=False
    ):
        z = F.linear(state, *[p.to(dtype).double() for p in (weight, bias) if p is not None])
        if layer.activation.name in names:
            distance = torch.minimum(distance, z.abs().amin(1))
        state = layer.activation.apply(z).to(dtype).double()
    close = distance < min(64 * margin, max(margin, 1e-5)) * (
        4 if problem.tf32 else 1
    )  # TF32 rounds operands too
    if 0 not in x.stride():
        x[close] = x[distance.argmax()].clone()


def _converted(value: Any, *dtypes: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return [_converted(each, *dtypes) for each in value]
    for dtype in dtypes:
        value = value.to(dtype)
    return value


def mismatch(
    runner: Callable[..., Sequence[Tensor | None]],
    twin: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Any],
    dtype: torch.dtype,
    coarse: torch.dtype,
) -> str | None:
    """How `runner` differs from its `twin` in torch ops, which is run in float64 and in `coarse`."""
    exact, peer = twin(*_converted(inputs, dtype, torch.float64)), twin(*_converted(inputs, coarse))
    # float64 has no finer type to measure torch's error against, so long sums need room of their own.
    rounding = ROUNDINGS * max(torch.finfo(coarse).eps, 1e-12)
    for ours, theirs, right in zip(runner(*inputs), peer, exact, strict=True):
        if ours is not None and theirs is not None and right is not None:
            error = (ours - right).abs().max()
            limit = TIMES_TORCH_ERROR * (theirs - right).abs().max() + rounding * right.abs().max()
            if not error <= limit + torch.finfo(coarse).tiny:
                return f"an error of {error:.3g} where {limit:.3g} is the limit"
    return None
