"""First derivatives of plain tensors: by the kernels where they can, otherwise by torch ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.planning.backward import backward_plan
from fusedlinear.planning.problem import ALIGNMENT, Device, Layout
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.problems import dtype_name, problem_of, rows_layout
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
    saved = [t.clone() if t.data_ptr() % ALIGNMENT else t for t in saved]
    return lookup(_choose_derivative, (backend, activation, wanted), (grad,)).run(grad, saved)


def _choose_chain(
    backend: str, chain: Chain, grad: Layout, wanted: tuple[bool, ...], tensors: Sequence[Tensor]
) -> Route:
    facts, device = kernel_device(backend, tensors), tensors[0].device
    if isinstance(facts, Device):
        # The forward pass ran in the gradient's dtype, under an autocast that may have ended since.
        problem = problem_of(network_of(chain), tensors, grad.dtype)
        widths = [problem.widths[0], *(each.outputs for each in problem.products)]
        if (plan := backward_plan(widths, grad.dtype, facts)) is not None:
            from fusedlinear.runtime.triton.steps import chain_backward_route

            return chain_backward_route(
                chain, problem, plan, grad, wanted, facts, device, backend == "triton"
            )
    return torch_route(partial(torch_ops.chain_gradients, chain, wanted), "recomputed by torch ops")


def chain_gradients(
    backend: str, chain: Chain, wanted: tuple[bool, ...], grad: Tensor, x: Tensor, params: Sequence[Tensor]
) -> list[Tensor | None]:
    """As `torch_ops.chain_gradients`, on chip."""
    (grad, layout), x = _with_layout(grad), _with_layout(x)[0]
    return lookup(_choose_chain, (backend, chain, layout, wanted), (x, *params)).run(grad, x, params)
