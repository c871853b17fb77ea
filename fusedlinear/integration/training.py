"""The route of a call that needs gradients: a run of autograd nodes, each a chain or a single layer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedlinear.integration.autograd import Fused, Node, Snapshot, keeps_sums
from fusedlinear.network.chain import Chain
from fusedlinear.planning import planner
from fusedlinear.planning.plans import TorchStep
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.forward import chosen_plan, in_series, plan_route, taking_any_rows
from fusedlinear.runtime.private import copies
from fusedlinear.runtime.problems import problem_of
from fusedlinear.runtime.routes import Route, torch_route
from fusedlinear.runtime.support import kernel_device
from fusedlinear.tuning import winners


def _on_torch(spec: Chain, reason: str) -> Route:
    return torch_route(lambda x, params: (torch_ops.forward(spec, x, params),), reason)


def _node(backend: str, problem: Problem, facts: Device, device: torch.device) -> Route:
    spec, dtype = problem.spec, getattr(torch, problem.dtype)
    is_chain, needs_cast = problem.depth > 1, problem.needs_cast
    # Autocast's copies are made where autograd sees them. A chain's kernels cast its parameters as they
    # load, but x is saved, and under autocast torch lets the caller go on to edit it in place.
    if is_chain:
        problem = problem._replace(x=problem.after_cast().x)
    else:
        problem = problem._replace(keep_sums=keeps_sums(spec))
        if backend == "auto" and not planner.trains_faster(problem, facts):
            return _on_torch(spec, str(TorchStep()))
        problem = problem.after_cast()
    forward = plan_route(problem, chosen_plan(backend, problem, facts), facts, device, backend == "triton")
    layer, backward = Node(backend, spec, forward.run), planner.backward_plan(problem, facts)

    def run_chain(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        node = Node(backend, spec, forward.run, Snapshot.apply(copies, *params))
        return Fused.apply(node, torch_ops.cast(x, dtype), *params)

    def run_layer(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        if needs_cast:
            x, *params = [torch_ops.cast(tensor, dtype) for tensor in (x, *params)]
        return Fused.apply(layer, x, *params)

    def describe() -> tuple[str, str]:
        name, plan = forward.describe()
        return name, plan if backward is None else f"{plan}; {backward}"

    return Route(run_chain if is_chain else run_layer, describe)


def choose_training(
    backend: str, spec: Chain, may_keep_x: bool, x: Tensor, params: Sequence[Tensor]
) -> Route:
    facts = kernel_device(backend, x, params)
    if not isinstance(facts, Device):
        return _on_torch(spec, facts)
    problem = problem_of(spec, x, params)
    if backend == "auto" and winners.find(problem, facts) == planner.torch_plan(problem):
        return _on_torch(spec, f"{TorchStep()}, which tune found fastest")
    nodes = [
        (_node(backend, problem.section(*part), facts, x.device), spec.section(*part)[1])
        for part in planner.training_cut(problem, facts, may_keep_x)
    ]
    return taking_any_rows(in_series(nodes, problem), x)
