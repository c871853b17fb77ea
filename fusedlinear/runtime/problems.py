"""From a call's tensors to the planner's description of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import Elementwise, Join, Linear, Op, Outer, Reduce, Slice
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Layout, Problem, power_of_two
from fusedlinear.runtime.checks import autocast_dtype


class Unfit(Exception):
    """The kernels cannot take these tensors. torch may, or has its own error for them."""


class ScatteredRows(Unfit):
    """No two strides step through the rows. Those of contiguous copies of the inputs may."""


class Rows(NamedTuple):
    """A tensor's axes other than its features, once it is broadcast to the call's rank."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis of size 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def rows_layout(tensor: Tensor) -> Layout | None:
    """The layout of a tensor's rows, or None if no one stride steps through its leading dimensions."""
    try:
        matrix = tensor.view(-1, tensor.shape[-1])
    except RuntimeError:
        return None
    strides = (
        (matrix.shape[1], 1) if matrix.is_contiguous() else matrix.stride()
    )  # a size of 1 has any stride
    return Layout(dtype_name(tensor.dtype), strides, is_aligned(tensor))


def is_number(tensor: Tensor, device: torch.device) -> bool:
    """Whether a launch on `device` takes this tensor by value."""
    return tensor.dim() == 0 and tensor.is_cpu and (tensor.dtype == torch.float64 or device.type != "cpu")


def has_plain_rows(network: Network, tensors: Sequence[Tensor]) -> bool:
    """Whether the inputs have the same rows and nothing else has any, so that their number may vary freely."""
    leading, rank = tensors[0].shape[:-1], tensors[0].dim()
    weights = {stage.params[0] for stage in network.stages if stage.op == Linear()}
    return (
        network.axis == -1
        and rank > 0
        and all(each.dim() == rank and each.shape[:-1] == leading for each in tensors[1 : network.inputs])
        and all(
            at in weights or (each.dim() <= rank and math.prod(each.shape[:-1]) == 1)
            for at, each in enumerate(tensors[network.inputs :], network.inputs)
        )
        and all(stage.op != Linear(stacked=True) for stage in network.stages)
    )


def _check_stage(
    stage: Stage, widths: Sequence[int], tensors: Sequence[Tensor], rank: int, axis: int
) -> None:
    """Raises unless the stage means what the kernels take it to mean."""
    op, reads = stage.op, [widths[at] for at in stage.reads]
    shapes = [tuple(tensors[at].shape) for at in stage.params]
    if isinstance(op, Linear):
        (weight, *bias), outputs = shapes, op.width(reads, shapes)
        expected = (
            (*weight[:-2], outputs, reads[0]) if op.stacked else (outputs, reads[0], *[1] * (-axis - 1))
        )
        fits = weight == expected and bias in ([], [(outputs,)]) and (axis == -1 or rank in (-axis, 1 - axis))
    elif isinstance(op, Slice):
        fits = 0 <= max(range(op.start, op.stop, op.step), default=-1) < reads[0]
    elif isinstance(op, (Join, Outer)):
        fits = True
    else:
        width = max(reads)
        shared = isinstance(op, Elementwise) and op.name == "prelu" and shapes in ([(1,)], [()])
        # torch's modules apply a vector of an elementwise function along axis 1, and of a reduction along the last.
        along_features = axis == -1 if isinstance(op, Reduce) else rank + axis == 1
        fits = set(reads) <= {1, width} and (
            not shapes or shared or (set(shapes) == {(width,)} and along_features)
        )
    if not fits:
        raise Unfit(f"the shapes do not fit its {op} stage")


