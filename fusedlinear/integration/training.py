"""The route of a call that needs gradients: our nodes for chains and single layers, torch for the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fusedlinear.integration.autograd import (
    Fused,
    HigherDerivatives,
    Node,
    Snapshot,
    keeps_sums,
    needs_gradients,
)
from fusedlinear.network.chain import Chain, chains_in, network_of
from fusedlinear.network.graph import Network, Stage
from fusedlinear.network.stages import Op
from fusedlinear.network.twin import Function, twin, write_function
from fusedlinear.planning import planner
from fusedlinear.planning.backward import backward_plan, training_cut
from fusedlinear.planning.plans import TorchStep
from fusedlinear.planning.problem import Device
from fusedlinear.runtime import cpu, forward, torch_ops
from fusedlinear.runtime.checks import compute_dtype, is_valid
from fusedlinear.runtime.private import copies, has_saved_tensor_hooks
from fusedlinear.runtime.problems import Unfit, dtype_name, problem_of
from fusedlinear.runtime.routes import Route, joined, lookup, torch_route
from fusedlinear.runtime.support import kernel_device

RunNode = Callable[[Chain, Sequence[Tensor]], Tensor]  # takes x and the parameters
DIFFERENTIATED_TWICE = "an earlier call was differentiated twice"


@dataclass(frozen=True)
class _ChainOp(Op):
    """A chain as one stage."""

    chain: Chain


def _widths(chain: Chain, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    weights = [weight for weight, _ in chain.pairs(tensors[1:])][: chain.depth]
    return int(weights[0].shape[1]), *(int(weight.shape[0]) for weight in weights)


def _run_chain(chain: Chain, facts: Device, run_node: RunNode, *tensors: Tensor) -> Tensor:
    """Cuts a chain into nodes whose backward pass fits on chip."""
    x, *params = tensors
    dtype = compute_dtype(x)
    # CUDA's autocast gives some activations float32 results, which the backward kernels do not take.
    widens = (
        x.is_cuda
        and torch.is_autocast_enabled("cuda")
        and any(each.kind.autocasts_to_float32 for each in chain.activations)
    )
    if widens or not is_valid(chain, x, params):
        return torch_ops.forward(chain, x, params)
    for start, stop in training_cut(
        chain, _widths(chain, tensors), dtype_name(dtype), facts, params[0].requires_grad
    ):
        section, where = chain.section(start, stop)
        x = run_node(section, (x, *params[where]))
    return x


@functools.lru_cache(maxsize=1024)
def _with_whole_chains(network: Network) -> Network:
    chains = {found.values[-1]: found for found in chains_in(network)}
    inner = {value for found in chains.values() for value in found.values[:-1]}
    number = {at: at for at in range(network.tensors)}
    stages: list[Stage] = []
    for value, stage in network.numbered():
        if value in chains:
            stage = Stage(_ChainOp(chains[value].chain), chains[value].tensors)
        if value not in inner:
            number[value] = network.tensors + len(stages)
            stages.append(stage._replace(reads=tuple(number[at] for at in stage.reads)))
    return Network.of(
        network.inputs, network.tensors, stages, [number[at] for at in network.outputs], network.axis
    )


def in_nodes(network: Network, facts: Device, run_node: RunNode) -> Function:
    """The network's twin, with `run_node` in the place of each chain that is one autograd node."""
    network = _with_whole_chains(network)
    forms = [
        partial(_run_chain, op.chain, facts, run_node)
        if isinstance(op, _ChainOp)
        else op.torch_form(network.axis)
        for op, _, _ in network.stages
    ]
    return write_function(network, forms)


def why_torch_trains(chain: Chain, facts: Device, tensors: Sequence[Tensor]) -> str | None:
    """Why a chain should train on torch ops and not as our autograd node, or None."""
    network = network_of(chain)
    try:
        problem = problem_of(network, forward.with_dense_inputs(network, tensors))
    except Unfit as error:
        return str(error)
    if (tuned := forward.tuned_plan(problem, facts)) and planner.is_all_torch(tuned):
        return f"{TorchStep()}, which tune found fastest"
    return str(TorchStep()) if chain.depth == 1 and not planner.trains_faster(problem, facts) else None


