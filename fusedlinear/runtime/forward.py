"""The route of a forward pass that autograd does not see. Each gives (output, *kept sums)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fusedlinear.network.chain import Chain
from fusedlinear.planning import planner
from fusedlinear.planning.costs import torch_fuses
from fusedlinear.planning.plans import Plan, TorchStep, sections
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.runtime import cpu, torch_ops
from fusedlinear.runtime.checks import compute_dtype
from fusedlinear.runtime.problems import problem_of, rows_layout
from fusedlinear.runtime.routes import Route, joined, torch_route
from fusedlinear.runtime.support import kernel_device
from fusedlinear.tuning import winners


def _alone(function: Callable[..., Tensor], *first: object) -> Callable[..., Sequence[Tensor]]:
    return lambda x, params: (function(*first, x, params),)


def _torch_step(problem: Problem, device: torch.device) -> Route:
    if problem.keep_sums:
        return torch_route(partial(torch_ops.forward_keeping_sums, problem.spec), str(TorchStep()))
    fused = device.type == "cuda" and torch_fuses(problem) and not problem.needs_cast
    infer = torch_ops.infer_in_gemm if fused else torch_ops.infer
    return torch_route(_alone(infer, problem.spec), str(TorchStep()))


def plan_route(problem: Problem, plan: Plan, facts: Device, device: torch.device, strict: bool) -> Route:
    """Runs `plan`. If `strict`, a kernel that fails is an error; otherwise torch ops take its place."""
    from fusedlinear.runtime.triton.steps import forward_route

    steps = []
    for section, step, where in sections(problem, plan):
        route = _torch_step(section, device)
        if not isinstance(step, TorchStep):
            route = forward_route(section, step, facts, device, None if strict else route.run)
        steps.append((route, where))
    return in_series(steps, problem)


def in_series(steps: Sequence[tuple[Route, slice]], problem: Problem) -> Route:
    """Routes one after another, each with its share of the parameters."""
    if len(steps) == 1:
        return steps[0][0]

    dtype = getattr(torch, problem.dtype)

    def run(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        for route, where in steps[:-1]:
            # The next kernel is compiled for dense rows of this dtype, which torch ops do not promise.
            x = torch_ops.cast(route.run(x, params[where])[0], dtype).contiguous()
        return steps[-1][0].run(x, params[steps[-1][1]])

    return Route(run, partial(joined, [route for route, _ in steps]))


def chosen_plan(backend: str, problem: Problem, facts: Device) -> Plan:
    """What `tune` found best, or else the planner's pick."""
    tuned = winners.find(problem, facts)
    if tuned is not None and not (backend == "triton" and TorchStep() in tuned):
        return tuned
    return planner.plan(problem, facts, backend == "triton")


def taking_any_rows(route: Route, x: Tensor) -> Route:
    """`route`, after a copy of x if the kernels cannot step through its rows."""
    if rows_layout(x) is not None:
        return route
    return route._replace(run=lambda x, params: route.run(x.contiguous(), params))


def choose_forward(backend: str, spec: Chain, keep_sums: bool, x: Tensor, params: Sequence[Tensor]) -> Route:
    facts = kernel_device(backend, x, params)
    if isinstance(facts, Device):
        problem = problem_of(spec, x, params, keep_sums)
        plan = chosen_plan(backend, problem, facts)
        return taking_any_rows(plan_route(problem, plan, facts, x.device, backend == "triton"), x)
    if keep_sums:
        return torch_route(partial(torch_ops.forward_keeping_sums, spec), facts)
    if compute_dtype(x) != x.dtype or any(param.dtype != x.dtype for param in params):  # autocast
        return torch_route(_alone(torch_ops.forward, spec), facts)
    rows = cpu.block_rows(spec, x, params) if x.is_cpu else None
    if rows is None:
        return torch_route(_alone(torch_ops.infer, spec), facts)
    return torch_route(_alone(cpu.infer_in_blocks, spec, rows), f"{facts}; blocks of {rows} rows")
