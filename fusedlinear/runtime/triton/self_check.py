"""Compares a compiled variant with torch ops on small private inputs, before its first use.

Triton and its assembler have shipped wrong code for single GPU generations. The caller's inputs may be all
zeros, and prove nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlinear.planning.problem import Layout, Problem, cdiv
from fusedlinear.runtime.triton.arguments import FIXED_WIDTH

# By the bits of the dtype, an error may be so many times torch's, plus a share of the result's size.
# In 16 bits both errors come from the same roundings. In more, they depend on the order of the sums.
TIMES_TORCH_ERROR = {16: 3, 32: 16, 64: 0}
SHARE_OF_RESULT = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-11}
MOST_SAMPLES = 16  # of torch's error

Function = Callable[..., Sequence[Tensor | None]]


def small_width(width: int) -> int:
    """A narrow layer's width that compiles to the same kernel."""
    return width if width <= FIXED_WIDTH else FIXED_WIDTH + (width % FIXED_WIDTH or FIXED_WIDTH)


def small_layout(layout: Layout, shape: tuple[int, int], width: int) -> Layout:
    """A layout of `shape` that compiles and loads as `layout` does with rows `width` long."""
    if layout.strides == (width, 1):
        return layout._replace(strides=(shape[1], 1))
    # Strides keep their common factor with 16, and no two elements come to share an address.
    strides, spanned = list(layout.strides), 1
    for axis in sorted(range(2), key=strides.__getitem__):
        if strides[axis] > 1:
            factor = math.gcd(strides[axis], 16)
            strides[axis] = factor * (2 * cdiv(spanned, 2 * factor) + 1)  # an odd multiple, beyond `spanned`
        spanned = max(spanned, strides[axis] * shape[axis])
    return layout._replace(strides=tuple(strides))


def small_problem(problem: Problem, rows: int, narrow: bool) -> Problem:
    """A stand-in that compiles to the same kernels. Only a single layer's width can be made `narrow`."""
    k, layers = problem.layers[0].inputs, problem.layers
    if narrow:
        n = small_width(layers[0].outputs)
        layers = tuple(
            each._replace(outputs=n, weight=small_layout(each.weight, (n, k), k)) for each in layers
        )
    return problem._replace(rows=rows, x=small_layout(problem.x, (rows, k), k), layers=layers)


def _converted(value: Any, *dtypes: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return [_converted(each, *dtypes) for each in value]
    for dtype in dtypes:
        value = value.to(dtype)
    return value


def _sizes(values: Tensor) -> Tensor:
    """The root mean square of a matrix's worst element, worst row, worst column, and of the whole.

    A fault that is small but spread over a row, a column or everything stands out in a mean.
    """
    squares = torch.atleast_2d(values).square()
    return torch.stack((squares.max(), squares.mean(1).max(), squares.mean(0).max(), squares.mean())).sqrt()


def _errors(results: Sequence[Tensor | None], exact: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(results, exact, strict=True)
    return torch.stack(
        [_sizes(result - right) for result, right in pairs if result is not None and right is not None]
    )


def mismatch(
    runner: Function,
    twin: Function,
    samples: Iterator[Sequence[Any]],
    dtype: torch.dtype,
    coarse: torch.dtype,
) -> str | None:
    """How `runner` differs from its `twin` in torch ops, which is run in float64 and in `coarse`.

    `runner` gets the first of the `samples` of arguments. In a result of few elements torch's error may be
    tiny by chance, so before a kernel is failed, torch's error is measured on further samples too.
    """
    arguments = next(samples)
    exact = twin(*_converted(arguments, dtype, torch.float64))
    errors = _errors(runner(*arguments), exact)
    sizes = torch.stack([_sizes(result) for result in exact if result is not None])
    limits = allowance = SHARE_OF_RESULT[coarse] * sizes + torch.finfo(coarse).tiny
    for _ in range(MOST_SAMPLES):
        torch_errors = _errors(twin(*_converted(arguments, coarse)), exact)
        limits = torch.maximum(limits, allowance + TIMES_TORCH_ERROR[torch.finfo(coarse).bits] * torch_errors)
        if (errors <= limits).all():
            return None
        arguments = next(samples)
        exact = twin(*_converted(arguments, dtype, torch.float64))
    worst = (errors / limits).argmax()
    return f"an error of {errors.flatten()[worst]:.3g} where {limits.flatten()[worst]:.3g} is the limit"
