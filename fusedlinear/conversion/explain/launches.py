"""What each launch of a fused call holds, why the call is cut, and how an absent GPU would run it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor
from torch.autograd.profiler import record_function

from fusedlinear.integration import training
from fusedlinear.integration.autograd import keeps_sums, needs_gradients
from fusedlinear.network.chain import Chain, chains_in, network_of
from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Linear, Slice
from fusedlinear.network.twin import twin
from fusedlinear.planning import planner
from fusedlinear.planning.chain_candidates import MOST_LAYERS, chain_steps
from fusedlinear.planning.costs import torch_fuses
from fusedlinear.planning.plans import ChainStep, LayerStep, Plan, Step, TorchStep, describe, describe_step
from fusedlinear.planning.problem import H100, Device, Problem
from fusedlinear.runtime.forward import chosen_plan, problem_and_tensors
from fusedlinear.runtime.problems import Unfit, problem_of
from fusedlinear.runtime.routes import Route, torch_route
from fusedlinear.runtime.settings import LAUNCH, state
from fusedlinear.runtime.support import kernel_device

REPLANNED = "not the first plan: a compiled kernel spilled or failed, or a result had another layout"


def computes(network: Network, widths: Sequence[int]) -> str:
    """Text such as "3-64-1 relu": layer widths, with a comma where they do not chain, then other stages."""
    stages = dict(network.numbered())
    names = {value: str(op) for value, (op, _, _) in stages.items() if not isinstance(op, (Linear, Slice))}
    for gated in (found for found in chains_in(network) if found.chain.gated):
        _, *activation, up, product = gated.values
        names[product] = f"gated by {names.pop(activation[0]) if activation else 'none'}"
        del stages[up]
    runs: list[list[int]] = []
    for value, (op, reads, _) in stages.items():
        if isinstance(op, Linear):
            if not runs or runs[-1][-1] != widths[reads[0]]:
                runs.append([widths[reads[0]]])
            runs[-1].append(widths[value])
    shapes = ", ".join("-".join(map(str, run)) for run in runs)
    return f"{shapes} {', '.join(dict.fromkeys(names.values()))}".strip()


def _step_operations(problem: Problem, step: Step) -> int:
    if isinstance(step, LayerStep):
        return step.launches * step.passes(problem) + len(problem.casts)
    if isinstance(step, ChainStep) or torch_fuses(problem):
        return 1
    return sum(not stage.op.is_view for stage in problem.network.stages)


def _operations(problem: Problem, plan: Plan) -> int:
    return sum(_step_operations(launch.section(problem), launch.step) for launch in plan)


def _would_make(change: str, operations: int) -> str:
    return f"{change} would make this {'one launch' if operations == 1 else f'{operations} operations'}"


def _in_bfloat16(problem: Problem) -> Problem:
    dtypes = tuple(
        dtype if dtype == "bool" or problem.is_number(at) else "bfloat16"
        for at, dtype in enumerate(problem.dtypes)
    )
    layouts = tuple(layout._replace(dtype=dtypes[at]) for at, layout in enumerate(problem.layouts))
    return replace(problem, dtypes=dtypes, layouts=layouts, tf32=False)


def _why_cut(problem: Problem, plan: Plan, facts: Device) -> list[str]:
    """The cause, and each change that the planner answers with fewer operations."""
    if (operations := _operations(problem, plan)) == 1:
        return []
    if problem.is_one_layer or chain_steps(problem, facts):
        cause = "one launch would be slower, by the estimate or by tune"
    elif len(problem.products) > MOST_LAYERS:
        cause = f"a launch holds {MOST_LAYERS} layers at most"
    else:
        cause = f"it does not fit on chip in {problem.dtype}"
    changes = {"bfloat16": _in_bfloat16(problem)}
    if problem.arithmetic == "split":
        changes["TF32"] = replace(problem, tf32=True)
    counts = {name: _operations(other, planner.plan(other, facts)) for name, other in changes.items()}
    return [f"cut because {cause}", *(_would_make(*each) for each in counts.items() if each[1] < operations)]


def _folded(lines: list[str]) -> str:
    counted = [(text, len(list(same))) for text, same in groupby(lines)]
    return "; ".join(f"{times} x {text}" if times > 1 else text for text, times in counted)


def _description(problem: Problem, plan: Plan, facts: Device) -> str:
    steps = []
    for launch in plan:
        section = launch.section(problem)
        holds = f"{computes(section.network, section.widths)}: " if len(plan) > 1 else ""
        steps.append(holds + describe_step(section, launch.step))
    return _folded(steps + _why_cut(problem, plan, facts))


def explained(route: Route, network: Network, tensors: Sequence[Tensor]) -> Route:
    """The real route, described in full if it has taken the planner's plan."""

    def describe_in_full() -> tuple[str, str]:
        name, text = route.describe()
        facts = kernel_device(state.backend, tensors)
        if needs_gradients(tensors) or not isinstance(facts, Device):
            return name, text
        try:
            problem = problem_of(network, tensors)
        except Unfit:
            return name, text
        plan = chosen_plan(state.backend, problem, facts)
        if describe(problem, plan) == text:
            return name, _description(problem, plan, facts)
        return name, f"{text}; {REPLANNED}"

    return Route(route.run, describe_in_full)


