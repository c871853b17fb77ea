"""Small problems that compile to the very kernels of large ones, for the self-check to run.

Triton compiles a kernel anew for an integer that is 1, that is a multiple of 16, or that is neither. So a
stand-in keeps that property of every size and stride that is passed, and the value of any that is not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear
from fusedlinear.network.twin import Function, twin_in
from fusedlinear.planning.problem import Layout, Problem, cdiv
from fusedlinear.runtime.triton.arguments import FIXED_WIDTH

SPECIAL_MULTIPLE = 16
MOST_GROUPS = 3  # a first, a last and one between


def small_width(width: int) -> int:
    """A narrow layer's width that compiles to the same kernel."""
    return width if width <= FIXED_WIDTH else FIXED_WIDTH + (width % FIXED_WIDTH or FIXED_WIDTH)


def _stride_beyond(extent: int, like: int) -> int:
    """A stride that clears `extent` elements, and has the same common factor with 16 as `like`."""
    factor = math.gcd(like, SPECIAL_MULTIPLE)
    return factor * (2 * cdiv(extent, 2 * factor) + 1)


def small_layout(layout: Layout, shape: tuple[int, int], width: int, groups: int = 1) -> Layout:
    """A layout of `shape` that compiles and loads as `layout` does with rows `width` long."""
    if not layout.strides:
        return layout
    strides, extent = list(layout.strides), groups if layout.group_stride == 1 else 1
    if layout.strides == (width, 1):
        strides, extent = [shape[1], 1], shape[0] * shape[1]
    else:
        for axis in sorted(range(2), key=layout.strides.__getitem__):
            if strides[axis] > 1:
                strides[axis] = _stride_beyond(extent, strides[axis])
            extent = max(extent, strides[axis] * shape[axis])
    group_stride = layout.group_stride
    if group_stride > 1:
        group_stride = _stride_beyond(extent, group_stride)
    return layout._replace(strides=tuple(strides), group_stride=group_stride)


def _congruent(size: int, least: int) -> int:
    """A small size that is as divisible by 16 as `size`, for the strides that follow from it."""
    return min(size, least + (size - least) % SPECIAL_MULTIPLE)


def _narrowed_widths(problem: Problem) -> tuple[int, ...]:
    """Of a single layer with fewer outputs, unless its epilogue shares a value with its prologue."""
    network, layer = problem.network, problem.products[0]
    prologue = network.ancestors(layer.read)
    for value, (op, reads, params) in network.numbered():
        taken = params if isinstance(op, Linear) else reads + params
        if value not in prologue and not prologue.isdisjoint(taken):
            return problem.widths
    kept = prologue | {each.weight for each in problem.products}
    return tuple(
        small_width(width) if at not in kept and width == layer.outputs else width
        for at, width in enumerate(problem.widths)
    )


def _with_axis(network: Network, axis: int) -> Network:
    return Network.of(network.inputs, network.tensors, network.stages, network.outputs, axis)


def _with_few_rows(problem: Problem, rows: int) -> Problem:
    """Outputs that are not plain rows come to have three axes, in the order in which they lie in memory."""
    if problem.shape is None:
        return replace(problem, rows=rows)
    is_outermost = problem.order[0] == "groups"  # then no stride follows from their number
    sizes = {
        "groups": min(problem.groups, MOST_GROUPS) if is_outermost else _congruent(problem.groups, 2),
        "rows": _congruent(problem.rows, rows),
        "features": 1,
    }
    return replace(
        problem,
        network=_with_axis(problem.network, problem.order.index("features") - len(sizes)),
        rows=sizes["rows"],
        groups=sizes["groups"],
        shape=tuple(sizes[name] for name in problem.order),
    )


def small_problem(problem: Problem, rows: int, narrow: bool) -> Problem:
    """The stand-in, with about so many `rows` in a group. Only a single layer can be made `narrow`."""
    small, widths = _with_few_rows(problem, rows), _narrowed_widths(problem) if narrow else problem.widths
    heights = {each.weight: widths[each.value] for each in problem.products}
    layouts = list(problem.layouts)
    for at, layout in enumerate(layouts):
        if at in heights:  # a chain's kernel has its weights' strides compiled in
            has_fixed_strides = not narrow
        else:
            is_vector = problem.shape is None and at >= problem.network.inputs
            has_fixed_strides = is_vector and widths[at] == problem.widths[at]
        if not has_fixed_strides:
            shape = heights.get(at, small.rows), widths[at]
            layouts[at] = small_layout(layout, shape, problem.widths[at], small.groups)
    return replace(small, layouts=tuple(layouts), widths=widths)


def as_matrices(problem: Problem, runner: Function) -> Function:
    """A stand-in's `runner` with each output as one matrix: the rows of each group in turn."""
    if problem.shape is None:
        return runner
    axes = [problem.order.index(name) for name in ("groups", "rows", "features")]
    return lambda tensors: [y.permute(axes).flatten(0, 1) for y in runner(tensors)]


def forward_twin(problem: Problem) -> Function:
    """The twin of `as_matrices`, in the dtype of the tensors that it is given."""
    network = _with_axis(problem.network, -1)

    def twin(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.float32)
        function = twin_in(network, dtype)
        if problem.shape is None:
            return function(tensors)
        groups = [
            function([each[group] if each.dim() else each for each in tensors])
            for group in range(problem.groups)
        ]
        return [torch.cat(parts) for parts in zip(*groups, strict=True)]

    return twin
