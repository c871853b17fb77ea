"""First derivatives of plain tensors: by the kernels where they can, otherwise by torch ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.network.chain import Chain
from fusedlinear.planning import planner
from fusedlinear.planning.problem import ALIGNMENT, Device, Layout
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.problems import dense_layout, problem_of, rows_layout
from fusedlinear.runtime.routes import Route, lookup, torch_route
from fusedlinear.runtime.support import kernel_device


def _with_layout(tensor: Tensor) -> tuple[Tensor, Layout]:
    layout = rows_layout(tensor := tensor.resolve_neg())
    return (tensor.contiguous(), dense_layout(tensor)) if layout is None else (tensor, layout)


def _choose_derivative(
    backend: str, activation: Activation, wanted: tuple[bool, ...], grad: Tensor, _: Sequence[Tensor]
) -> Route:
    fallback = partial(torch_ops.layer_derivative, activation, wanted)
    facts = kernel_device(backend, grad, ())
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
    return lookup(_choose_derivative, (backend, activation, wanted), grad, ()).run(grad, saved)


def _choose_chain(
    backend: str, spec: Chain, grad: Layout, wanted: tuple[bool, ...], x: Tensor, params: Sequence[Tensor]
) -> Route:
    facts = kernel_device(backend, x, params)
    if isinstance(facts, Device):
        problem = problem_of(spec, x, params)
        problem = problem._replace(dtype=grad.dtype, tf32=problem.tf32 and grad.dtype == "float32")
        plan = planner.backward_plan(problem, facts)
        if plan is not None:
            from fusedlinear.runtime.triton.steps import chain_backward_route

            return chain_backward_route(problem, plan, grad, wanted, facts, x.device, backend == "triton")
    return torch_route(partial(torch_ops.chain_gradients, spec, wanted), "recomputed by torch ops")


def chain_gradients(
    backend: str, spec: Chain, wanted: tuple[bool, ...], grad: Tensor, x: Tensor, params: Sequence[Tensor]
) -> list[Tensor | None]:
    """As `torch_ops.chain_gradients`, on chip."""
    (grad, layout), x = _with_layout(grad), _with_layout(x)[0]
    return lookup(_choose_chain, (backend, spec, layout, wanted), x, params).run(grad, x, params)
