"""Layers whose activations have no name: any function or module that a user passes as `activation=`.

Stock modules are read directly. Anything else is captured with the layers around it, as `fuse` would capture
a forward that spelled them out. Where neither works, each layer is a fused call and the activation follows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import getitem
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlinear.conversion import stock
from fusedlinear.conversion.capture import layers
from fusedlinear.conversion.capture.layers import Held, Reading
from fusedlinear.conversion.capture.methods import Captures
from fusedlinear.conversion.capture.sequential import Guard, table_of
from fusedlinear.conversion.match.rewrite import fuse_graph
from fusedlinear.conversion.private import children, dynamo_callback, transform_traced_graph
from fusedlinear.integration import dispatch
from fusedlinear.network.activations import IDENTITY, Activation
from fusedlinear.network.chain import Chain
from fusedlinear.network.graph import Network
from fusedlinear.network.stages.elementwise import MULTIPLY
from fusedlinear.network.stages.spelling import Term
from fusedlinear.runtime.checks import check_call
from fusedlinear.runtime.private import (
    function_modes_on,
    has_global_hooks,
    intercepted,
    is_traced,
    only_default_device,
)

AnyActivation: TypeAlias = Activation | Callable[[Tensor], Tensor]
# A layer's weight, its bias and its activation. The two layers of a gated pair both read x.
Layer: TypeAlias = tuple[Tensor, Tensor | None, AnyActivation]


def activate(activation: AnyActivation, z: Tensor) -> Tensor:
    return activation.apply(z) if isinstance(activation, Activation) else activation(z)


def _plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: AnyActivation) -> Tensor:
    return activate(activation, F.linear(x, weight, bias))


def _fused_layer(x: Tensor, weight: Tensor, bias: Tensor | None, activation: AnyActivation) -> Tensor:
    named = activation if isinstance(activation, Activation) else IDENTITY
    z = dispatch.run(Chain((named,), (bias is not None,)), x, (weight,) if bias is None else (weight, bias))
    return z if isinstance(activation, Activation) else activation(z)


def formula(
    x: Tensor, parts: Sequence[Layer], gated: bool, apply: Callable[..., Tensor] = _plain_layer
) -> Tensor:
    if gated:
        return apply(x, *parts[0]) * apply(x, *parts[1])
    for layer in parts:
        x = apply(x, *layer)
    return x


_one_by_one = functools.partial(formula, apply=_fused_layer)


class _Stock(NamedTuple):
    network: Network
    slots: list[tuple[int, str]]  # of its tensors after x; layers have even positions, activations odd ones
    bindings: stock.Bindings
    is_unpatched: bool


@functools.lru_cache(maxsize=1024)
def _stock_network(
    readings: tuple[Reading, ...], classes: tuple[type, ...], gated: bool, rank: int, dtype: torch.dtype
) -> _Stock | None:
    """`readings` alternate between a layer and its activation. If `gated`, position 2 is the up layer."""
    terms: dict[int, Term] = {}
    results = [first := layers.unknown_input(rank, dtype)]
    for position, reading in enumerate(readings):
        found = layers.term_for(reading, position, first if gated and position == 2 else results[-1])
        if found is None or found[0].axis not in (None, -1):
            return None
        terms[position], result = found
        results.append(result)
    if gated:
        gate, up = results[2], results[4]
        terms[len(terms)] = Term(MULTIPLY, (gate, up))
    bindings = stock.class_bindings(classes) + stock.function_bindings(each.function for each in readings)
    return _Stock(*layers.network_for(terms), bindings, bindings.are_stock())


def _read(activation: AnyActivation) -> Reading | None:
    if isinstance(activation, Activation):
        name, scalars = activation
        if name == "gelu_tanh":
            return Reading("gelu", ("tanh",))
        if name in ("softmax", "log_softmax"):
            return Reading(name, (-1,))
        return Reading("Sine.sin" if name == "sin" else name, scalars)
    return layers.read(activation) if isinstance(activation, nn.Module) else None


def as_module(activation: AnyActivation) -> nn.Module | None:
    """A named activation as the equal Sequential has it, unless it is the identity or has no module."""
    if not isinstance(activation, Activation) or activation == IDENTITY:
        return None
    reading: Any = _read(activation)
    classes = [cls for cls, (spelling, *_) in layers.MODULES.items() if spelling == reading.spelling]
    return classes[0](*reading.arguments) if classes else None


def _find_stock(x: Tensor, parts: Sequence[Layer], gated: bool) -> _Stock | None:
    """None unless every activation is named or a stock module."""
    readings = []
    for weight, bias, activation in parts:
        reading = _read(activation)
        if reading is None or (reading.function == "glu" and torch.is_grad_enabled()):
            return None
        held = Held("weight", tuple(weight.shape)), None if bias is None else Held("bias", tuple(bias.shape))
        readings += [Reading("linear", held), reading]
    classes: Any = tuple(type(activation) for *_, activation in parts if isinstance(activation, nn.Module))
    found = _stock_network(tuple(readings), classes, gated, x.dim(), x.dtype)
    if found is not None and not found.bindings.hold():  # a torch function has been patched, or put back
        _stock_network.cache_clear()
        found = _stock_network(tuple(readings), classes, gated, x.dim(), x.dtype)
    return found if found is not None and found.is_unpatched else None


def _run_stock(found: _Stock, x: Tensor, parts: Sequence[Layer]) -> Tensor:
    tensors = []
    for position, name in found.slots:
        weight, bias, activation = parts[position // 2]
        if position % 2:
            tensors.append(getattr(activation, name))
        else:
            tensors.append(weight if name == "weight" else bias)
    try:
        return dispatch.run_network(found.network, (x, *tensors))[0]
    except RuntimeError:
        weight, bias, _ = parts[0]
        check_call(Chain((IDENTITY,), (bias is not None,)), x, (weight,) if bias is None else (weight, bias))
        raise


class _CachedNetwork:
    """The network of a FusedMLP with stock activations. Reading them anew takes as long as a small call."""

    def __init__(self, mlp: nn.Module, found: _Stock, x: Tensor) -> None:
        self.network, self.input = found.network, (x.dim(), x.dtype)
        self.children = tuple(children(mlp))
        self.guard = Guard(self.children, found.bindings)
        self.tables = [table_of(getattr(mlp, str(at)), name) for at, name in found.slots]
        self.names = [name for _, name in found.slots]


# Not on the module, whose copies and pickles must not carry it.
_cached_networks: WeakKeyDictionary[nn.Module, _CachedNetwork] = WeakKeyDictionary()


def run_again(mlp: nn.Module, x: Tensor) -> Tensor | None:
    """The result of a FusedMLP that has not changed since `run`, or else None."""
    if (
        is_traced()
        or dynamo_callback()
        or has_global_hooks()
        or (cached := _cached_networks.get(mlp)) is None
    ):
        return None
    if type(x) is not Tensor or (x.dim(), x.dtype) != cached.input:
        return None
    if tuple(children(mlp)) != cached.children or not cached.guard.holds():
        return None
    try:
        return dispatch.run_network(cached.network, (x, *map(getitem, cached.tables, cached.names)))[0]
    except RuntimeError:
        return None  # `run` names the bad argument


@functools.lru_cache(maxsize=256)
def _captures(kind: Hashable) -> Captures:
    """Each kind of call has its own limit on captures, and its own record of the sizes that vary."""
    return Captures()


def _kind(activation: AnyActivation) -> Hashable:
    """Equal for a lambda that is made anew at each call. It keeps no parameter alive."""
    if isinstance(activation, (Activation, BuiltinFunctionType)):
        return activation
    function: Any = activation.func if isinstance(activation, functools.partial) else activation
    return function.__code__ if hasattr(function, "__code__") else function.__class__


def run(x: Tensor, parts: Sequence[Layer], gated: bool = False, mlp: nn.Module | None = None) -> Tensor:
    """`mlp` is the FusedMLP that holds `parts`, if any. Its next call may then take `run_again`."""
    if is_traced():
        transform_traced_graph(fuse_graph)
        return formula(x, parts, gated)
    tensors = [x, *(weight for weight, _, _ in parts), *(bias for _, bias, _ in parts if bias is not None)]
    if not all(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in tensors):
        return _one_by_one(x, parts, gated)  # which names the bad argument
    if has_global_hooks() or dynamo_callback():
        return _one_by_one(x, parts, gated)
    if (found := _find_stock(x, parts, gated)) is not None:
        if mlp is not None and not any(type(activation) is nn.GLU for *_, activation in parts):
            # Not with a GLU, whose slices have fixed bounds that go stale if a weight is resized.
            _cached_networks[mlp] = _CachedNetwork(mlp, found, x)
        return _run_stock(found, x, parts)
    if intercepted() or (function_modes_on() and not only_default_device()):
        return _one_by_one(x, parts, gated)
    kind = gated, *((weight.shape, bias is None, _kind(activation)) for weight, bias, activation in parts)
    return _captures(kind).call(formula, (x, tuple(parts), gated), {}, _one_by_one)
