"""The road from a call to the route that serves it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedlinear.integration import ops
from fusedlinear.integration.autograd import needs_gradients
from fusedlinear.integration.training import choose_training
from fusedlinear.integration.vmap import serve_ensemble
from fusedlinear.network.activations import IDENTITY, Activation
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.network.graph import Network
from fusedlinear.network.twin import twin
from fusedlinear.planning.problem import BYTES
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.checks import (
    autocast_dtype,
    check_call,
    compute_dtype,
    has_valid_parameters,
    is_dense,
)
from fusedlinear.runtime.forward import choose_forward
from fusedlinear.runtime.private import (
    TRACING_TYPES,
    below_vmap,
    constant_when_traced,
    function_modes_on,
    intercepted,
    is_traced,
    only_default_device,
    only_vmap,
    transformed,
    without_function_modes,
)
from fusedlinear.runtime.problems import dtype_name
from fusedlinear.runtime.routes import Route, lookup
from fusedlinear.runtime.settings import state
from fusedlinear.runtime.support import refuse

PLAIN = frozenset((Tensor, nn.Parameter))
# For a CPU input below both limits, choosing a route takes longer than any route can save.
FEW_ELEMENTS, FEW_ROWS = 4096, 128


class Call(NamedTuple):
    """One recorded call and how it was served."""

    network: Network
    tensors: Sequence[Tensor]
    route: str  # "triton", "torch" or "triton+torch"
    plan: str  # the kernels and tiles with any extra launches and scratch memory, or why torch ops ran


@contextmanager
def record(
    substitute: Callable[[Route, Network, Sequence[Tensor]], Route] | None = None,
) -> Iterator[list[Call]]:
    """Collect the calls that this thread makes, in order. `substitute` gives each another route."""
    previous = state.calls, state.substitute
    calls = state.calls = []
    state.substitute = substitute
    try:
        yield calls
    finally:
        state.calls, state.substitute = previous


def _choose(
    backend: str, network: Network, training: bool, chain: Chain | None, tensors: Sequence[Tensor]
) -> Route:
    if chain is not None:
        check_call(chain, tensors[0], tensors[1:])
    return (choose_training if training else choose_forward)(backend, network, tensors)


def _is_small(x: Tensor) -> bool:
    """Whether a call on the CPU goes straight to its twin."""
    if state.backend != "auto" or not 0 < (size := x.numel()) < FEW_ELEMENTS or state.calls is not None:
        return False
    return size < FEW_ROWS or (not x.is_nested and size < FEW_ROWS * x.size(-1))


def _serve(network: Network, tensors: Sequence[Tensor], chain: Chain | None) -> Sequence[Tensor]:
    """Run a call, checking its arguments if `chain` is given. Each step here costs 1% of a small call."""
    if intercepted() or not PLAIN.issuperset(map(type, tensors)):
        return _serve_unusual(network, tensors, chain)
    if function_modes_on():
        if not only_default_device():
            return _serve_unusual(network, tensors, chain)
        with without_function_modes():  # that mode would slow each look at a tensor, and changes nothing here
            return _serve(network, tensors, chain)
    if chain and tensors[0].is_cpu and _is_small(tensors[0]) and has_valid_parameters(chain, tensors):
        try:
            return twin(network)(tensors)
        except RuntimeError:  # x does not fit, and the checks below say how
            pass
    training = torch.is_grad_enabled() and needs_gradients(tensors)
    try:
        route = lookup(_choose, (state.backend, network, training, chain), tensors, network.inputs or 1)
    except (RuntimeError, IndexError):  # a key needs strides, memory and a last dimension
        if tensors[0].dim() and all(map(is_dense, tensors)):
            raise
        return _serve_unusual(network, tensors, chain)
    if state.calls is None:
        return route.run(tensors)
    if state.substitute is not None:
        route = state.substitute(route, network, tensors)
    outputs = route.run(tensors)
    state.calls.append(Call(network, tensors, *route.describe()))
    return outputs


def run(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Serve a call of `linear`, `mlp` or `gated_linear`."""
    if is_traced():
        return _trace_chain(chain, x, params)
    return _serve(network_of(chain), (x, *params), chain)[0]


