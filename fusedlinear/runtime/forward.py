"""The route of a forward pass that autograd does not see: from a call's tensors to the network's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise
from fusedlinear.network.twin import twin, twin_in_place
from fusedlinear.planning import planner
from fusedlinear.planning.costs import torch_fuses
from fusedlinear.planning.planner import Limits
from fusedlinear.planning.plans import ChainStep, Plan, Step, TorchStep, describe_step
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.planning.resources import registers
from fusedlinear.runtime import cpu, torch_ops
from fusedlinear.runtime.geometry import output_format
from fusedlinear.runtime.private import any_autocast
from fusedlinear.runtime.problems import ScatteredRows, Unfit, has_plain_rows, is_aligned, problem_of
from fusedlinear.runtime.routes import Route, by_exact_shapes, joined, torch_route
from fusedlinear.runtime.settings import setting_up
from fusedlinear.runtime.support import kernel_device, refuse

MOST_SPILLED_BYTES = 128  # per thread; up to here spills stay in the L1 cache and cost little
MOST_STEPS_DOWN = 2  # times that a chain which spills is planned again, smaller; each costs a compile

# Gives the plan that `tune` has found best, if any. The tuning package puts its own here.
tuned_plan: Callable[[Problem, Device], Plan | None] = lambda problem, device: None  # noqa: E731


def _by_torch(network: Network) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    return twin(network) if any_autocast() else twin_in_place(network)


def _torch_step(problem: Problem, device: torch.device) -> Route:
    text, activation = describe_step(problem, TorchStep()), problem.network.stages[-1].op
    if (
        device.type == "cuda"
        and torch_fuses(problem)
        and isinstance(activation, Elementwise)
        and len(set(problem.dtypes)) == 1
    ):
        return torch_route(partial(torch_ops.infer_in_gemm, activation.name == "gelu_tanh"), text)
    return torch_route(_by_torch(problem.network), text)


class Builder:
    """Makes routes from plans. With `limits.kernels_only`, a kernel that fails is an error."""

    def __init__(self, facts: Device, limits: Limits, steps_down: int = MOST_STEPS_DOWN) -> None:
        self._facts, self._limits, self._steps_down = facts, limits, steps_down

    def route(self, problem: Problem, plan: Plan, tensors: Sequence[Tensor]) -> Route:
        if len(plan) == 1:
            return self._step_route(problem, plan[0].step, tensors)
        series = _Series(problem, plan, self.section_route, output_format(problem.network, tensors[0]))
        return Route(series.run, series.describe)

    def section_route(self, planned: Problem, step: Step, tensors: Sequence[Tensor]) -> Route:
        """The planned step, or a new plan if the section's real tensors differ from the planned ones."""
        network = planned.network
        try:
            problem = problem_of(network, tensors)
        except Unfit as error:
            return torch_route(_by_torch(network), str(error))
        if problem.shape is None:
            problem = replace(problem, rows=max(problem.rows, planned.rows if planned.shape is None else 0))
        if isinstance(step, TorchStep) or problem == planned:
            return self._step_route(problem, step, tensors)
        return self.route(problem, planner.plan(problem, self._facts, self._limits), tensors)

    def _step_route(self, problem: Problem, step: Step, tensors: Sequence[Tensor]) -> Route:
        device = tensors[0].device
        fallback = _torch_step(problem, device)
        if isinstance(step, TorchStep):
            return fallback
        from fusedlinear.runtime.triton import steps

        runner = steps.forward_runner(problem, step, self._facts)
        may_step_down = isinstance(step, ChainStep) and problem.products and self._steps_down
        if may_step_down and steps.spilled_bytes(runner, tensors) > MOST_SPILLED_BYTES:
            # The last attempt allows chains no registers, so that the plan runs layer by layer.
            fewer = registers(problem, step, self._facts) - 1 if self._steps_down > 1 else 0  # type: ignore[arg-type]
            limits = self._limits._replace(registers=fewer)
            lower = Builder(self._facts, limits, self._steps_down - 1)
            return lower.route(problem, planner.plan(problem, self._facts, limits), tensors)
        strict = self._limits.kernels_only
        return steps.forward_route(
            runner, problem, step, self._facts, device, None if strict else fallback.run
        )


