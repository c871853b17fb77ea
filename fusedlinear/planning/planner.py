"""Chooses a plan. Each function is pure: a problem and a device's facts go in, and nothing is timed."""

from __future__ import annotations

import functools

from fusedlinear.planning.candidates import MOST_LAYERS, chain_arithmetic, chain_steps, layer_steps
from fusedlinear.planning.costs import WARPGROUP_ROWS, has_warpgroups, microseconds
from fusedlinear.planning.plans import BackwardPlan, ChainStep, Plan, Step, TorchStep, sections
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.planning.rates import rates

SHORT_LIST = 8  # plans that are worth timing, torch's aside
# A Python backward pass costs the host this many microseconds more than torch's own.
PYTHON_BACKWARD = 60.0
# How many times faster than torch a single layer's kernel must look where the GPU's rates are in doubt.
# Such a kernel gains little at best, while torch's GEMM is tuned for every card.
CLEAR_MARGIN = 1.3


def _price(problem: Problem, step: Step, device: Device) -> float:
    """The estimated microseconds, with a margin against a choice that may be wrong."""
    needs_margin = step.depth == 1 and not isinstance(step, TorchStep) and rates(device).in_doubt
    return microseconds(problem, step, device) * (CLEAR_MARGIN if needs_margin else 1)


def estimate(problem: Problem, plan: Plan, device: Device) -> float:
    return sum(microseconds(section, step, device) for section, step, _ in sections(problem, plan))


def torch_plan(problem: Problem) -> Plan:
    return (TorchStep(),) * problem.depth


def _steps(problem: Problem, device: Device, kernels_only: bool, thorough: bool = False) -> list[Step]:
    """The steps that take all of the problem's layers, the cheapest first. torch wins a tie."""
    steps: list[Step] = [*chain_steps(problem, device)]
    if problem.depth == 1:
        steps = [TorchStep()] * (not kernels_only) + steps + [*layer_steps(problem, device, thorough)]
    return sorted(steps, key=lambda step: _price(problem, step, device))


def _cheapest_cut(problem: Problem, device: Device, kernels_only: bool, longest: int) -> Plan:
    best: list[tuple[float, Plan]] = [(0.0, ())]  # for the first so many layers
    for stop in range(1, problem.depth + 1):
        options = []
        for start in range(max(0, stop - longest), stop):
            section = problem.section(start, stop)
            for step in _steps(section, device, kernels_only)[:1]:
                options.append((best[start][0] + _price(section, step, device), (*best[start][1], step)))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, device: Device, kernels_only: bool = False) -> Plan:
    """The run of chains and single layers with the least estimated time."""
    whole = _steps(problem, device, kernels_only)[:1] if problem.depth > 1 else []
    if whole and getattr(whole[0], "arithmetic", None) != "vector":
        # A cut would write its hidden state to memory, so only torch's route may beat the whole chain.
        options = [tuple(whole)] + [torch_plan(problem)] * (not kernels_only)
        return min(options, key=lambda option: estimate(problem, option, device))
    return _cheapest_cut(problem, device, kernels_only, MOST_LAYERS)


def short_list(problem: Problem, device: Device) -> list[Plan]:
    """The plans that are worth timing: the default first, torch's own route among them."""
    plans: list[Plan] = [(step,) for step in _steps(problem, device, True, thorough=True)]
    if problem.depth > 1:
        for longest in (MOST_LAYERS, problem.depth - 1, 1):
            plans += [_cheapest_cut(problem, device, only, longest) for only in (True, False)]
    plans = sorted(dict.fromkeys(plans), key=lambda option: estimate(problem, option, device))
    defaults = [plan(problem, device), plan(problem, device, True), torch_plan(problem)]
    return list(dict.fromkeys(defaults + plans[:SHORT_LIST]))


def backward_plan(problem: Problem, device: Device) -> BackwardPlan | None:
    """How to run all of a chain's backward pass on chip, or None if registers cannot hold it.

    They hold the weight gradients and each layer's saved activation. The limits are those of the largest
    chains that compile without spills in 16-bit types.
    """
    if problem.gated or problem.depth < 2 or problem.dtype == "float64":
        return None
    step = ChainStep(problem.depth, WARPGROUP_ROWS, 128, 4, chain_arithmetic(problem))
    if any(max(layer.inputs, layer.outputs) > step.chunk for layer in problem.layers):
        return None
    shapes = [(step.chunks(layer.inputs)[0], step.chunks(layer.outputs)[0]) for layer in problem.layers]
    widest = max(map(max, shapes))
    if step.arithmetic != "native":
        most_saved, most_gradients = {16: (64, 1024), 32: (112, 1536), 64: (144, 4096)}.get(widest, (0, 0))
        most_saved *= widest <= 32 or has_warpgroups(device)
    elif widest <= 32:
        most_saved, most_gradients = 128, 4096
    elif has_warpgroups(device):
        step = ChainStep(problem.depth, 2 * WARPGROUP_ROWS, step.chunk, 8)
        most_saved, most_gradients = (208, 12288) if widest == 64 else (256, 18432)
    else:
        most_saved, most_gradients = (144, 5120) if widest == 64 else (0, 0)
    if sum(n for _, n in shapes) > most_saved or (widest == 128 and problem.depth > 2):
        return None

    launches: list[list[int]] = [[]]
    for at, (k, n) in enumerate(shapes):
        if launches[-1] and sum(shapes[i][0] * shapes[i][1] for i in launches[-1]) + k * n > most_gradients:
            launches.append([])
        launches[-1].append(at)
    return BackwardPlan(step, tuple(map(tuple, launches)))


def training_cut(problem: Problem, device: Device, may_keep_x: bool) -> list[tuple[int, int]]:
    """(start, stop) of each autograd node: chains whose backward pass runs on chip, and single layers.

    Such a chain keeps its input, which torch does only for a first weight that needs a gradient.
    """
    cut, start = [], 0
    while start < problem.depth:
        stop = start + 1
        while (start or may_keep_x) and stop < problem.depth:
            if backward_plan(problem.section(start, stop + 1), device) is None:
                break
            stop += 1
        cut.append((start, stop))
        start = stop
    return cut


def trains_faster(problem: Problem, device: Device) -> bool:
    """Whether a single layer's kernels beat torch once the Python backward pass is paid for."""
    # A step takes about three forward passes on the device; only if that is long does it hide the host.
    return plan(problem, device) != torch_plan(problem) and (
        3 * estimate(problem, torch_plan(problem), device) > 2 * PYTHON_BACKWARD
    )
