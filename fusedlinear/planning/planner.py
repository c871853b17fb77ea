"""Chooses a plan. Each function is pure: a problem and a device's facts go in, and nothing is timed."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusedlinear.planning import cuts
from fusedlinear.planning.chain_candidates import MOST_LAYERS, MOST_REGISTERS, chain_steps
from fusedlinear.planning.costs import microseconds
from fusedlinear.planning.layer_candidates import layer_steps
from fusedlinear.planning.plans import ChainStep, Launch, Plan, Step, TorchStep, whole
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.planning.rates import rates

SHORT_LIST = 8  # plans that are worth timing, torch's aside
# A Python backward pass costs the host this many microseconds more than torch's own.
PYTHON_BACKWARD = 60.0
# How many times faster than torch a single layer's kernel must look where the GPU's rates are in doubt.
# Such a kernel gains little at best, while torch's GEMM is tuned for every card.
CLEAR_MARGIN = 1.3
# How many times faster a cut must look than one launch. The estimates leave out what it surely costs: memory
# for the hidden state, the host's work between launches, and the idle tail of each.
CUT_MARGIN = 1.5
LAST_RESORT = 1e9  # microseconds added to torch's operations where kernels are demanded


class Limits(NamedTuple):
    kernels_only: bool = False
    registers: int = MOST_REGISTERS  # of a chain, by the estimate; lowered when a compiled one has spilled
    layers: int = MOST_LAYERS  # in one launch


class Option(NamedTuple):
    price: float
    step: Step


def estimate(problem: Problem, plan: Plan, device: Device) -> float:
    return sum(microseconds(launch.section(problem), launch.step, device) for launch in plan)


def _price(problem: Problem, step: Step, device: Device, limits: Limits) -> float:
    """The estimated microseconds, with a margin against a choice that may be wrong."""
    time = microseconds(problem, step, device)
    if isinstance(step, TorchStep):
        return time + (LAST_RESORT if limits.kernels_only else 0)
    return time * (CLEAR_MARGIN if problem.is_one_layer and rates(device).in_doubt else 1)


@functools.lru_cache(maxsize=16384)
def _options(problem: Problem, device: Device, limits: Limits, thorough: bool = False) -> list[Option]:
    """The steps that take all of the problem, the cheapest first. torch wins a tie."""
    steps: list[Step] = [TorchStep()] if len(problem.products) <= 1 or problem.is_one_layer else []
    steps += chain_steps(problem, device, limits.registers)
    if problem.is_one_layer:
        steps += layer_steps(problem, device, thorough)
    options = [Option(_price(problem, step, device, limits), step) for step in steps]
    return sorted(options, key=lambda option: option.price)


def _cheapest_cut(problem: Problem, device: Device, limits: Limits) -> Plan:
    blocks = cuts.blocks(problem.network)
    best: list[tuple[float, Plan]] = [(0.0, ())]  # for the first so many blocks
    for stop in range(1, len(blocks) + 1):
        found = []
        for start in reversed(range(stop)):
            layers = sum(block.is_product for block in blocks[start:stop])
            if layers > limits.layers:
                break
            # A product is parted from its epilogue only to leave the product, or the epilogue, to torch.
            splits_epilogue = blocks[start].is_epilogue or (stop < len(blocks) and blocks[stop].is_epilogue)
            if splits_epilogue and layers > (0 if blocks[start].is_epilogue else 1):
                continue
            launch = Launch(*cuts.section(problem.network, start, stop), TorchStep())
            options = _options(launch.section(problem), device, limits)
            if problem.is_one_layer and 0 < layers < len(problem.products):
                # Kernels for each half of a gated layer would double its compiles.
                options = [each for each in options if each.step == TorchStep()]
            price_before, before = best[start]
            for price, step in options[:1]:
                if blocks[start].is_epilogue and step == before[-1].step == TorchStep():
                    continue  # as one step, torch's product and epilogue may be one cuBLASLt call
                found.append((price_before + price, (*before, launch._replace(step=step))))
        best.append(min(found, key=lambda option: option[0]))
    return best[-1][1]


@functools.lru_cache(maxsize=4096)
def torch_plan(problem: Problem) -> Plan:
    """A launch for each layer, so that cuBLASLt can apply an activation."""
    blocks = cuts.blocks(problem.network)
    starts = [0, *[at for at, block in enumerate(blocks) if block.is_product][1:]]
    ranges = zip(starts, [*starts[1:], len(blocks)], strict=True)
    return tuple(Launch(*cuts.section(problem.network, *each), TorchStep()) for each in ranges)


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, device: Device, limits: Limits = Limits()) -> Plan:  # noqa: B008
    """The launches with the least estimated time. Every network has some.

    Whoever compiles a chain and finds that it spills asks again, with fewer registers in `limits`.
    """
    whole_chains = [each for each in _options(problem, device, limits) if isinstance(each.step, ChainStep)]
    if problem.is_one_layer or not whole_chains:
        return _cheapest_cut(problem, device, limits)
    price, step = whole_chains[0]
    if not limits.kernels_only and estimate(problem, torch_plan(problem), device) <= price:
        return _cheapest_cut(problem, device, limits)
    if step.resident or step.arithmetic == "scalar":  # type: ignore[union-attr]
        return whole(problem, step)
    cut = _cheapest_cut(problem, device, limits)
    return cut if CUT_MARGIN * estimate(problem, cut, device) < price else whole(problem, step)


def short_list(problem: Problem, device: Device) -> list[Plan]:
    """The plans that are worth timing: the default first, torch's own route among them."""
    options = _options(problem, device, Limits(kernels_only=True), thorough=True)
    plans = [whole(problem, step) for _, step in options if not isinstance(step, TorchStep)]
    if (layers := len(problem.products)) > 1:
        for longest in (MOST_LAYERS, layers - 1, 1):
            plans += [
                _cheapest_cut(problem, device, Limits(kernels_only=only, layers=longest))
                for only in (True, False)
            ]
    plans = sorted(dict.fromkeys(plans), key=lambda option: estimate(problem, option, device))
    defaults = [plan(problem, device), plan(problem, device, Limits(kernels_only=True)), torch_plan(problem)]
    return list(dict.fromkeys(defaults + plans[:SHORT_LIST]))


def is_all_torch(plan: Plan) -> bool:
    return all(isinstance(launch.step, TorchStep) for launch in plan)


def trains_faster(problem: Problem, device: Device) -> bool:
    """Whether a single layer's kernels beat torch once the Python backward pass is paid for."""
    # A step takes about three forward passes on the device; only if that is long does it hide the host.
    is_long = 3 * estimate(problem, torch_plan(problem), device) > 2 * PYTHON_BACKWARD
    return is_long and not is_all_torch(plan(problem, device))
