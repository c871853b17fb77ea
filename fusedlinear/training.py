"""The route of a call that needs gradients: a run of autograd nodes, each a chain or a single layer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fusedlinear import winners
from fusedlinear.autograd import Fused, keeps_sums
from fusedlinear.backends import torch_ops
from fusedlinear.backends.forward import chosen_plan, in_series, plan_route, taking_any_rows
from fusedlinear.backends.problems import problem_of
from fusedlinear.backends.routes import Route, torch_route
from fusedlinear.backends.support import kernel_device
from fusedlinear.planning import planner
from fusedlinear.planning.plans import TorchStep
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.spec import Spec


def _on_torch(spec: Spec, reason: str) -> Route:
    return torch_route(lambda x, params: (torch_ops.forward(spec, x, params),), reason)


def _node(backend: str, problem: Problem, facts: Device, device: torch.device) -> Route:
    spec, cast = problem.spec, None
    if problem.depth == 1:
        problem = problem._replace(keep_sums=keeps_sums(spec))
        if backend == "auto" and not planner.trains_faster(problem, facts):
            return _on_torch(spec, str(TorchStep()))
        if problem.needs_cast:  # where autograd sees it; a chain's kernels cast as they load
            cast, problem = partial(torch_ops.cast, dtype=getattr(torch, problem.dtype)), problem.after_cast()
    forward = plan_route(problem, chosen_plan(backend, problem, facts), facts, device, backend == "triton")
    call, backward = (backend, spec, forward.run), planner.backward_plan(problem, facts)

    def run(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = (x, *params)
        return Fused.apply(call, *(inputs if cast is None else map(cast, inputs)))

    def describe() -> tuple[str, str]:
        name, plan = forward.describe()
        return name, plan if backward is None else f"{plan}; {backward}"

    return Route(run, describe)


def choose_training(backend: str, spec: Spec, may_keep_x: bool, x: Tensor, params: Sequence[Tensor]) -> Route:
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
