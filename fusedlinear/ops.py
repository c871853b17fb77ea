"""The kernels as torch operators, for torch.compile and torch.export. Eager calls never pass through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlinear import autograd
from fusedlinear.activations import TABLE, Activation
from fusedlinear.backends import backward
from fusedlinear.backends.forward import choose_forward
from fusedlinear.backends.routes import lookup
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


@torch.library.custom_op(
    "fusedlinear::forward", mutates_args=(), schema=f"({_CALL}, bool keep_sums) -> Tensor[]"
)
def _forward(x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    with torch.autocast(x.device.type, enabled=False):  # the caller has cast
        route = lookup(choose_forward, (state.backend, _spec(*fields[:-1]), fields[-1]), x, params)
        outputs = [output.contiguous() for output in route.run(x, params)]
    return outputs


@_forward.register_fake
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
    # The parameters' gradients are views of one tensor, and an operator's results may not share memory.
    first = [] if found[0] is None else [found[0].contiguous()]
    return first + [
        each.clone(memory_format=torch.contiguous_format) for each in found[1:] if each is not None
    ]


@_chain_backward.register_fake
def _(grad: Tensor, x: Tensor, params: list[Tensor], *fields: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, flag in zip((x, *params), fields[-1], strict=True) if flag]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, params, *fields, keep_sums = inputs
    spec, tensors = _spec(*fields), (x, *params)
    ctx.backend, ctx.lists = state.backend, [[] if each == [] else None for each in fields]
    # A graph traced for inference keeps no sums, and may still be differentiated: then it recomputes.
    ctx.recompute = not spec.activations[-1].kind.elementwise or (autograd.keeps_sums(spec) and not keep_sums)
    if ctx.recompute:
        ctx.spec, ctx.wanted = spec, [t.requires_grad for t in tensors]
        ctx.save_for_backward(*tensors)
    else:
        autograd.save(ctx, spec, tensors, output, [t.requires_grad for t in tensors])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    found: list[Tensor | None]
    if ctx.recompute:
        found = autograd.recomputed_gradients(ctx.spec, ctx.wanted, grads[0], *ctx.saved_tensors)
    elif ctx.spec.depth > 1 and not torch.is_grad_enabled():
        x, *params = ctx.saved_tensors
        results = iter(_chain_backward(grads[0], x, params, *_fields(ctx.spec), list(ctx.wanted)))
        found = [next(results) if flag else None for flag in ctx.wanted]
    else:
        found = autograd.gradients(ctx, grads[0], grads[1:])
    return found[0], found[1:], *ctx.lists, None


_forward.register_autograd(_backward, setup_context=_setup)


def forward(spec: Spec, x: Tensor, params: Sequence[Tensor], training: bool) -> Tensor:
    """One autograd node. All tensors have one dtype."""
    keep_sums = training and autograd.keeps_sums(spec)
    return torch.ops.fusedlinear.forward(x, list(params), *_fields(spec), keep_sums)[0]
