"""Compares a compiled variant with torch ops on small private inputs, before its first use.

Triton and its assembler have shipped wrong code for single GPU generations. The caller's inputs may be all
zeros, and prove nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear
from fusedlinear.network.twin import in_dtype, twin_in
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
    if not layout.strides:
        return layout
    strides, spanned = list(layout.strides), 1

    def beyond(stride: int) -> int:
        """Strides keep their common factor with 16, and no two elements come to share an address."""
        factor = math.gcd(stride, 16)
        return stride if stride <= 1 else factor * (2 * cdiv(spanned, 2 * factor) + 1)

    for axis in sorted(range(2), key=strides.__getitem__):
        strides[axis] = (shape[1], 1)[axis] if layout.strides == (width, 1) else beyond(strides[axis])
        spanned = max(spanned, strides[axis] * shape[axis])
    group_stride = beyond(max(layout.group_stride, 3)) if layout.group_stride else 0
    return layout._replace(strides=tuple(strides), group_stride=group_stride)


def _congruent(size: int, least: int) -> int:
    """A small size that is as divisible by 16 as `size`, for the strides that follow from it."""
    return min(size, least + (size - least) % 16)


def small_problem(problem: Problem, rows: int, narrow: bool) -> Problem:
    """A stand-in that compiles to the same kernels. Only a single layer's width can be made `narrow`."""
    network, widths = problem.network, list(problem.widths)
    if narrow:
        layer = problem.products[0]
        before = {*network.ancestors(layer.read), *(each.weight for each in problem.products)}
        if not any(
            before.isdisjoint([value]) and not before.isdisjoint(stage.reads)
            for value, stage in network.numbered()
            if not isinstance(stage.op, Linear)
        ):
            widths = [
                small_width(width) if at not in before and width == layer.outputs else width
                for at, width in enumerate(widths)
            ]
    groups, shape, axis = problem.groups, None, network.axis
    if problem.shape is not None:
        is_outermost = problem.order[0] == "groups"
        rows, groups = (
            _congruent(problem.rows, rows),
            min(groups, 3) if is_outermost else _congruent(groups, 2),
        )
        shape = tuple({"groups": groups, "rows": rows, "features": 1}[name] for name in problem.order)
        axis = problem.order.index("features") - 3

    heights = {each.weight: widths[each.value] for each in problem.products}
    layouts = [
        layout
        if (at in heights or (problem.shape is None and at >= network.inputs))
        and not narrow  # its strides are compiled in
        else small_layout(layout, (heights.get(at, rows), widths[at]), problem.widths[at])
        for at, layout in enumerate(problem.layouts)
    ]
    network = Network.of(network.inputs, network.tensors, network.stages, network.outputs, axis)
    return replace(
        problem,
        network=network,
        rows=rows,
        layouts=tuple(layouts),
        widths=tuple(widths),
        groups=groups,
        shape=shape,
    )


def as_matrices(problem: Problem, runner: Function) -> Function:
    """`runner` with each output as one matrix: the rows of each group in turn."""
    if problem.shape is None:
        return runner
    axes = [problem.order.index(name) for name in ("groups", "rows", "features")]
    return lambda tensors: [y.permute(axes).flatten(0, 1) for y in runner(tensors)]  # type: ignore[union-attr]


def forward_twin(problem: Problem) -> Function:
    """The twin of `as_matrices`, in the dtype of the tensors that it is given."""
    network = problem.network
    network = Network.of(network.inputs, network.tensors, network.stages, network.outputs)

    def twin(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        function = twin_in(network, next(each.dtype for each in tensors if each.is_floating_point()))
        if problem.shape is None:
            return function(tensors)
        groups = [
            function([each[group] if each.dim() else each for each in tensors])
            for group in range(problem.groups)
        ]
        return [torch.cat(parts) for parts in zip(*groups, strict=True)]

    return twin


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
    pairs = zip(results, exact, strict=True)
    return torch.stack(
        [
            # Where a formula has no finite result, there is nothing to compare.
            _sizes(torch.where(right.isfinite(), result.double() - right.double(), 0))
            for result, right in pairs
            if result is not None and right is not None
        ]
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
    sizes = torch.stack(
        [_sizes(result.double().nan_to_num(0, 0, 0)) for result in exact if result is not None]
    )
    limits = allowance = SHARE_OF_RESULT[coarse] * sizes + torch.finfo(coarse).tiny
    for _ in range(MOST_SAMPLES):
        torch_errors = _errors(twin(*_converted(arguments, coarse)), exact).nan_to_num(math.inf)
        limits = torch.maximum(limits, allowance + TIMES_TORCH_ERROR[torch.finfo(coarse).bits] * torch_errors)
        if (errors <= limits).all():
            return None
        arguments = next(samples)
        exact = twin(*_converted(arguments, dtype, torch.float64))
    worst = (errors / limits).argmax()
    return f"an error of {errors.flatten()[worst]:.3g} where {limits.flatten()[worst]:.3g} is the limit"
