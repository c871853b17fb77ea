"""The kernels as torch operators, for torch.compile and torch.export. Eager calls never pass through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlinear.integration import autograd, training
from fusedlinear.network.activations import TABLE, Activation
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.network.graph import Network
from fusedlinear.network.twin import twin
from fusedlinear.planning.problem import H100
from fusedlinear.runtime import backward, torch_ops
from fusedlinear.runtime.checks import compute_dtype
from fusedlinear.runtime.forward import choose_forward
from fusedlinear.runtime.geometry import output_format
from fusedlinear.runtime.private import below_autograd, copies, show_flop_counters
from fusedlinear.runtime.routes import lookup
from fusedlinear.runtime.settings import state

_CHAIN = "Tensor x, Tensor[] params, str[] activations, float[] scalars, bool[] biased, bool gated"
_TAGS = [torch.Tag.pt2_compliant_tag]


def _fields(chain: Chain) -> tuple[list[str], list[float], list[bool], bool]:
    scalars = [scalar for activation in chain.activations for scalar in activation.scalars]
    return [activation.name for activation in chain.activations], scalars, list(chain.biased), chain.gated


def _chain(names: Sequence[str], scalars: Sequence[float], biased: Sequence[bool], gated: bool) -> Chain:
    values = iter(scalars)
    activations = tuple(Activation(name, tuple(next(values) for _ in TABLE[name].scalars)) for name in names)
    return Chain(activations, tuple(biased), gated)


def _autocast(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> torch.autocast:
    """The autocast that a call was traced under. A compiled graph runs with none."""
    return torch.autocast(tensors[0].device.type, dtype, enabled=dtype is not None)


# Not a `custom_op`, whose autograd kernel is always one node that saves what the operator was given.
torch.library.define(
    "fusedlinear::network", "(Tensor[] tensors, str network, ScalarType? autocast) -> Tensor[]", tags=_TAGS
)


def _as_results(network: Network, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results have the strides that a tracer was told, and share no memory with anything."""
    results = []
    for at, y in zip(network.outputs, outputs, strict=True):
        memory_format = output_format(network, tensors[0]) if y.dim() == 4 else torch.contiguous_format
        is_view = network.producer(at).op.is_view
        results.append(
            y.clone(memory_format=memory_format) if is_view else y.contiguous(memory_format=memory_format)
        )
    return results


def _network(tensors: list[Tensor], text: str, autocast: torch.dtype | None) -> list[Tensor]:
    network = Network.from_json(text)
    with _autocast(tensors, autocast):
        outputs = lookup(choose_forward, (state.backend, network), tensors, network.inputs or 1).run(tensors)
    return _as_results(network, tensors, outputs)


def _plain_network(tensors: list[Tensor], text: str, autocast: torch.dtype | None) -> list[Tensor]:
    network = Network.from_json(text)
    with _autocast(tensors, autocast):
        return _as_results(network, tensors, twin(network)(tensors))


torch.library.register_kernel("fusedlinear::network", None, _network)
torch.library.register_fake("fusedlinear::network", _plain_network)
show_flop_counters("fusedlinear::network", _plain_network)


@torch.library.custom_op(
    "fusedlinear::chain_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_CHAIN}, bool[] wanted) -> Tensor[]",
)
def _chain_backward(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    found = backward.chain_gradients(state.backend, _chain(*fields[:-1]), tuple(fields[-1]), grad, x, params)
    return [each.contiguous() for each in found if each is not None]


@_chain_backward.register_fake
def _(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip((x, *params), fields[-1], strict=True) if flag]


def _plain_chain_backward(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    found = torch_ops.chain_gradients(_chain(*fields[:-1]), fields[-1], grad, x, params)
    return [each for each in found if each is not None]


show_flop_counters("fusedlinear::chain_backward", _plain_chain_backward)


@torch.library.custom_op("fusedlinear::snapshot", mutates_args=())
def _snapshot(params: list[Tensor]) -> list[Tensor]:
    """An operator, because the compiler would drop plain copies, or put them off until the backward pass."""
    return list(copies(params))


_snapshot.register_fake(lambda params: [torch.empty_like(param) for param in params])


class _Fused(autograd.Fused):
    """A node whose chain kernels a tracer can record."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *grad_sums: Tensor | None) -> Any:
        if ctx.chain.depth == 1 or grad is None or torch.is_grad_enabled():
            return autograd.Fused.backward(ctx, grad, *grad_sums)
        x, *params = ctx.saved_tensors
        found = iter(_chain_backward(grad, x, params, *_fields(ctx.chain), list(ctx.wanted)))
        return None, *[next(found) if flag else None for flag in ctx.wanted]


def _node(chain: Chain, tensors: Sequence[Tensor]) -> Tensor:
    x, *params = [tensor.to(compute_dtype(tensor)) for tensor in tensors]
    snapshot = autograd.Snapshot.apply(_snapshot, *params) if chain.depth > 1 else ()
    text = network_of(chain, autograd.keeps_sums(chain)).json

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # Reading the snapshot here is what keeps it in the compiler's forward graph.
        with below_autograd():
            return torch.ops.fusedlinear.network.default([tensors[0], *(snapshot or tensors[1:])], text, None)

    return _Fused.apply(
        autograd.Node(state.backend, chain, run, autograd.HigherDerivatives(), snapshot), x, *params
    )[0]


@torch.library.impl("fusedlinear::network", "Autograd")
def _(tensors: list[Tensor], text: str, autocast: torch.dtype | None) -> list[Tensor]:
    """Cuts a call into autograd nodes when it runs, so that a graph traced for inference trains as well."""
    if not autograd.needs_gradients(tensors):
        with below_autograd():
            return torch.ops.fusedlinear.network.default(tensors, text, autocast)
    network = Network.from_json(text)
    with _autocast(tensors, autocast):
        # As for an H100. On a GPU that cannot hold such a chain, its backward operator runs torch ops.
        return _as_results(network, tensors, training.in_nodes(network, H100, _node)(tensors))


# Takes a chain as plain lists, because Dynamo cannot trace the code that builds a Network.
torch.library.define("fusedlinear::forward", f"({_CHAIN}, bool keep_sums) -> Tensor[]", tags=_TAGS)


@torch.library.impl("fusedlinear::forward", "CompositeImplicitAutograd")
def _(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    return torch.ops.fusedlinear.network(
        [x, *params], network_of(_chain(*fields[:-1]), fields[-1]).json, None
    )


def forward(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """All tensors have one dtype."""
    return torch.ops.fusedlinear.forward(x, list(params), *_fields(chain), False)[0]
