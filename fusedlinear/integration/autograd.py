"""Derivatives of a fused layer and of a fused chain, right to any order.

A first derivative of plain tensors goes to the kernels. Anything else is made of differentiable torch ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.network.chain import Chain
from fusedlinear.runtime import backward, torch_ops
from fusedlinear.runtime.private import has_memory, intercepted, release_saved_tensors
from fusedlinear.runtime.torch_ops import matrix


def keeps_sums(chain: Chain) -> bool:
    """Whether the forward pass must return its sums (pre-activations) for the backward pass."""
    return chain.gated or (chain.depth == 1 and chain.activations[0].kind.saves == "sum")


class HigherDerivatives:
    """Tells a route that one of its backward passes has itself been recorded for differentiation."""

    were_taken = False


class Node(NamedTuple):
    """What `Fused` takes beside x and the parameters."""

    backend: str
    chain: Chain
    run: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from (x, *parameters) to (output, *kept sums)
    higher_derivatives: HigherDerivatives
    snapshot: Sequence[Tensor] = ()  # a chain's parameters, from `Snapshot`


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _to_save(
    node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """What the `wanted` gradients of `inputs` (x, then the parameters) need, and no more."""
    chain = node.chain
    if chain.depth > 1:
        return inputs[0], *node.snapshot
    needs_x = any(weight for weight, _ in chain.pairs(wanted[1:]))
    weights = [weight if wanted[0] else None for weight, _ in chain.pairs(inputs[1:])]
    saved: Sequence[Tensor] = ()
    if keeps_sums(chain):
        saved = outputs[1:]
    elif chain.activations[0].kind.saves:
        saved = outputs[:1]
    return inputs[0] if needs_x else None, *weights, *saved


def _kernels_apply(grad: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or intercepted():
        return False
    return type(grad) is Tensor and has_memory(grad)


def gradients(ctx: Any, grad: Tensor | None, grad_sums: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients of x and the parameters. Kept sums have gradients of their own in higher derivatives."""
    chain, wanted, tensors = ctx.chain, ctx.wanted, ctx.saved_tensors
    given = [each for each in grad_sums if each is not None]
    if grad is None:
        if not given:
            return [None] * len(wanted)
        grad = torch.zeros_like(given[0])
    if torch.is_grad_enabled():
        ctx.higher_derivatives.were_taken = True
    if chain.depth > 1:
        arguments = (chain, wanted, grad, tensors[0], tensors[1:])
        return (
            backward.chain_gradients(ctx.backend, *arguments)
            if _kernels_apply(grad)
            else torch_ops.chain_gradients(*arguments)
        )

    branches = len(chain.activations)
    x, weights, saved = tensors[0], tensors[1 : 1 + branches], tensors[1 + branches :]
    derivative = (chain.activations[0], _needs(chain, wanted), grad)
    if saved and not given and _kernels_apply(grad):
        found = backward.layer_derivative(ctx.backend, *derivative, saved)
        # Free the saved activation before the input's gradient is allocated, as torch does.
        del tensors, saved
        release_saved_tensors(ctx)
    else:
        found = torch_ops.layer_derivative(*derivative, saved, grad_sums)
    return _products(chain, wanted, found, x, weights)


def _needs(chain: Chain, wanted: Sequence[bool]) -> tuple[bool, ...]:
    """Which results of `layer_derivative` the `wanted` gradients rest on."""
    flags = chain.pairs(wanted[1:])
    return (*[wanted[0] or weight for weight, _ in flags], *[bool(bias) for _, bias in flags])


def _products(
    chain: Chain, wanted: Sequence[bool], found: Sequence[Tensor | None], x: Tensor, weights: Sequence[Tensor]
) -> list[Tensor | None]:
    """One layer's gradients, from what `layer_derivative` found."""
    grad_x, result = None, []
    for (wants_weight, wants_bias), weight, dz, db in zip(
        chain.pairs(wanted[1:]), weights, found, found[len(weights) :], strict=False
    ):
        if dz is not None and wanted[0]:
            grad_x = dz @ weight if grad_x is None else grad_x + dz @ weight
        result.append(matrix(dz).t() @ matrix(x) if dz is not None and wants_weight else None)
        if wants_bias is not None:  # None means that the layer has no bias
            result.append(db)
    return [grad_x, *result]


class Snapshot(torch.autograd.Function):
    """Copies of a chain's parameters, made by `copy`, for its backward pass to recompute from.

    By then the parameters may have changed, even with no sign in their version counters. A higher derivative
    reaches them through this node. A first derivative goes straight from `Fused`, and never runs it.
    """

    @staticmethod
    def forward(ctx: Any, copy: Callable[[list[Tensor]], Sequence[Tensor]], *params: Tensor) -> Any:
        snapshot, wanted = copy(list(params)), ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*[each for each, flag in zip(snapshot, wanted, strict=True) if not flag])
        ctx.set_materialize_grads(False)
        return tuple(snapshot)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads


class Fused(torch.autograd.Function):
    """`ctx` is set up in `forward`, which takes a third of the time that `setup_context` would."""

    @staticmethod
    def forward(ctx: Any, node: Node, *inputs: Tensor) -> Any:
        ctx.backend, ctx.chain, ctx.wanted = node.backend, node.chain, tuple(ctx.needs_input_grad[1:])
        ctx.higher_derivatives = node.higher_derivatives
        outputs = node.run(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*_to_save(node, inputs, outputs, ctx.wanted))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *grad_sums: Tensor | None) -> Any:
        return None, *gradients(ctx, grad, grad_sums)
