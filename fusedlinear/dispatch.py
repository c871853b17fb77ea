"""The road from a call to the route that serves it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from fusedlinear.backends import torch_ops
from fusedlinear.checks import check_call
from fusedlinear.settings import state
from fusedlinear.spec import Spec


class Call(NamedTuple):
    """One recorded call and how it was served."""

    spec: Spec
    x: Tensor
    params: Sequence[Tensor]
    route: str  # "triton", "torch" or "triton+torch"
    plan: str  # the kernels and tiles with any extra launches and scratch memory, or why torch ops ran


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collect the calls that this thread makes, in order."""
    previous = state.calls
    calls = state.calls = []
    try:
        yield calls
    finally:
        state.calls = previous


def run(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    check_call(spec, x, params)
    if state.calls is not None:
        state.calls.append(Call(spec, x, params, "torch", f"x is on {x.device.type}"))
    return torch_ops.forward(spec, x, params)