def run_network(network: Network, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Serve any network. Whatever the kernels cannot take runs on its twin, with torch's own errors."""
    x = tensors[0]
    if type(x) is Tensor and x.is_cpu and not (is_compiling() or intercepted()) and _is_small(x):
        return twin(network)(tensors)
    return _serve(network, tensors, None)


def run_in_graph(fields: tuple[Any, ...], x: Tensor, *params: Tensor) -> Tensor:
    """A call that a model makes itself, as one node of a graph that `fuse` has captured."""
    activations, biased, gated = fields
    chain = Chain(tuple([Activation(*each) for each in activations]), biased, gated)
    if isinstance(x, TRACING_TYPES):  # Dynamo wants to know the result's shape
        check_call(chain, x, params)
        return torch_ops.forward(chain, x, params)
    return run(chain, x, params)


@constant_when_traced
def _exporter_needs_plain_torch() -> bool:
    """ONNX has no translation of our operator, and torchao's quantisers look for `linear` in a graph."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return True
    return torch.compiler.is_exporting() and "torchao.quantization.pt2e" in sys.modules


def _why_no_operator(tensors: Sequence[Tensor]) -> str | None:
    """Why an unusual call has to run on torch ops; or None if it is traced, and may become our operator."""
    x, backend = tensors[0], state.backend
    if transformed():
        return "torch.func or forward-mode AD is active"
    if not all(type(each) in (Tensor, nn.Parameter, *TRACING_TYPES) and is_dense(each) for each in tensors):
        return "a tensor is sparse, nested or of a subclass"
    if not is_compiling() and not any(isinstance(tensor, TRACING_TYPES) for tensor in tensors):
        return "a mode or a tracer needs to see each operation"
    if _exporter_needs_plain_torch():
        return "an exporter needs plain torch"
    if (
        x.dim()
        and dtype_name(x.dtype) in BYTES
        and (backend == "triton" or (backend == "auto" and x.is_cuda))
    ):
        return None
    return f"traced with {x.dtype} on {x.device.type}"


def _chain_operator(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    dtype, last = compute_dtype(x), chain.activations[chain.depth - 1]
    # CUDA's autocast gives some activations float32 results.
    widens = last.kind.autocasts_to_float32 and x.is_cuda and dtype == autocast_dtype(x.device)
    if widens and not chain.gated:
        chain = Chain((*chain.activations[:-1], IDENTITY), chain.biased)
    y = ops.forward(chain, x.to(dtype), [param.to(dtype) for param in params])
    if not widens:
        return y
    return y.float() if chain.gated else last.apply(y)


def _trace_chain(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`run` as Dynamo sees it."""
    if not is_compiling():  # `fuse` is tracing, not torch.compile
        activations = tuple([(each.name, each.scalars) for each in chain.activations])
        return run_in_graph((activations, chain.biased, chain.gated), x, *params)
    check_call(chain, x, params)
    reason = _why_no_operator((x, *params))
    if reason is None:
        return _chain_operator(chain, x, params)
    refuse(state.backend, reason)
    return torch_ops.forward(chain, x, params)


def _serve_unusual(network: Network, tensors: Sequence[Tensor], chain: Chain | None) -> Sequence[Tensor]:
    """Tracing, transforms, and tensors that are not plain."""
    # For these tracers a size is not a number. A wrapped weight, such as opacus's, may not give its rank.
    is_opaque = torch.jit.is_tracing() or any(isinstance(each, torch.fx.Proxy) for each in tensors)
    is_wrapped = any(
        isinstance(each, Tensor) and type(each) not in (*PLAIN, *TRACING_TYPES) for each in tensors[1:]
    )
    if chain and not is_opaque and not is_wrapped:
        check_call(chain, tensors[0], tensors[1:])
    if (
        only_vmap()
        and PLAIN.issuperset(map(type, tensors))
        and (tensors[0].is_cuda or state.backend == "triton" or state.substitute is not None)
    ):
        outputs = below_vmap(partial(serve_ensemble, partial(_serve, chain=None), network), tensors)
        if outputs is not None:
            return outputs
    reason = _why_no_operator(tensors)
    if reason is None and chain:
        return (_chain_operator(chain, tensors[0], tensors[1:]),)
    if reason is None:
        return torch.ops.fusedlinear.network(list(tensors), network.json, autocast_dtype(tensors[0].device))
    refuse(state.backend, reason)
    if not is_compiling() and state.calls is not None:
        state.calls.append(Call(network, tensors, "torch", reason))
    return twin(network)(tensors)
