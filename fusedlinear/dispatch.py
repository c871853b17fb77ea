"""The road from a call to the route that serves it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedlinear import ops
from fusedlinear.activations import IDENTITY, Activation
from fusedlinear.autograd import needs_gradients
from fusedlinear.backends import torch_ops
from fusedlinear.backends.forward import choose_forward
from fusedlinear.backends.problems import dtype_name
from fusedlinear.backends.routes import Route, lookup
from fusedlinear.backends.support import refuse
from fusedlinear.checks import check_call, compute_dtype
from fusedlinear.planning.problem import BYTES
from fusedlinear.private import (
    TRACING_TYPES,
    constant_when_traced,
    function_modes_on,
    intercepted,
    is_traced,
    only_default_device,
    transformed,
    without_function_modes,
)
from fusedlinear.settings import state
from fusedlinear.spec import Spec
from fusedlinear.training import choose_training

PLAIN = frozenset((Tensor, nn.Parameter))
FEW_ELEMENTS = 1024  # of an input on the CPU; up to here, choosing a route takes longer than any can save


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


def peel(spec: Spec, x: Tensor, training: bool) -> tuple[Spec, Callable[[Tensor], Tensor] | None]:
    """The spec that the backends serve, and what torch must then do to its result, if anything.

    The kernels do not differentiate softmax, and CUDA's autocast gives some activations float32 results.
    """
    last = spec.activations[spec.depth - 1]
    autocast = x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    if (last.kind.autocasts_to_float32 and autocast) or (training and not last.kind.elementwise):
        if spec.gated:
            return spec, Tensor.float
        return Spec((*spec.activations[:-1], IDENTITY), spec.biased), last.apply
    return spec, None


def _choose(
    backend: str, spec: Spec, training: bool, may_keep_x: bool, x: Tensor, params: Sequence[Tensor]
) -> Route:
    check_call(spec, x, params)
    spec, finish = peel(spec, x, training)
    if training:
        route = choose_training(backend, spec, may_keep_x, x, params)
    else:
        route = choose_forward(backend, spec, False, x, params)
    if finish is None:
        return route
    return route._replace(run=lambda x, params: (finish(route.run(x, params)[0]),))


def run(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Serve a call. Each step of the warm path costs about a hundredth of a small call."""
    if is_traced() or intercepted() or type(x) not in PLAIN or not PLAIN.issuperset(map(type, params)):
        return _run_unusual(spec, x, params)
    if function_modes_on():
        if not only_default_device():
            return _run_unusual(spec, x, params)
        with without_function_modes():  # that mode would slow each look at a tensor, and changes nothing here
            return run(spec, x, params)
    training = torch.is_grad_enabled() and needs_gradients(x, params)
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


def run_for_fuse(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`run` in the place of torch's own layers, where anything that they take is a good argument."""
    if x.is_cpu and x.numel() <= FEW_ELEMENTS and state.backend == "auto" and state.calls is None:
        return torch_ops.forward(spec, x, params)
    return run(spec, x, params)


def run_in_graph(fields: tuple[Any, ...], x: Tensor, *params: Tensor) -> Tensor:
    """A call that a model makes itself, as one node of a graph that `fuse` has captured."""
    activations, biased, gated = fields
    spec = Spec(tuple([Activation(*each) for each in activations]), biased, gated)
    if isinstance(x, TRACING_TYPES):  # Dynamo wants to know the result's shape
        check_call(spec, x, params)
        return torch_ops.forward(spec, x, params)
    return run(spec, x, params)


@constant_when_traced
def _exporter_needs_plain_torch() -> bool:
    """ONNX has no translation of our operator, and torchao's quantisers look for `linear` in a graph."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return True
    return torch.compiler.is_exporting() and "torchao.quantization.pt2e" in sys.modules


def _run_unusual(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Tracing, transforms, and tensors that are not plain."""
    if is_traced() and not is_compiling():
        activations = tuple([(each.name, each.scalars) for each in spec.activations])
        return run_in_graph((activations, spec.biased, spec.gated), x, *params)
    tensors, backend = (x, *params), state.backend
    # For these tracers a size is not a number.
    if not torch.jit.is_tracing() and not any(isinstance(tensor, torch.fx.Proxy) for tensor in tensors):
        check_call(spec, x, params)
    ordinary = all(type(tensor) in (Tensor, nn.Parameter, *TRACING_TYPES) for tensor in tensors)
    if transformed():
        reason = "torch.func or forward-mode AD is active"
    elif not ordinary or any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        reason = "a tensor is sparse, nested or of a subclass"
    elif not is_compiling() and not any(isinstance(tensor, TRACING_TYPES) for tensor in tensors):
        reason = "a mode or a tracer needs to see each operation"
    elif _exporter_needs_plain_torch():
        reason = "an exporter needs plain torch"
    elif dtype_name(x.dtype) in BYTES and (backend == "triton" or (backend == "auto" and x.is_cuda)):
        spec, finish = peel(spec, x, training=False)  # the operator sees to what training needs
        dtype = compute_dtype(x)
        y = ops.forward(spec, x.to(dtype), [param.to(dtype) for param in params])
        return y if finish is None else finish(y)
    else:
        reason = f"traced with {x.dtype} on {x.device.type}"
    refuse(backend, reason)
    if not is_compiling() and state.calls is not None:
        state.calls.append(Call(spec, x, params, "torch", reason))
    return torch_ops.forward(spec, x, params)
