"""From a call's tensors to the planner's description of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear
from fusedlinear.planning.problem import ALIGNMENT, BYTES, Layout, Problem, power_of_two
from fusedlinear.runtime.fit import Unfit as Unfit
from fusedlinear.runtime.fit import check_shapes, value_dtypes
from fusedlinear.runtime.geometry import Geometry
from fusedlinear.runtime.geometry import ScatteredRows as ScatteredRows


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
    # An axis of size 1 may have any stride.
    strides = (matrix.shape[1], 1) if matrix.is_contiguous() else matrix.stride()
    return Layout(dtype_name(tensor.dtype), strides, is_aligned(tensor))


def is_number(tensor: Tensor, device: torch.device) -> bool:
    """Whether a launch on `device` takes this tensor by value."""
    return tensor.dim() == 0 and tensor.is_cpu and (tensor.dtype == torch.float64 or device.type != "cpu")


def has_plain_rows(network: Network, tensors: Sequence[Tensor]) -> bool:
    """Whether the inputs have the same rows and nothing else has any, so that their number may vary."""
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
        and all(at >= network.inputs for stage in network.stages for at in stage.params)
    )


def _widths(network: Network, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Of every value. A parameter has the width of the features that it applies to."""
    widths = network.widths([tensor.shape for tensor in tensors])
    for op, reads, params in network.stages:
        for at in params:
            widths[at] = tensors[at].numel()
        if isinstance(op, Linear):
            widths[params[0]] = widths[reads[0]]
    return tuple(widths)


def _dtypes(network: Network, tensors: Sequence[Tensor], of_stages: str | None) -> tuple[str, ...]:
    if of_stages:
        return (*(dtype_name(tensor.dtype) for tensor in tensors), *[of_stages] * len(network.stages))
    names = tuple(map(dtype_name, value_dtypes(network, tensors)))
    if strange := [name for name in names if name not in BYTES]:
        raise Unfit(f"a tensor has dtype {strange[0]}")
    return names


def problem_of(network: Network, tensors: Sequence[Tensor], dtype: str | None = None) -> Problem:
    """Raises `Unfit` unless the kernels would compute what the network's twin does.

    Stages have the dtypes that torch would now give them, or all have `dtype`.
    """
    device = tensors[0].device
    if any(tensor.device != device and not is_number(tensor, device) for tensor in tensors):
        raise Unfit("its tensors are on several devices")
    check_shapes(network, tensors)
    if any(0 in tensor.shape for tensor in tensors):
        raise Unfit("a tensor is empty")
    geometry, is_plain = Geometry(network, tensors), has_plain_rows(network, tensors)
    if is_plain and geometry.groups > 1:
        raise ScatteredRows("no one stride steps through its rows")
    widths, dtypes = _widths(network, tensors), _dtypes(network, tensors, dtype)

    def layout(at: int) -> Layout:
        if is_number(tensors[at], device):
            return Layout(dtypes[at], ())
        strides = geometry.strides(at, widths[at])
        return Layout(dtypes[at], (strides.row, strides.column), is_aligned(tensors[at]), strides.group)

    layouts = tuple(map(layout, range(network.tensors)))
    tf32 = "float32" in dtypes[network.tensors :] and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if is_plain:
        return Problem(network, power_of_two(geometry.rows), layouts, widths, dtypes, tf32)
    return Problem(
        network, geometry.rows, layouts, widths, dtypes, tf32, geometry.groups, geometry.order, geometry.shape
    )
