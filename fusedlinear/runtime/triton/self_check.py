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

from fusedlinear.network.twin import in_dtype

# By the bits of the dtype, an error may be so many times torch's, plus a share of the result's size.
# In 16 bits both errors come from the same roundings. In more, they depend on the order of the sums.
TIMES_TORCH_ERROR = {16: 3, 32: 16, 64: 0}
SHARE_OF_RESULT = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-11}
MOST_SAMPLES = 16  # of torch's error

Function = Callable[..., Sequence[Tensor | None]]


def _converted(value: Any, *dtypes: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return [_converted(each, *dtypes) for each in value]
    for dtype in dtypes:
        value = in_dtype(value, dtype)
    return value


def _sizes(values: Tensor) -> Tensor:
    """The root mean square of a matrix's worst element, worst row, worst column, and of the whole.

    A fault that is small but spread over a row, a column or everything stands out in a mean.
    """
    squares = torch.atleast_2d(values).square()
    return torch.stack((squares.max(), squares.mean(1).max(), squares.mean(0).max(), squares.mean())).sqrt()


def _errors(results: Sequence[Tensor | None], exact: Sequence[Tensor | None]) -> Tensor:
    """NaN counts as an infinite error, which is allowed only if torch's result overflows too."""
    errors = [
        # Where a formula has no finite result, there is nothing to compare.
        _sizes(torch.where(right.isfinite(), result.double() - right.double(), 0))
        for result, right in zip(results, exact, strict=True)
        if result is not None and right is not None
    ]
    return torch.stack(errors).nan_to_num(nan=math.inf, posinf=math.inf)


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
    sizes = torch.stack(
        [_sizes(result.double().nan_to_num(0, 0, 0)) for result in exact if result is not None]
    )
    limits = allowance = SHARE_OF_RESULT[coarse] * sizes + torch.finfo(coarse).tiny
    for _ in range(MOST_SAMPLES):
        torch_errors = _errors(twin(*_converted(arguments, coarse)), exact)
        limits = torch.maximum(limits, allowance + TIMES_TORCH_ERROR[torch.finfo(coarse).bits] * torch_errors)
        if (errors <= limits).all():
            return None
        arguments = next(samples)
        exact = twin(*_converted(arguments, dtype, torch.float64))
    worst = (errors / limits).nan_to_num(0).argmax()
    return f"an error of {errors.flatten()[worst]:.3g} where {limits.flatten()[worst]:.3g} is the limit"