def _as_planned(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """The next kernel is compiled for a dense and aligned result, which torch ops do not promise."""
    if tensor.dim() != 4:
        memory_format = torch.contiguous_format
    if tensor.is_contiguous(memory_format=memory_format) and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=memory_format)


class _Series:
    """Launches one after another. Each one's route is made when its tensors first exist."""

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        build: Callable[[Problem, Step, Sequence[Tensor]], Route],
        memory_format: torch.memory_format,
    ) -> None:
        self._problem, self._plan, self._build = problem, plan, build
        self._parts = [launch.part(problem) for launch in plan]
        self._memory_format = memory_format
        self._routes: list[Route | None] = [None] * len(plan)
        last_use = {value: at for at, part in enumerate(self._parts) for value in part.tensors}
        kept = problem.network.outputs
        self._freed = [
            [v for v in part.tensors if last_use[v] == at and v not in kept]
            for at, part in enumerate(self._parts)
        ]
        self._passed_on = [[value in last_use for value in part.outputs] for part in self._parts]

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        values = dict(enumerate(tensors))
        for at, part in enumerate(self._parts):
            operands = [values[each] for each in part.tensors]
            for each in self._freed[at]:
                del values[each]
            if (route := self._routes[at]) is None:
                launch = self._plan[at]
                with setting_up():
                    route = self._build(launch.section(self._problem), launch.step, operands)
                self._routes[at] = route
            for value, result, is_passed_on in zip(
                part.outputs, route.run(operands), self._passed_on[at], strict=True
            ):
                values[value] = _as_planned(result, self._memory_format) if is_passed_on else result
        return [values[each] for each in self._problem.network.outputs]

    def describe(self) -> tuple[str, str]:
        return joined([route for route in self._routes if route is not None])


def chosen_plan(backend: str, problem: Problem, facts: Device) -> Plan:
    """What `tune` found best, or else the planner's pick."""
    tuned = tuned_plan(problem, facts)
    uses_torch = tuned is not None and any(isinstance(launch.step, TorchStep) for launch in tuned)
    if tuned is not None and not (backend == "triton" and uses_torch):
        return tuned
    return planner.plan(problem, facts, Limits(kernels_only=backend == "triton"))


def plan_route(
    problem: Problem, plan: Plan, facts: Device, limits: Limits, tensors: Sequence[Tensor]
) -> Route:
    """Only the planner's own pick is planned again if it spills. Any other is `tune`'s, and runs as it is."""
    steps_down = MOST_STEPS_DOWN if plan == planner.plan(problem, facts, limits) else 0
    return Builder(facts, limits, steps_down).route(problem, plan, tensors)


def with_dense_inputs(network: Network, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.contiguous() if at < network.inputs else each for at, each in enumerate(tensors)]


def problem_and_tensors(network: Network, tensors: Sequence[Tensor]) -> tuple[Problem, list[Tensor]]:
    """As `problem_of`, with the tensors that it describes: inputs with scattered rows are made contiguous."""
    try:
        return problem_of(network, tensors), list(tensors)
    except ScatteredRows:
        dense = with_dense_inputs(network, tensors)
        return problem_of(network, dense), dense


def _choose_for_shapes(backend: str, network: Network, facts: Device, tensors: Sequence[Tensor]) -> Route:
    try:
        problem = problem_of(network, tensors)
    except Unfit as error:
        dense = with_dense_inputs(network, tensors)
        if isinstance(error, ScatteredRows) and any(a is not b for a, b in zip(dense, tensors, strict=True)):
            route = _choose_for_shapes(backend, network, facts, dense)
            return route._replace(run=lambda tensors: route.run(with_dense_inputs(network, tensors)))
        return torch_route(twin(network), refuse(backend, str(error)))
    limits = Limits(kernels_only=backend == "triton")
    return plan_route(problem, chosen_plan(backend, problem, facts), facts, limits, tensors)


def choose_forward(backend: str, network: Network, tensors: Sequence[Tensor]) -> Route:
    facts = kernel_device(backend, tensors)
    if isinstance(facts, Device):
        choose = partial(_choose_for_shapes, backend, network, facts)
        return (
            choose(tensors) if has_plain_rows(network, tensors) else by_exact_shapes(choose, network.inputs)
        )
    if tensors[0].is_cpu and not any_autocast():
        return cpu.route(network, tensors, facts)
    return torch_route(_by_torch(network), facts)
