"""Puts a fused call in the place of each group of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fusedlinear.checks import is_valid
from fusedlinear.conversion.match.groups import Group, find_groups
from fusedlinear.conversion.match.needs import PLAIN, are_met
from fusedlinear.conversion.match.nodes import example, number, operands
from fusedlinear.conversion.private import enters_autocast, needlessly_symbolic
from fusedlinear.dispatch import run
from fusedlinear.spec import Spec

Runner = Callable[[Spec, Tensor, Sequence[Tensor]], Tensor]


def _drop_size_queries(graph: Graph) -> None:
    """Take sizes from constants and the graph's inputs, so that asking for one is not reading a tensor."""
    inputs = {
        str(size): node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(size := node.meta.get("example_value"), torch.SymInt)
    }
    for node in reversed(graph.nodes):
        query = node.args[0] if operands(node, "getitem") else node
        if operands(query, "size"):
            size = node.meta.get("example_value")
            if isinstance(size, torch.SymInt) and str(size) in inputs:
                node.replace_all_uses_with(inputs[str(size)])
            if not node.users:
                graph.erase_node(node)


def _note_floats(graph: Graph) -> None:
    """Let the matcher see the floats that `dynamic=True` has made symbolic, math.pi among them."""
    for node in graph.nodes:
        node.meta["number"] = needlessly_symbolic(node.meta.get("example_value"))


def _replace(graph: Graph, group: Group, autocast: bool, runner: Runner) -> bool:
    """Put one fused call in the group's place, unless the graph's own tensors rule that out."""
    spec, needs, methods = group.spec, group.needs, [operand[1:] for operand in group.params]
    needs_layout = any(name for name, _ in methods)

    def laid_out(params: Sequence[Any]) -> list[Tensor]:
        pairs = zip(params, methods, strict=True)
        return [getattr(param, name)(*args) if name else param for param, (name, args) in pairs]

    def fused_linear(x: Tensor, *params: Tensor) -> Tensor:
        return runner(spec, x, laid_out(params) if needs_layout else params)

    inputs: list[Node] = [group.x, *(operand.node for operand in group.params)]
    x, *params = examples = [example(node) for node in inputs]
    if x is None or any(value is None or type(value) not in PLAIN for value in examples):
        return False
    if needs and not (are_met(needs, x, params) and (needs.autocast or not autocast)):  # type: ignore[arg-type]
        return False
    if not is_valid(spec, x, laid_out(params)):
        return False
    nodes, result = group.nodes, group.result
    for each in (each for node in nodes for each in node.all_input_nodes if number(each) is not None):
        float(each.meta["example_value"])  # makes dynamo guard on the value that the matcher saw
    # The node is reused, because other groups refer to it.
    result.op, result.target, result.args, result.kwargs = "call_function", fused_linear, (*inputs,), {}
    for node in reversed(nodes[:-1]):
        graph.erase_node(node)
    return True


def fuse_graph(module: GraphModule, runner: Runner = run) -> list[Spec]:
    """Fuse a graph in place, with the subgraphs of its checkpoints and branches. Returns what was fused."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    autocast = any(enters_autocast(node) for part in parts for node in part.graph.nodes)
    fused = []
    for part in parts:
        _drop_size_queries(part.graph)
        _note_floats(part.graph)
        for unconditional in (False, True):
            for group in find_groups(part.graph, unconditional=unconditional):
                if _replace(part.graph, group, autocast, runner):
                    fused.append(group.spec)
        part.recompile()
    return fused
