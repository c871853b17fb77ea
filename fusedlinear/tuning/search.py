"""`tune`: time a short list of plans for each problem that a model meets, and keep the winners."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlinear.integration import dispatch
from fusedlinear.integration.owner import module_of
from fusedlinear.integration.preserve import preserved
from fusedlinear.measuring.checking import flipped
from fusedlinear.measuring.devices import timing_device
from fusedlinear.measuring.timing import interleave, wall_timer
from fusedlinear.network import accuracy
from fusedlinear.network.twin import twin, twin_in
from fusedlinear.planning import planner
from fusedlinear.planning.planner import Limits
from fusedlinear.planning.plans import Plan, describe
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.runtime import routes
from fusedlinear.runtime.checks import autocast_dtype
from fusedlinear.runtime.forward import plan_route, problem_and_tensors
from fusedlinear.runtime.private import transformed
from fusedlinear.runtime.problems import Unfit
from fusedlinear.runtime.settings import state, warn_once
from fusedlinear.runtime.support import kernel_device
from fusedlinear.runtime.triton.random_tensors import Random
from fusedlinear.tuning import winners

SECONDS = 0.03  # spent timing each plan
CHECKED_ROWS = 256  # at each end of a result
MARGIN = 0.98  # a plan must beat the planner's pick by more than the noise of its timing


class Winner(NamedTuple):
    problem: str
    plan: str
    seconds: float  # wall time of one call
    torch_seconds: float


def _outline(problem: Problem) -> str:
    """The widths of the layers. A layer that does not continue the one before it starts a new group."""
    products = problem.products
    if not products:
        return f"rowwise {max(problem.widths)}"
    if problem.is_one_layer:
        return f"{products[0].inputs}-{products[0].outputs}" + (" gated" if len(products) == 2 else "")
    text = f"{products[0].inputs}-{products[0].outputs}"
    for before, each in pairwise(products):
        continues = before.outputs == each.inputs and before.value in problem.network.ancestors(each.read)
        text += f"-{each.outputs}" if continues else f" + {each.inputs}-{each.outputs}"
    return text


class Task(NamedTuple):
    """A problem that a model met, with the tensors and the autocast that it met it with."""

    problem: Problem
    facts: Device
    tensors: list[Tensor]
    autocast: torch.dtype | None

    def __str__(self) -> str:
        problem, x = self.problem, self.tensors[0]
        rows = x.numel() // problem.widths[0] if problem.shape is None else problem.groups * problem.rows
        return f"{_outline(problem)} {problem.dtype}, {rows} row{'s' * (rows > 1)}"

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """No gradients, and autocast as it was when the model made the call."""
        with torch.no_grad(), torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            yield


class _Collector(list[Any]):
    """Takes the place of the list of recorded calls, so that it sees each under the model's own autocast."""

    def __init__(self) -> None:
        self.tasks: dict[Problem, Task] = {}

    def append(self, call: dispatch.Call) -> None:
        if transformed() or not all(
            type(each) in dispatch.PLAIN and each.layout == torch.strided for each in call.tensors
        ):
            return
        tensors = [each.detach() for each in call.tensors]
        if not isinstance(facts := kernel_device(state.backend, tensors), Device):
            return
        with suppress(Unfit):
            problem, tensors = problem_and_tensors(call.network, tensors)
            self.tasks.setdefault(problem, Task(problem, facts, tensors, autocast_dtype(tensors[0].device)))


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


def _random_tensors(task: Task) -> list[Tensor]:
    """Random inputs, weights and biases, because the user's own may be all zeros and prove nothing.

    Other tensors, such as a variance, keep the model's values.
    """
    random, tensors = Random(task.device), list(task.tensors)
    scales = dict.fromkeys(range(task.problem.network.inputs), 1.0)
    for each in task.problem.products:
        scales |= {at: each.inputs**-0.5 for at in (each.weight, each.bias) if at is not None}
    for at, scale in scales.items():
        if tensors[at].is_floating_point() and not task.problem.is_number(at):
            tensors[at] = random.like(tensors[at], scale)
    return tensors


def _checked_rows(task: Task, tensor: Tensor) -> Tensor:
    """The first and the last CHECKED_ROWS rows; or the whole tensor, if its rows span several axes."""
    if task.problem.shape is not None:
        return tensor
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if len(rows) <= 2 * CHECKED_ROWS else torch.cat((rows[:CHECKED_ROWS], rows[-CHECKED_ROWS:]))


def _fault(ours: Tensor, peer: Tensor, exact: Tensor, magnitude: Tensor) -> str | None:
    if peer.dtype == torch.bool:
        return flipped(ours, peer, exact)
    return accuracy.violation(ours, peer, exact, magnitude)


def right_plans(task: Task) -> Iterator[tuple[Plan, routes.Route]]:
    """The short list, less the plans that do not compile or that break the accuracy promise."""
    from fusedlinear.runtime.triton.driver import KernelError

    problem, network, tensors = task.problem, task.problem.network, _random_tensors(task)
    sample = [_checked_rows(task, each) if at < network.inputs else each for at, each in enumerate(tensors)]
    if problem.shape is None:  # a per-feature operand would give the sampled rows their other axes back
        weights = {each.weight for each in problem.products}
        sample[network.inputs :] = [
            each if at in weights or each.dim() < 2 else each.flatten()
            for at, each in enumerate(sample)
            if at >= network.inputs
        ]
    with task.conditions():
        peers = [_checked_rows(task, y) for y in twin(network)(tensors)]
    exact, magnitudes = twin_in(network, torch.float64)(sample), accuracy.magnitudes(network, sample)
    for plan in planner.short_list(problem, task.facts):
        try:
            with task.conditions():
                route = plan_route(problem, plan, task.facts, Limits(kernels_only=True), tensors)
                ours = [_checked_rows(task, y) for y in route.run(tensors)]
            fault = next(filter(None, map(_fault, ours, peers, exact, magnitudes)), None)
        except KernelError as error:
            fault = str(error)
        if fault is None or planner.is_all_torch(plan):
            yield plan, route
        else:
            warn_once(f"tune leaves out {describe(problem, plan)} for {task}: {fault}")


def fastest(task: Task, clock: Callable[[], float]) -> tuple[Plan, Winner]:
    """Time the task's right plans against each other."""
    found, device = dict(right_plans(task)), timing_device(task.device, clock)
    with task.conditions():
        timers = {
            plan: wall_timer(partial(route.run, task.tensors), device, SECONDS)
            for plan, route in found.items()
        }
        seconds = {plan: timing.median for plan, timing in interleave(timers, SECONDS).items()}

    default, on_torch = planner.plan(task.problem, task.facts), planner.torch_plan(task.problem)
    best = min(seconds, key=lambda plan: seconds[plan] * (MARGIN if plan in (default, on_torch) else 1))
    return best, Winner(str(task), found[best].describe()[1], seconds[best], seconds[on_torch])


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
        plan, winner = fastest(task, clock)
        winners.keep(task.problem, task.facts, plan)
        routes.forget()
        found.append(winner)
        times = f"{winner.seconds * 1e6:.1f} µs, torch {winner.torch_seconds * 1e6:.1f} µs"
        console.print(f"{winner.problem}: {winner.plan} ({times}, on {task.facts.name})")
    return found