def with_backward_plan(route: Route, chain: Chain, facts: Device, tensors: Sequence[Tensor]) -> Route:
    """A node's forward route, whose description also gives its backward pass."""
    if chain.depth == 1:
        return route
    plan = backward_plan(chain, _widths(chain, tensors), dtype_name(compute_dtype(tensors[0])), facts)

    def describe() -> tuple[str, str]:
        name, text = route.describe()
        return name, text if plan is None else f"{text}; {plan}"

    return Route(route.run, describe)


def _choose_node(backend: str, chain: Chain, facts: Device, tensors: Sequence[Tensor]) -> Route:
    plain, dtype = network_of(chain), compute_dtype(tensors[0])
    network = network_of(chain, keeps_sums(chain))

    def cast(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # Autocast's copies are made where autograd sees them. A chain's kernels cast its parameters as they
        # load, but x is saved, and under autocast torch lets the caller go on to edit it in place.
        count = 1 if chain.depth > 1 else len(tensors)
        return *[torch_ops.cast(each, dtype) for each in tensors[:count]], *tensors[count:]

    if backend == "auto" and (reason := why_torch_trains(chain, facts, tensors)):
        return torch_route(twin(plain), reason)
    with torch.no_grad():
        route = with_backward_plan(
            forward.choose_forward(backend, network, cast(tensors)), chain, facts, tensors
        )
    node = Node(backend, chain, route.run, HigherDerivatives())

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # A higher derivative would recompute a chain in torch ops, and find weight gradients that nobody
        # asked for, so a model that takes them starts with torch ops.
        # Activation checkpointing needs the recomputed forward pass to save what the first one did.
        if node.higher_derivatives.were_taken and not has_saved_tensor_hooks():
            return twin(plain)(tensors)
        if chain.depth == 1:
            return Fused.apply(node, *cast(tensors))
        return Fused.apply(node._replace(snapshot=Snapshot.apply(copies, *tensors[1:])), *cast(tensors))

    def describe() -> tuple[str, str]:
        if node.higher_derivatives.were_taken:
            return "torch", DIFFERENTIATED_TWICE
        return route.describe()

    return Route(run, describe)


def choose_training(backend: str, network: Network, tensors: Sequence[Tensor]) -> Route:
    facts = kernel_device(backend, tensors)
    if not isinstance(facts, Device):
        return (
            cpu.training_route(network, tensors, facts)
            if tensors[0].is_cpu
            else torch_route(twin(network), facts)
        )

    def route_of(chain: Chain, tensors: Sequence[Tensor]) -> Route:
        if needs_gradients(tensors):
            return lookup(_choose_node, (backend, chain, facts), tensors)
        return lookup(forward.choose_forward, (backend, network_of(chain)), tensors)  # frozen first layers

    return route_in_nodes(network, facts, route_of)


def left_to_torch(network: Network) -> list[str]:
    """A line on the stages that are in no node of ours, if there are any."""
    others = [str(op) for op, _, _ in _with_whole_chains(network).stages if not isinstance(op, _ChainOp)]
    return [f"torch differentiates {', '.join(dict.fromkeys(others))}"] if others else []


def route_in_nodes(
    network: Network, facts: Device, route_of: Callable[[Chain, Sequence[Tensor]], Route]
) -> Route:
    taken: dict[Chain, Route] = {}

    def run_node(chain: Chain, tensors: Sequence[Tensor]) -> Tensor:
        route = taken[chain] = route_of(chain, tensors)
        return route.run(tensors)[0]

    rest = [torch_route(twin(network), text) for text in left_to_torch(network)]
    unfused = torch_route(twin(network), "autocast widens an activation")
    return Route(in_nodes(network, facts, run_node), lambda: joined([*taken.values(), *rest] or [unfused]))