@functools.lru_cache(maxsize=4096)
def _result_dtype(
    op: Op, reads: int, operands: tuple[tuple[torch.dtype, bool], ...], device: torch.device, _: object
) -> torch.dtype:
    """By trying torch's own operation on one element, so that promotion and autocast are torch's.

    Each operand is a dtype, and whether the tensor has axes. The last argument is the state of autocast.
    """
    if isinstance(op, Slice):
        return operands[0][0]
    tensors = [
        torch.ones((2, 1) if has_axes else (), dtype=dtype, device=device)
        for dtype, has_axes in operands[:reads]
    ]
    for at, (dtype, _) in enumerate(operands[reads:]):
        tensors.append(
            torch.ones((1, 1) if isinstance(op, Linear) and at == 0 else (1,), dtype=dtype, device=device)
        )
    if isinstance(op, Reduce) and not operands[reads:]:
        tensors[0] = tensors[0].expand(2, 2)  # a variance of one element would warn
    with torch.no_grad():
        return op.torch_form(-1)(*tensors).dtype


def _dtypes(network: Network, tensors: Sequence[Tensor]) -> tuple[str, ...]:
    device = tensors[0].device
    autocast = autocast_dtype(device)
    found = [(tensor.dtype, tensor.dim() > 0) for tensor in tensors]
    for op, reads, params in network.stages:
        operands = tuple(found[at] for at in reads + params)
        if len({dtype for dtype, _ in operands}) == 1 and not autocast and isinstance(op, Linear):
            dtype = operands[0][0]  # the usual case, which needs no product on the GPU
        else:
            try:
                dtype = _result_dtype(op, len(reads), operands, device, autocast)
            except RuntimeError as error:
                raise Unfit(f"the dtypes do not fit its {op} stage") from error
        found.append((dtype, any(has_axes for _, has_axes in operands)))
    names = tuple(dtype_name(dtype) for dtype, _ in found)
    if strange := [name for name in names if name not in BYTES]:
        raise Unfit(f"a tensor has dtype {strange[0]}")
    return names


