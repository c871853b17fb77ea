"""Reads the winners that were stored when every problem was a chain of layers or a gated layer.

Their key lists the layers, and their plan is a list of steps that each take `depth` layers. Nothing rewrites
them, because a key holds too little to rebuild a problem from: each is translated when its problem comes up.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from fusedlinear.network.activations import IDENTITY, TABLE, Activation
from fusedlinear.network.chain import Chain, network_of
from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise, Reduce
from fusedlinear.planning import cuts, planner
from fusedlinear.planning.chain_candidates import chain_steps
from fusedlinear.planning.costs import microseconds
from fusedlinear.planning.layer_candidates import layer_steps
from fusedlinear.planning.plans import Launch, Plan, Step, TorchStep
from fusedlinear.planning.problem import Device, Problem
from fusedlinear.planning.resources import loads_wide

# A chain's other fields describe a kernel that is now written differently.
CHAIN_FIELDS = ("rows", "warps", "arithmetic", "resident")


def _activation_after(network: Network, value: int) -> Activation:
    for reader in network.readers[value]:
        op = network.producer(reader).op
        if isinstance(op, Elementwise) and op.activation:
            return op.activation
        if isinstance(op, Reduce) and op.name in TABLE:
            return Activation(op.name)
    return IDENTITY


def _renumbered(network: Network) -> Network:
    """With its tensors in the order of their first use."""
    return network.part([value for value, _ in network.numbered()], network.outputs).network


def _chain(problem: Problem) -> Chain | None:
    """The chain or the gated layer that is the whole problem, if there is one."""
    network, products = problem.network, problem.products
    if not products or problem.shape is not None:
        return None
    chain = Chain(
        activations=tuple(_activation_after(network, each.value) for each in products),
        biased=tuple(each.bias is not None for each in products),
        gated=len(products) == 2 and products[0].read == products[1].read,
    )
    expected = network_of(chain, keep_sums=len(network.outputs) > 1)
    return chain if _renumbered(network) is _renumbered(expected) else None


def key(problem: Problem) -> str | None:
    """The text that this problem was stored under, or None if it is of a later kind."""
    if (chain := _chain(problem)) is None:
        return None

    def layout(value: int) -> list[object]:
        found = problem.layouts[value]
        is_wide = loads_wide(found, problem.widths[value])
        return [found.dtype, [stride == 1 for stride in found.strides], is_wide]

    layers = [
        [each.inputs, each.outputs, str(activation), each.bias is not None, layout(each.weight)]
        for each, activation in zip(problem.products, chain.activations, strict=True)
    ]
    tf32, keeps_sums = problem.tf32 and problem.dtype == "float32", len(problem.network.outputs) > 1
    x = layout(problem.products[0].read)
    return json.dumps([problem.rows, problem.dtype, tf32, chain.gated, keeps_sums, x, layers])


def _step(section: Problem, device: Device, kind: str, fields: dict[str, Any]) -> Step | None:
    """The candidate that a stored step has become."""
    found: list[Step] = []
    if kind == "TorchStep" and len(section.products) == 1:
        found = [TorchStep()]
    elif kind == "LayerStep" and section.is_one_layer:
        found = [step for step in layer_steps(section, device, thorough=True) if asdict(step) == fields]
    elif kind == "ChainStep":
        found = [
            step
            for step in chain_steps(section, device)
            if all(getattr(step, name) == fields[name] for name in CHAIN_FIELDS)
        ]
    return min(found, key=lambda step: microseconds(section, step, device), default=None)


class _StoredStep(NamedTuple):
    depth: int  # the layers that it takes
    kind: str
    fields: dict[str, Any]


def _steps(text: str) -> list[_StoredStep]:
    """The steps of a stored plan; none if the text is damaged."""
    try:
        steps = [_StoredStep(fields.pop("depth"), kind, fields) for kind, fields in json.loads(text)]
    except (ValueError, TypeError, KeyError, AttributeError):
        return []
    is_whole = all(
        type(depth) is int and depth > 0 and (kind != "ChainStep" or fields.keys() >= set(CHAIN_FIELDS))
        for depth, kind, fields in steps
    )
    return steps if is_whole else []


def plan(problem: Problem, device: Device, text: str) -> Plan | None:
    """The stored plan of a problem that has a `key`, or None if one of its steps is no longer a candidate."""
    blocks, steps = cuts.blocks(problem.network), _steps(text)
    starts = [at for at, block in enumerate(blocks) if block.is_product]
    # The block at which each layer starts, and then the end. A gated layer's two products are one layer.
    bounds = [*(starts[:1] if problem.is_one_layer else starts), len(blocks)]
    if sum(each.depth for each in steps) != len(bounds) - 1:
        return None
    if all(each.kind == "TorchStep" for each in steps):
        return planner.torch_plan(problem)
    launches, layer = [], 0
    for depth, kind, fields in steps:
        launch = Launch(*cuts.section(problem.network, bounds[layer], bounds[layer + depth]), TorchStep())
        if (step := _step(launch.section(problem), device, kind, fields)) is None:
            return None
        launches.append(launch._replace(step=step))
        layer += depth
    return tuple(launches)
