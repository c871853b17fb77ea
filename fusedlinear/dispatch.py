"""The road from a call to the route that serves it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedlinear.activations import IDENTITY, Activation
from fusedlinear.backends import torch_ops
from fusedlinear.backends.forward import choose_forward
from fusedlinear.backends.problems import dtype_name
from fusedlinear.backends.routes import Route, lookup
from fusedlinear.backends.support import refuse
from fusedlinear.checks import check_call
from fusedlinear.planning.problem import BYTES
from fusedlinear.private import TRACING_TYPES, intercepted, transformed
from fusedlinear.settings import state
from fusedlinear.spec import Spec
from fusedlinear.tracing import trace
from fusedlinear.training import choose_training

PLAIN = frozenset((Tensor, nn.Parameter))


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


def _needs_gradients(x: Tensor, params: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(param.requires_grad for param in params))


def peel(spec: Spec, x: Tensor, training: bool) -> tuple[Spec, Activation]:
    """The spec without an output activation that torch must apply, and that activation.

    The kernels do not differentiate softmax, and CUDA's autocast gives some activations float32 results.
    """
    last = spec.activations[-1]
    promoted = last.kind.autocasts_to_float32 and x.is_cuda and torch.is_autocast_enabled("cuda")
    if promoted or (training and not last.kind.elementwise):
        return Spec((*spec.activations[:-1], IDENTITY), spec.biased), last
    return spec, IDENTITY


def _choose(
    backend: str, spec: Spec, training: bool, may_keep_x: bool, x: Tensor, params: Sequence[Tensor]
) -> Route:
    check_call(spec, x, params)
    spec, last = peel(spec, x, training)
    if training:
        route = choose_training(backend, spec, may_keep_x, x, params)
    else:
        route = choose_forward(backend, spec, False, x, params)
    if last == IDENTITY:
        return route
    return route._replace(run=lambda x, params: (last.apply(route.run(x, params)[0]),))


def run(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Serve a call. On the warm path every step costs about a hundredth of a small call, so add none lightly."""
    if is_compiling() or intercepted() or type(x) not in PLAIN or not PLAIN.issuperset(map(type, params)):
        return _run_unusual(spec, x, params)
    training = torch.is_grad_enabled() and _needs_gradients(x, params)
    try:
        route = lookup(
            _choose, (state.backend, spec, training, training and params[0].requires_grad), x, params
        )
    except (RuntimeError, IndexError):  # a key needs strides, memory and a last dimension
        if x.dim() and all(t.layout == torch.strided and not t.is_nested for t in (x, *params)):
            raise
        return _run_unusual(spec, x, params)
    y = route.run(x, params)[0]
    if state.calls is not None:
        state.calls.append(Call(spec, x, params, *route.describe()))
    return y


def _run_unusual(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Tracing, transforms, and tensors that are not plain."""
    tensors, backend = (x, *params), state.backend
    if not any(isinstance(tensor, torch.fx.Proxy) for tensor in tensors):
        check_call(spec, x, params)
    ordinary = all(type(tensor) in (Tensor, nn.Parameter, *TRACING_TYPES) for tensor in tensors)
    if transformed():
        reason = "torch.func or forward-mode AD is active"
    elif not ordinary or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        reason = "a tensor is sparse, nested or of a subclass"
    elif not is_compiling() and not any(isinstance(tensor, TRACING_TYPES) for tensor in tensors):
        reason = "a dispatch mode or a tracer needs to see each operation"
    elif dtype_name(x.dtype) in BYTES and (backend == "triton" or (backend == "auto" and x.is_cuda)):
        training = _needs_gradients(x, params)
        spec, last = peel(spec, x, training)
        return last.apply(trace(spec, x, params, training))
    else:
        reason = f"traced with {x.dtype} on {x.device.type}"
    refuse(backend, reason)
    if not is_compiling() and state.calls is not None:
        state.calls.append(Call(spec, x, params, "torch", reason))
    return torch_ops.forward(spec, x, params)
