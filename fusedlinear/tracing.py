"""A call under torch.compile or torch.export. Nothing here may depend on the row count or on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear import ops
from fusedlinear.backends.problems import dtype_name
from fusedlinear.checks import compute_dtype
from fusedlinear.planning import planner
from fusedlinear.planning.problem import H100, Layer, Layout, Problem
from fusedlinear.spec import Spec


def _training_cut(spec: Spec, dtype: str, params: Sequence[Tensor]) -> list[tuple[int, int]]:
    """As for an H100. On a GPU that cannot hold such a chain, its backward operator runs torch ops."""
    layout = Layout(dtype, ())
    layers = [
        Layer(int(weight.shape[1]), int(weight.shape[0]), activation, layout, None)
        for (weight, _), activation in zip(spec.pairs(params), spec.activations, strict=True)
    ]
    problem = Problem(0, dtype, layout, tuple(layers), spec.gated)
    return planner.training_cut(problem, H100, params[0].requires_grad)


def trace(spec: Spec, x: Tensor, params: Sequence[Tensor], training: bool) -> Tensor:
    dtype: torch.dtype = compute_dtype(x)
    x, params = x.to(dtype), [param.to(dtype) for param in params]
    if not training:
        return ops.forward(spec, x, params, False)
    for start, stop in _training_cut(spec, dtype_name(dtype), params):
        section, where = spec.section(start, stop)
        x = ops.forward(section, x, params[where], True)
    return x