def _mark_launches(count: int) -> None:
    for _ in range(count):
        with record_function(LAUNCH):
            pass


def _forward_on_h100(network: Network, tensors: Sequence[Tensor]) -> Route:
    """Each section runs on its twin, and is counted as the launches that it would take."""
    try:
        problem, dense = problem_and_tensors(network, tensors)
    except Unfit as error:
        return torch_route(twin(network), str(error))
    plan = chosen_plan("auto", problem, H100)

    def run(_: Sequence[Tensor]) -> Sequence[Tensor]:
        values = dict(enumerate(dense))
        for launch in plan:
            section, part = launch.section(problem), launch.part(problem)
            operands = [values[each] for each in part.tensors]
            if isinstance(launch.step, TorchStep) and not torch_fuses(section):
                results = twin(part.network)(operands)
            else:
                _mark_launches(_step_operations(section, launch.step) - 1)
                with record_function(LAUNCH):
                    results = twin(part.network)(operands)
            values.update(zip(part.outputs, results, strict=True))
        return [values[each] for each in network.outputs]

    names = {"torch" if isinstance(launch.step, TorchStep) else "triton" for launch in plan}
    return Route(run, lambda: ("+".join(sorted(names, reverse=True)), _description(problem, plan, H100)))


class OnH100:
    """Stands in for the routes that an H100 would take. It needs neither a GPU nor Triton."""

    def __init__(self) -> None:
        self._differentiated_twice: set[Chain] = set()

    def __call__(self, route: Route, network: Network, tensors: Sequence[Tensor]) -> Route:
        if not needs_gradients(tensors):
            return _forward_on_h100(network, tensors)
        nodes: list[tuple[str, Route]] = []  # what each computes, and how

        def route_of(chain: Chain, tensors: Sequence[Tensor]) -> Route:
            part = network_of(chain)
            nodes.append(
                (computes(part, part.widths([each.shape for each in tensors])), self._node(chain, tensors))
            )
            return nodes[-1][1]

        whole = training.route_in_nodes(network, H100, route_of)

        def describe_training() -> tuple[str, str]:
            name, text = whole.describe()
            if name == "triton" and len(nodes) == 1:
                return name, text
            lines = [f"{holds}: {node.describe()[1].replace('; ', ', ')}" for holds, node in nodes]
            if len(nodes) == 1:
                lines = [nodes[0][1].describe()[1]]
            lines += training.left_to_torch(network)
            with suppress(Unfit):
                problem = problem_of(network, tensors)
                inference = _operations(problem, chosen_plan("auto", problem, H100))
                lines.append(f"cut for training, and {_would_make('torch.no_grad()', inference)}")
            return name, _folded(lines)

        return Route(whole.run, describe_training)

    def _node(self, chain: Chain, tensors: Sequence[Tensor]) -> Route:
        plain = network_of(chain)
        if not needs_gradients(tensors):
            return _forward_on_h100(plain, tensors)
        if chain in self._differentiated_twice:
            return torch_route(twin(plain), training.DIFFERENTIATED_TWICE)
        if reason := training.why_torch_trains(chain, H100, tensors):
            return torch_route(twin(plain), reason)
        route = _forward_on_h100(network_of(chain, keeps_sums(chain)), tensors)

        def watch(_: Tensor) -> None:
            if torch.is_grad_enabled():
                self._differentiated_twice.add(chain)

        def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            if chain.depth > 1:
                _mark_launches(1)  # the snapshot of its parameters
            outputs = route.run(tensors)
            outputs[0].register_hook(watch)
            return outputs

        return Route(run, training.with_backward_plan(route, chain, H100, tensors).describe)
