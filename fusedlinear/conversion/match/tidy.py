"""Removes reads that only ask for a tensor's size or dtype, since any read from outside ends a network."""

from __future__ import annotations

from torch import SymInt, Tensor
from torch.fx import Graph, Node

from fusedlinear.conversion.match.nodes import call_of, example, name_of, shape_of
from fusedlinear.conversion.private import size_formula

_BROADCASTING = ("add", "sub", "mul", "div", "truediv")


def size_inputs(graph: Graph) -> dict[int | str, Node]:
    """The graph's inputs that are sizes, by their formulas."""
    inputs = graph.find_nodes(op="placeholder")
    return {size_formula(size): node for node in inputs if isinstance(size := example(node), SymInt)}


def _drop_size_queries(graph: Graph) -> None:
    inputs = size_inputs(graph)
    for node in reversed(graph.nodes):
        if name_of(node.args[0] if name_of(node) == "getitem" else node) != "size":
            continue
        if isinstance(size := example(node), SymInt) and size_formula(size) in inputs:
            node.replace_all_uses_with(inputs[size_formula(size)])
        if not node.users:
            graph.erase_node(node)


def _drop_expansion(node: Node) -> None:
    """`z + b.expand_as(z)` is `z + b`."""
    source, whole = node.args[0], example(node)
    if not isinstance(source, Node) or not example(source).dim():
        return
    for user in list(node.users):
        call = call_of(user)
        if call is None or call.name not in _BROADCASTING or len(call.args) != 2:
            continue
        first, second = call.args
        other = second if first is node and not call.in_place else first
        if (
            other is not node
            and isinstance(like := example(other), Tensor)
            and shape_of(like) == shape_of(whole)
        ):
            user.replace_input_with(node, source)
    if not node.users:
        node.graph.erase_node(node)


def tidy(graph: Graph) -> None:
    _drop_size_queries(graph)
    for node in graph.nodes:
        name, result = name_of(node), example(node)
        if not node.args or not isinstance(result, Tensor):
            continue
        if name in ("expand_as", "expand") and all(user is node.next for user in node.users):
            _drop_expansion(node)
        elif name == "type_as" and example(node.args[0]).device == result.device:
            node.op, node.target = "call_method", "to"
            node.args, node.kwargs = (node.args[0], result.dtype), {}
