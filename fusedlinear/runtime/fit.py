"""Whether a call's shapes and dtypes mean to torch what the kernels take them to mean.

Kernels broadcast everything and compute in floating point. They would give a result where torch gives
another one, or an error.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise, Join, Linear, Op, Outer, Reduce, Slice
from fusedlinear.runtime.checks import autocast_dtype

Shape: TypeAlias = tuple[int, ...]
SUMS = ("add", "add_scaled", "addcmul")  # on bool tensors torch computes a logical or, and the kernels a sum


class Unfit(Exception):
    """The kernels cannot take these tensors. torch may, or has its own error for them."""


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    """As `torch.broadcast_shapes`, whose first call imports SymPy."""
    rank = max(map(len, shapes))
    axes = [
        set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True)
    ]
    if any(len(sizes) > 1 for sizes in axes):
        raise Unfit(f"the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in axes)


def _with_width(shape: Shape, axis: int, width: int) -> Shape:
    at = len(shape) + axis
    return (*shape[:at], width, *shape[at + 1 :])


def _linear_shape(op: Linear, x: Shape, params: Sequence[Shape], axis: int) -> Shape | None:
    weight, *bias = params
    if len(weight) < 2:
        return None
    if op.stacked:
        fits = axis == -1 and len(x) > 1 and weight[-1] == x[-1] and not bias
        return _broadcast([(*x[:-1], 1), (*weight[:-2], 1, weight[-2])]) if fits else None
    fits = weight[1:] == (x[axis], *[1] * (-axis - 1)) and bias in ([], [weight[:1]])
    has_few_axes = axis == -1 or len(x) <= 1 - axis  # a convolution takes one axis of images at most
    return _with_width(x, axis, weight[0]) if fits and has_few_axes else None


def _elementwise_shape(
    op: Elementwise, reads: Sequence[Shape], params: Sequence[Shape], axis: int
) -> Shape | None:
    shape = _broadcast(reads)
    if not params or (op.name == "prelu" and params in ([(1,)], [()])):
        return shape
    # torch's modules apply their vectors along axis 1.
    return shape if len(shape) + axis == 1 and set(params) == {(shape[1],)} else None


def _result_shape(op: Op, reads: Sequence[Shape], params: Sequence[Shape], axis: int) -> Shape | None:
    """None if the operands do not fit."""
    if isinstance(op, Elementwise):
        return _elementwise_shape(op, reads, params, axis)
    if any(len(shape) < -axis for shape in reads):
        return None
    if isinstance(op, Linear):
        return _linear_shape(op, reads[0], params, axis)
    widths, rows = [shape[axis] for shape in reads], [_with_width(shape, axis, 1) for shape in reads]
    if isinstance(op, Slice):
        fits = 0 <= max(range(op.start, op.stop, op.step), default=-1) < widths[0]
    elif isinstance(op, Join):
        fits = len(set(rows)) == 1
    elif isinstance(op, Reduce):
        fits = not params or (axis == -1 and set(params) == {(widths[0],)})
    else:
        fits = isinstance(op, Outer)
    return _with_width(_broadcast(rows), axis, op.width(widths, params)) if fits else None


def check_shapes(network: Network, tensors: Sequence[Tensor]) -> None:
    """Raises `Unfit` unless each stage takes its operands, and each product and output spans all the rows."""
    if not network.inputs or any(at >= network.tensors for stage in network.stages for at in stage.params):
        raise Unfit("its weights are computed")
    shapes: list[Shape] = [tuple(tensor.shape) for tensor in tensors]
    spanning, axis = [], network.axis
    for value, (op, reads, params) in network.numbered():
        shape = _result_shape(op, [shapes[at] for at in reads], [shapes[at] for at in params], axis)
        if shape is None:
            raise Unfit(f"the shapes do not fit its {op} stage")
        shapes.append(shape)
        if isinstance(op, Linear) or value in network.outputs:
            spanning.append(shape)
    if (
        any(len(each) < -axis for each in spanning)
        or len({_with_width(each, axis, 1) for each in spanning}) > 1
    ):
        raise Unfit("its layers and outputs differ in their rows")


class _Operand(NamedTuple):
    """All that torch's type promotion knows of a tensor."""

    dtype: torch.dtype
    has_axes: bool


@functools.lru_cache(maxsize=4096)
def _tried_dtype(
    op: Op, reads: tuple[_Operand, ...], params: tuple[_Operand, ...], device: torch.device, modes: object
) -> torch.dtype:
    """By trying torch's own operation on a few elements. `modes` is here as a part of the cache's key."""
    width = 2 if isinstance(op, Reduce) else 1  # a variance of one element would warn
    shapes: list[Shape] = [(2, width) if each.has_axes else () for each in reads] + [(width,)] * len(params)
    if isinstance(op, Linear):
        shapes[1] = (1, 1)
    operands = zip(shapes, reads + params, strict=True)
    with torch.no_grad():
        return op.torch_form(-1)(
            *[torch.ones(shape, dtype=each.dtype, device=device) for shape, each in operands]
        ).dtype


def _result_dtype(
    op: Op, reads: tuple[_Operand, ...], params: tuple[_Operand, ...], device: torch.device
) -> torch.dtype:
    autocast, dtype = autocast_dtype(device), reads[0].dtype
    is_uniform = dtype.is_floating_point and all(each.dtype == dtype for each in params)
    if isinstance(op, Slice) or (isinstance(op, Linear) and is_uniform and not autocast):
        return dtype  # which spares the usual call a product on the GPU
    try:
        dtype = _tried_dtype(op, reads, params, device, (autocast, torch.get_default_dtype()))
    except RuntimeError as error:
        raise Unfit(f"the dtypes do not fit its {op} stage") from error
    if dtype == torch.bool and isinstance(op, Elementwise) and op.name in SUMS:
        raise Unfit("it adds truth values")
    return dtype


def value_dtypes(network: Network, tensors: Sequence[Tensor]) -> list[torch.dtype]:
    """Of every value, by torch's own promotion and autocast. Raises `Unfit` where torch would refuse."""
    found = [_Operand(tensor.dtype, tensor.dim() > 0) for tensor in tensors]
    for stage in network.stages:
        reads, params = (tuple(found[at] for at in taken) for taken in (stage.reads, stage.params))
        dtype = _result_dtype(stage.op, reads, params, tensors[0].device)
        found.append(_Operand(dtype, any(each.has_axes for each in reads)))
    return [each.dtype for each in found]
