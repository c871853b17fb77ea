"""First derivatives of plain tensors: by the kernels where they can, otherwise by torch ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.planning.backward import backward_plan
from fusedlinear.planning.problem import Device, Layout
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.forward import MOST_SPILLED_BYTES, MOST_STEPS_DOWN, choose_forward
from fusedlinear.runtime.problems import dtype_name, is_aligned, problem_of, rows_layout
from fusedlinear.runtime.routes import Route, lookup, torch_route
from fusedlinear.runtime.support import kernel_device


def _with_layout(tensor: Tensor) -> tuple[Tensor, Layout]:
    layout = rows_layout(tensor := tensor.resolve_neg())
    if layout is None:
        return tensor.contiguous(), Layout(dtype_name(tensor.dtype), (tensor.shape[-1], 1))
    return tensor, layout


def _choose_derivative(
    backend: str, activation: Activation, wanted: tuple[bool, ...], tensors: Sequence[Tensor]
) -> Route:
    (grad,) = tensors
    fallback = partial(torch_ops.layer_derivative, activation, wanted)
    facts = kernel_device(backend, tensors)
    if not isinstance(facts, Device):
        return torch_route(fallback, facts)
    from fusedlinear.runtime.triton.steps import derivative_route

    layout = _with_layout(grad)[1]
    return derivative_route(
        activation, grad.shape[-1], layout, wanted, facts, grad.device, backend == "triton"
    )


def layer_derivative(
    backend: str, activation: Activation, wanted: tuple[bool, ...], grad: Tensor, saved: Sequence[Tensor]
) -> list[Tensor | None]:
    """As `torch_ops.layer_derivative`, in one pass over memory."""
    grad = _with_layout(grad)[0]
    # Saved-tensor hooks may hand back any layout.
    saved = [torch_ops.cast(t, grad.dtype).contiguous() for t in saved]
    saved = [t if is_aligned(t) else t.clone() for t in saved]
    return lookup(_choose_derivative, (backend, activation, wanted), (grad,)).run(grad, saved)


def _in_halves(
    backend: str,
    chain: Chain,
    wanted: tuple[bool, ...],
    steps_down: int,
    grad: Tensor,
    x: Tensor,
    params: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradients of a chain that is too much for one kernel, from its recomputed middle state."""
    first, early = chain.section(0, chain.depth // 2)
    second, late = chain.section(chain.depth // 2, chain.depth)
    wants_early, tensors = (wanted[0], *wanted[1:][early]), (x, *params[early])
    is_cast = any(param.dtype != grad.dtype for param in params)
    with torch.autocast(x.device.type, grad.dtype if is_cast else None, enabled=is_cast):
        (middle,) = lookup(choose_forward, (backend, network_of(first)), tensors).run(tensors)
    wants_late = (any(wants_early), *wanted[1:][late])
    grad_middle, *found = chain_gradients(backend, second, wants_late, grad, middle, params[late], steps_down)
    if grad_middle is None:
        return [*[None] * len(wants_early), *found]
    return [*chain_gradients(backend, first, wants_early, grad_middle, x, params[early], steps_down), *found]


def _choose_chain(
    backend: str,
    chain: Chain,
    grad: Layout,
    wanted: tuple[bool, ...],
    steps_down: int,
    tensors: Sequence[Tensor],
) -> Route:
    facts, device = kernel_device(backend, tensors), tensors[0].device
    fallback = torch_route(partial(torch_ops.chain_gradients, chain, wanted), "recomputed by torch ops")
    if not isinstance(facts, Device):
        return fallback
    # The forward pass ran in the gradient's dtype, under an autocast that may have ended since.
    problem = problem_of(network_of(chain), tensors, grad.dtype)
    widths = (problem.widths[0], *(each.outputs for each in problem.products))
    if (plan := backward_plan(chain, widths, grad.dtype, facts)) is None:
        return fallback
    from fusedlinear.runtime.triton import steps

    if steps_down and chain.depth > 1:
        runner = steps.ChainBackwardRunner(chain, problem, plan, facts, grad, wanted)
        if steps.spilled_bytes(runner, tensors) > MOST_SPILLED_BYTES:
            halves = partial(_in_halves, backend, chain, wanted, steps_down - 1)
            return Route(halves, lambda: ("triton", "backward in halves"))
    return steps.chain_backward_route(chain, problem, plan, grad, wanted, facts, device, backend == "triton")


def chain_gradients(
    backend: str,
    chain: Chain,
    wanted: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    params: Sequence[Tensor],
    steps_down: int = MOST_STEPS_DOWN,
) -> list[Tensor | None]:
    """As `torch_ops.chain_gradients`, on chip."""
    (grad, layout), x = _with_layout(grad), _with_layout(x)[0]
    return lookup(_choose_chain, (backend, chain, layout, wanted, steps_down), (x, *params)).run(
        grad, x, params
    )