def _rows(sizes: Sequence[int], strides: Sequence[int], rank: int) -> Rows:
    missing = rank - len(sizes)
    own = (stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
    return Rows((1,) * missing + tuple(sizes), (0,) * missing + tuple(own))


def _merged_axes(sizes: Sequence[int], every: Sequence[Rows]) -> list[list[int]]:
    """The axes in groups, each of which every tensor steps through by one stride."""
    merged: list[list[int]] = []
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        if merged and all(each.strides[merged[-1][-1]] == each.strides[axis] * size for each in every):
            merged[-1].append(axis)
        else:
            merged.append([axis])
    return merged


class _Geometry:
    """Sorts the axes of a call's tensors into groups, rows and features."""

    def __init__(self, network: Network, tensors: Sequence[Tensor]) -> None:
        axis = network.axis
        read = {at for stage in network.stages for at in stage.reads if at < network.tensors}
        self._weights = {
            stage.params[0]: stage.op for stage in network.stages if isinstance(stage.op, Linear)
        }
        stacked = [at for at, op in self._weights.items() if op.stacked]
        self.rank = max(-axis, *(tensors[at].dim() for at in (*read, *stacked)))
        params = {at for stage in network.stages for at in stage.params}
        if any(at in self._weights or axis != -1 for at in read & params):
            raise Unfit("a tensor is both a parameter and a row value")

        self._tensors, self._read, self._axis = tensors, read, axis
        self._rows = [self._rows_of(at) for at in range(network.tensors)]
        columns = zip(*(each.sizes for each in self._rows), strict=True)
        self.sizes = [max(column) for column in columns]
        if any(
            own not in (1, size)
            for each in self._rows
            for own, size in zip(each.sizes, self.sizes, strict=True)
        ):
            raise Unfit("the rows of its tensors do not broadcast")

        # An output is contiguous, or channels-last after such an input. Then its features come last in memory.
        first = tensors[0]
        is_channels_last = (
            axis == -3 and first.dim() == 4 and first.stride(1) == 1 and not first.is_contiguous()
        )
        self._features_at = len(self.sizes) if is_channels_last else self.rank + axis
        output = [
            math.prod(self.sizes[at + 1 :]) * (2 if at < self._features_at else 1)
            for at in range(len(self.sizes))
        ]
        merged = _merged_axes(self.sizes, [*self._rows, Rows(tuple(self.sizes), tuple(output))])
        # A tile's rows share their weights. Of the axes that allow that, the longest makes the fullest tiles.
        shared = [axes for axes in merged if not any(self._rows[at].strides[axes[-1]] for at in stacked)]
        self.row_axes = max(shared, key=self.size, default=[])
        others = [axes for axes in merged if axes is not self.row_axes]
        if len(others) > 1:
            raise ScatteredRows("no two strides step through its rows")
        self.group_axes = others[0] if others else []

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[at] for at in axes)

    @property
    def order(self) -> tuple[str, ...]:
        places = {"groups": min(self.group_axes, default=-2), "rows": min(self.row_axes, default=-1)}
        return tuple(
            sorted([*places, "features"], key=lambda name: places.get(name, self._features_at - 0.5))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        at = self.rank + self._axis
        return (*self.sizes[:at], 1, *self.sizes[at:])

    def _rows_of(self, at: int) -> Rows:
        tensor = self._tensors[at]
        if at in self._read:
            sizes, strides = map(list, _rows(tensor.shape, tensor.stride(), self.rank))
            del sizes[self._axis], strides[self._axis]
            return Rows(tuple(sizes), tuple(strides))
        if at in self._weights and self._weights[at].stacked:
            return _rows((*tensor.shape[:-2], 1), (*tensor.stride()[:-2], 0), self.rank - 1)
        return _rows((), (), self.rank - 1)

    def layout(self, at: int, width: int, is_input: bool) -> Layout:
        tensor, own = self._tensors[at], self._rows[at].strides
        if is_number(tensor, self._tensors[0].device):
            return Layout(dtype_name(tensor.dtype), ())
        if at in self._weights:
            axes = (-2, -1) if self._weights[at].stacked else (0, 1)
            down, across = (tensor.stride(axis) for axis in axes)
            down = down if tensor.shape[axes[0]] > 1 else width
        else:
            down = own[self.row_axes[-1]] if self.row_axes else width if is_input else 0
            across = tensor.stride(self._axis if at in self._read else 0) if width > 1 else 1
        group_stride = own[self.group_axes[-1]] if self.group_axes else 0
        return Layout(
            dtype_name(tensor.dtype), (down, across if width > 1 else 1), is_aligned(tensor), group_stride
        )


def problem_of(network: Network, tensors: Sequence[Tensor], dtype: str | None = None) -> Problem:
    """Raises `Unfit` unless the kernels would compute what the network's twin does.

    Stages have the dtypes that torch would now give them, or all have `dtype`.
    """
    device = tensors[0].device
    if any(tensor.device != device and not is_number(tensor, device) for tensor in tensors):
        raise Unfit("its tensors are on several devices")
    if not network.inputs or any(at >= network.tensors for stage in network.stages for at in stage.params):
        raise Unfit("its weights are computed")
    if any(isinstance(stage.op, Linear) and tensors[stage.params[0]].dim() < 2 for stage in network.stages):
        raise Unfit("a weight is not a matrix")
    widths = network.widths([tensor.shape for tensor in tensors])
    for stage in network.stages:  # a parameter's width is that of the features that it applies to
        for place, at in enumerate(stage.params):
            is_weight = isinstance(stage.op, Linear) and place == 0
            widths[at] = widths[stage.reads[0]] if is_weight else tensors[at].numel()
    geometry = _Geometry(network, tensors)
    for stage in network.stages:
        _check_stage(stage, widths, tensors, geometry.rank, network.axis)

    is_plain = has_plain_rows(network, tensors)
    if is_plain and geometry.group_axes:
        raise ScatteredRows("no one stride steps through its rows")
    layouts = tuple(geometry.layout(at, widths[at], at < network.inputs) for at in range(network.tensors))
    rows = geometry.size(geometry.row_axes)
    dtypes = (
        (*(each.dtype for each in layouts), *[dtype] * len(network.stages))
        if dtype
        else _dtypes(network, tensors)
    )
    tf32 = "float32" in dtypes[network.tensors :] and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if is_plain:
        return Problem(network, power_of_two(rows), layouts, tuple(widths), dtypes, tf32)
    groups = geometry.size(geometry.group_axes)
    return Problem(
        network, rows, layouts, tuple(widths), dtypes, tf32, groups, geometry.order, geometry.shape
    )
