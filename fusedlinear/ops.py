"""The kernels as torch operators, for torch.compile and torch.export. Eager calls never pass through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlinear import autograd
from fusedlinear.activations import IDENTITY, TABLE, Activation
from fusedlinear.backends import backward, torch_ops
from fusedlinear.backends.forward import choose_forward
from fusedlinear.backends.problems import dtype_name
from fusedlinear.backends.routes import lookup
from fusedlinear.planning import planner
from fusedlinear.planning.problem import H100, Layer, Layout, Problem
from fusedlinear.private import below_autograd, copies, show_flop_counters
from fusedlinear.settings import state
from fusedlinear.spec import Spec

_CALL = "Tensor x, Tensor[] params, str[] activations, float[] scalars, bool[] biased, bool gated"


def _fields(spec: Spec) -> tuple[list[str], list[float], list[bool], bool]:
    scalars = [scalar for activation in spec.activations for scalar in activation.scalars]
    return [activation.name for activation in spec.activations], scalars, list(spec.biased), spec.gated


def _spec(names: Sequence[str], scalars: Sequence[float], biased: Sequence[bool], gated: bool) -> Spec:
    values = iter(scalars)
    activations = tuple(Activation(name, tuple(next(values) for _ in TABLE[name].scalars)) for name in names)
    return Spec(activations, tuple(biased), gated)


# Not a `custom_op`, whose autograd kernel is always one node that saves what the operator was given.
torch.library.define(
    "fusedlinear::forward", f"({_CALL}, bool keep_sums) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)


def _forward(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    with torch.autocast(x.device.type, enabled=False):  # the caller has cast
        route = lookup(choose_forward, (state.backend, _spec(*fields[:-1]), fields[-1]), x, params)
        outputs = [output.contiguous() for output in route.run(x, params)]
    return outputs


torch.library.register_kernel("fusedlinear::forward", None, _forward)


def _plain_forward(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    spec, keep_sums = _spec(*fields[:-1]), fields[-1]
    return (
        torch_ops.forward_keeping_sums(spec, x, params) if keep_sums else [torch_ops.forward(spec, x, params)]
    )


show_flop_counters("fusedlinear::forward", _plain_forward)


@torch.library.register_fake("fusedlinear::forward")
def _(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    pairs = _spec(*fields[:-1]).pairs(params)
    return [x.new_empty(*x.shape[:-1], pairs[-1][0].shape[0]) for _ in range(1 + fields[-1] * len(pairs))]


@torch.library.custom_op(
    "fusedlinear::chain_backward",
    mutates_args=(),
    schema=f"(Tensor grad, {_CALL}, bool[] wanted) -> Tensor[]",
)
def _chain_backward(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    found = backward.chain_gradients(state.backend, _spec(*fields[:-1]), tuple(fields[-1]), grad, x, params)
    return [each.contiguous() for each in found if each is not None]


@_chain_backward.register_fake
def _(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip((x, *params), fields[-1], strict=True) if flag]


def _plain_chain_backward(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    found = torch_ops.chain_gradients(_spec(*fields[:-1]), fields[-1], grad, x, params)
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
        if ctx.spec.depth == 1 or grad is None or torch.is_grad_enabled():
            return autograd.Fused.backward(ctx, grad, *grad_sums)
        x, *params = ctx.saved_tensors
        found = iter(_chain_backward(grad, x, params, *_fields(ctx.spec), list(ctx.wanted)))
        return None, *[next(found) if flag else None for flag in ctx.wanted]


def _node(spec: Spec, x: Tensor, params: list[Tensor], keep_sums: bool) -> Sequence[Tensor]:
    snapshot = autograd.Snapshot.apply(_snapshot, *params) if spec.depth > 1 else ()
    fields = (*_fields(spec), keep_sums or autograd.keeps_sums(spec))

    def run(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        # Reading the snapshot here is what keeps it in the compiler's forward graph.
        with below_autograd():
            return torch.ops.fusedlinear.forward.default(x, list(snapshot or params), *fields)

    return _Fused.apply(autograd.Node(state.backend, spec, run, snapshot), x, *params)


def _training_cut(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> list[tuple[int, int]]:
    """As for an H100. On a GPU that cannot hold such a chain, its backward operator runs torch ops."""
    layout = Layout(dtype_name(x.dtype), ())
    layers = [
        Layer(int(weight.shape[1]), int(weight.shape[0]), activation, layout, None)
        for (weight, _), activation in zip(spec.pairs(params), spec.activations, strict=True)
    ]
    problem = Problem(0, layout.dtype, layout, tuple(layers), spec.gated)
    return planner.training_cut(problem, H100, params[0].requires_grad)


@torch.library.impl("fusedlinear::forward", "Autograd")
def _(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    """Cuts a call into autograd nodes when it runs, so that a graph traced for inference trains as well."""
    if not autograd.needs_gradients(x, params):
        with below_autograd():
            return torch.ops.fusedlinear.forward.default(x, params, *fields)
    spec, keep_sums = _spec(*fields[:-1]), fields[-1]
    last = spec.activations[-1]
    if not last.kind.elementwise:  # the kernels do not differentiate softmax
        spec = spec._replace(activations=(*spec.activations[:-1], IDENTITY))
    for start, stop in _training_cut(spec, x, params):
        section, where = spec.section(start, stop)
        x, *sums = _node(section, x, params[where], keep_sums)
    y = x if last.kind.elementwise else last.apply(x).to(x.dtype)  # autocast may have widened it
    return [y, *sums] if keep_sums else [y]


def forward(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """All tensors have one dtype."""
    return torch.ops.fusedlinear.forward(x, list(params), *_fields(spec), False)[0]
