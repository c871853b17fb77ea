"""Puts one call of a network in the place of each group of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fusedlinear.conversion.match.groups import Group, find_groups, is_one_row, rows_of
from fusedlinear.conversion.match.nodes import example, name_of
from fusedlinear.conversion.match.patterns import find_patterns
from fusedlinear.conversion.match.reasons import Reason, reasons
from fusedlinear.conversion.match.steps import Step, Steps
from fusedlinear.conversion.match.tidy import size_inputs, tidy
from fusedlinear.conversion.match.views import VIEWS, stride_order, without_view
from fusedlinear.conversion.private import needlessly_symbolic, passes_a_float
from fusedlinear.conversion.terms import assemble
from fusedlinear.integration import dispatch
from fusedlinear.network.graph import Network
from fusedlinear.network.stages.spelling import FOLDED, Operand


class Outcome(NamedTuple):
    networks: list[Network]
    reasons: list[Reason]
    layers: int  # fused or not


def _caller(network: Network) -> Callable[..., Sequence[Tensor]]:
    def fused_network(*tensors: Tensor) -> Sequence[Tensor]:
        return dispatch.run_network(network, tensors)

    return fused_network


class _Call:
    """Adds the call for a group to the graph, with the views that its tensors and its outputs need."""

    def __init__(self, steps: Steps, group: Group) -> None:
        self._steps, self._group, self._graph = steps, group, steps.graph
        self._is_flat = group.is_flat()
        needed, outputs = group.needed(), group.outputs()
        terms = {node: step.term for node, step in needed.items()}
        self.network, operands = assemble(terms, outputs, group.axis, self._follows_batch)
        self._inputs = operands[: self.network.inputs]
        reads = {each for term in terms.values() for each in term.operands()}
        with self._graph.inserting_before(group.before):
            tensors = tuple(self._tensor(each, each in reads) for each in operands)
            call = self._graph.call_function(_caller(self.network), tensors)
            call.stack_trace = outputs[0].stack_trace
            self.results = {
                node: self._restored(self._graph.call_function(operator.getitem, (call, at)), needed[node])
                for at, node in enumerate(outputs)
            }
        for node in group.exposed():
            if node not in self.results:
                group.before.prepend(node)

    def _follows_batch(self, read: Operand) -> bool:
        axis = self._group.axis
        has_rows = rows_of(read.shape, axis) in self._group.rows or not is_one_row(read.shape, axis)
        return has_rows and read.rank >= -axis and not read.is_weight

    def _method(self, name: str, node: Node, *args: Any) -> Node:
        return self._graph.call_method(name, (node, *args))

    def _tensor(self, operand: Operand, is_read: bool) -> Node:
        node: Any = operand.source
        if operand.is_number:
            if name_of(node) == "item" and passes_a_float(node.args[0]):
                return node.args[0]
            return self._graph.call_function(
                torch.scalar_tensor, (node,), {"dtype": torch.float64, "device": "cpu"}
            )
        if operand.view is not None:
            node = without_view(self._steps, operand, self._group.before) or self._method(
                operand.view.method, node, *operand.view.args
            )
        return (
            self._method("flatten", node, 0, -2) if self._is_flat and is_read and operand.rank > 2 else node
        )

    def _restored(self, node: Node, step: Step) -> Node:
        """An output in the shape and with the order of strides that the user's code gives it."""
        view, shape, original = step.term.view, step.result.shape, step.nodes[-1]
        if self._is_flat:
            inputs = size_inputs(self._graph)
            sizes = tuple(size if isinstance(size, int) else inputs.get(size, -1) for size in shape)
            node = self._method("reshape", node, sizes)
        elif view == FOLDED:
            node = self._method("unflatten", node, -1, shape[-2:])
        elif view is not None:
            node = self._method("squeeze", node, *view.args)
        order = stride_order(example(original))
        if order is not None:
            inverse = sorted(range(len(order)), key=order.__getitem__)
            node = self._method(
                "permute", self._method("contiguous", self._method("permute", node, order)), inverse
            )
        elif any(stride_order(example(each.source)) for each in self._inputs) or self._drops_a_copy():
            node = self._method("contiguous", node)
        node.meta = original.meta.copy()
        return node

    def _drops_a_copy(self) -> bool:
        """Whether a value in the group has permuted strides, which the twin might pass on to an output."""
        values = map(example, self._group.steps)
        return any(isinstance(each, Tensor) and stride_order(each) for each in values)


def _guard_numbers(group: Group) -> None:
    """Make Dynamo guard on each symbolic float whose value a stage now holds."""
    for step in group.steps.values():
        for node in step.inputs:
            if needlessly_symbolic(example(node)) is not None:
                float(example(node))


def _fuse(module: GraphModule) -> Outcome:
    graph = module.graph
    tidy(graph)
    steps = Steps(graph)
    find_patterns(steps)
    groups = find_groups(steps)
    why = [reason for group in groups for reason in reasons(steps, group)]
    groups = [group for group in groups if group.saves_an_operation()]
    calls = [_Call(steps, group) for group in groups]
    replaced: set[Node] = set()
    for group, call in zip(groups, calls, strict=True):
        _guard_numbers(group)
        replaced |= group.nodes
        for node, result in call.results.items():
            node.replace_all_uses_with(result)
    for node in reversed(graph.nodes):
        if node in replaced and not node.users:
            replaced.update(each for each in node.all_input_nodes if name_of(each) in VIEWS)
            graph.erase_node(node)
    module.recompile()
    return Outcome([call.network for call in calls], why, sum(len(step.layers) for step in steps.values()))


def fuse_graph(module: GraphModule) -> Outcome:
    """Fuse a graph in place, with the subgraphs of its checkpoints and branches."""
    parts = [_fuse(part) for part in module.modules() if isinstance(part, GraphModule)]
    return Outcome(
        [network for part in parts for network in part.networks],
        [reason for part in parts for reason in part.reasons],
        sum(part.layers for part in parts),
    )
