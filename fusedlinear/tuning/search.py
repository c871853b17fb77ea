"""`tune`: time a short list of plans for each problem that a model meets, and keep the winners."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.integration import dispatch
from fusedlinear.integration.owner import module_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.network import accuracy
from fusedlinear.planning import planner
from fusedlinear.planning.plans import Plan, describe
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.runtime import routes, torch_ops
from fusedlinear.runtime.checks import compute_dtype
from fusedlinear.runtime.forward import plan_route, taking_any_rows
from fusedlinear.runtime.problems import problem_of
from fusedlinear.runtime.settings import state, warn_once
from fusedlinear.runtime.support import kernel_device
from fusedlinear.tuning import winners

ROUNDS = 5
SAMPLE_SECONDS = 0.005
MOST_CALLS = 200  # in a sample
CHECKED_ROWS = 256  # at each end of a result
MARGIN = 0.98  # a plan must beat the planner's pick by more than the noise of its timing


class Winner(NamedTuple):
    problem: str
    plan: str
    seconds: float  # wall time of one call
    torch_seconds: float


class Task(NamedTuple):
    """A problem that a model met, with parameters that it met it with."""

    problem: Problem
    facts: Device
    x: Tensor
    params: list[Tensor]

    def __str__(self) -> str:
        layers = self.problem.layers[: self.problem.depth]
        widths = "-".join(map(str, [layers[0].inputs, *(layer.outputs for layer in layers)]))
        rows = self.x.numel() // layers[0].inputs
        return f"{widths}{' gated' * self.problem.gated} {self.problem.dtype}, {rows} row{'s' * (rows > 1)}"

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """No gradients, and autocast as it was when the model made the call."""
        dtype, cast = getattr(torch, self.problem.dtype), self.problem.needs_cast
        with torch.no_grad(), torch.autocast(self.x.device.type, dtype if cast else None, cast):
            yield


class _Collector(list[Any]):
    """Takes the place of the list of recorded calls, so that it sees each under the model's own autocast."""

    def __init__(self) -> None:
        self.tasks: dict[Problem, Task] = {}

    def append(self, call: dispatch.Call) -> None:
        x, params = call.x, call.params
        if all(type(tensor) in dispatch.PLAIN and tensor.layout == torch.strided for tensor in (x, *params)):
            facts = kernel_device(state.backend, x, params)
            if isinstance(facts, Device):
                problem = problem_of(dispatch.peel(call.spec, x, False)[0], x, params)
                self.tasks.setdefault(problem, Task(problem, facts, x.detach(), [p.detach() for p in params]))


def tasks(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> list[Task]:
    """The distinct problems that the kernels could serve in one forward pass of `model`."""
    previous, collector = state.calls, _Collector()
    state.calls = collector
    try:
        with preserved(module_of(model)), torch.no_grad():
            model(*inputs, **keywords)
    finally:
        state.calls = previous
    return list(collector.tasks.values())


def _random_like(tensor: Tensor, scale: float, generator: torch.Generator) -> Tensor:
    """With the same strides and alignment. The user's own values may be all zeros, and prove nothing."""
    offset = tensor.data_ptr() % 16 // tensor.element_size()
    extent = (
        1 + offset + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    )
    values = torch.randn(extent, generator=generator, device=tensor.device, dtype=tensor.dtype)
    return values.mul_(scale).as_strided(tensor.shape, tensor.stride(), offset)


def _ends(tensor: Tensor) -> Tensor:
    rows = torch_ops.matrix(tensor)
    return rows if len(rows) <= 2 * CHECKED_ROWS else torch.cat((rows[:CHECKED_ROWS], rows[-CHECKED_ROWS:]))


def right_plans(task: Task) -> Iterator[tuple[Plan, routes.Route]]:
    """The short list, less the plans that do not compile or that break the accuracy promise."""
    from fusedlinear.runtime.triton.driver import KernelError

    problem, spec, generator = task.problem, task.problem.spec, torch.Generator(task.x.device).manual_seed(0)
    x = _random_like(task.x, 1.0, generator)
    params = [_random_like(param, param.shape[-1] ** -0.5, generator) for param in task.params]
    with task.conditions():
        sample, *rounded = [tensor.to(compute_dtype(x)) for tensor in (_ends(x), *params)]
        peer = _ends(torch_ops.forward(spec, x, params))
    exact = torch_ops.forward(spec, sample.double(), [param.double() for param in rounded])
    magnitude = accuracy.magnitude(spec, sample, rounded)
    for plan in planner.short_list(problem, task.facts):
        route = taking_any_rows(plan_route(problem, plan, task.facts, x.device, strict=True), x)
        try:
            with task.conditions():
                fault = accuracy.violation(_ends(route.run(x, params)[0]), peer, exact, magnitude)
        except KernelError as error:
            fault = str(error)
        if fault is None or plan == planner.torch_plan(problem):
            yield plan, route
        else:
            warn_once(f"tune leaves out {describe(problem, plan)} for {task}: {fault}")


def wall_seconds(
    call: Callable[[], object], calls: int, device: torch.device, clock: Callable[[], float]
) -> float:
    wait = partial(torch.get_device_module(device).synchronize, device)
    wait()
    start = clock()
    for _ in range(calls):
        call()
    wait()
    return (clock() - start) / calls


def _search(task: Task, clock: Callable[[], float]) -> Winner:
    calls = {plan: partial(route.run, task.x, task.params) for plan, route in right_plans(task)}
    samples: dict[Plan, list[float]] = {plan: [] for plan in calls}
    with task.conditions():
        first = {plan: wall_seconds(call, 1, task.x.device, clock) for plan, call in calls.items()}
        count = max(1, int(SAMPLE_SECONDS / max(min(first.values()), SAMPLE_SECONDS / MOST_CALLS)))
        for _ in range(ROUNDS):  # in turn, so that drift falls on all alike
            for plan, call in calls.items():
                samples[plan].append(wall_seconds(call, count, task.x.device, clock))
    seconds = {plan: statistics.median(values) for plan, values in samples.items()}

    default, on_torch = planner.plan(task.problem, task.facts), planner.torch_plan(task.problem)
    best = min(seconds, key=lambda plan: seconds[plan] * (MARGIN if plan in (default, on_torch) else 1))
    winners.keep(task.problem, task.facts, best)
    routes.forget()
    return Winner(str(task), describe(task.problem, best), seconds[best], seconds[on_torch])


@preserved(None)  # the progress bar draws from Python's random module
def tune(
    model: Callable[..., Any], *inputs: Any, clock: Callable[[], float] = time.perf_counter, **keywords: Any
) -> list[Winner]:
    """Time the candidate plans of each fused call in `model(*inputs, **keywords)`, and keep the winners.

    torch's own route is always a candidate. Winners serve later processes too, and row counts with the
    same next power of two. The whole model and the random state stay as they were.
    """
    from rich.console import Console
    from rich.progress import track

    console, found = Console(stderr=True, markup=False, highlight=False), []
    todo = tasks(model, *inputs, **keywords)
    if not todo:
        console.print("fusedlinear: nothing to tune, because no fused layer of this model ran on a GPU")
        return []
    for task in track(todo, "Tuning", console=console, transient=True):
        found.append(winner := _search(task, clock))
        times = f"{winner.seconds * 1e6:.1f} µs, torch {winner.torch_seconds * 1e6:.1f} µs"
        console.print(f"{winner.problem}: {winner.plan} ({times}, on {task.facts.name})")
    return found
