"""Why each layer of a graph is left alone, and why each group ends where it does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch.fx import Graph, Node

from fusedlinear.conversion.match.groups import find_groups
from fusedlinear.conversion.match.layers import Layer, layer_at
from fusedlinear.conversion.match.nodes import DROPOUTS, activation_call, operation
from fusedlinear.conversion.notes import ACTIVE_DROPOUT, NOTHING_FOLLOWS


class Reason(NamedTuple):
    kind: Literal["alone", "ends"]
    weight: Any  # its node
    text: str


def _modules(node: Node) -> list[tuple[str, type]]:
    return list(node.meta.get("nn_module_stack", {}).values())


def _what_follows(layer: Layer) -> str | None:
    """What reads the layer's result, or None if the graph returns it."""
    reader = next(iter(layer.result.users), None)
    if len(layer.result.users) > 1:
        return "its result has more than one reader"
    if reader is None or reader.op == "output":
        return None
    if operation(reader) in DROPOUTS:
        return ACTIVE_DROPOUT
    if activation_call(reader) or layer_at(reader):
        return (
            "what follows cannot join: it spans another axis, or a call that may change tensors lies between"
        )
    entered = [each for each in _modules(reader) if each not in _modules(layer.result)]
    name = entered[-1][1].__name__ if entered else getattr(reader.target, "__name__", reader.target)
    return f"{name} follows, which does not fuse"


def reasons(graph: Graph) -> Iterator[Reason]:
    groups = {node: group for group in find_groups(graph) for node in group.nodes}
    for node in graph.nodes:
        if (layer := layer_at(node)) is None:
            continue
        weight, group = layer.weight.node, groups.get(node)
        if group is None:
            yield Reason("alone", weight, _what_follows(layer) or NOTHING_FOLLOWS)
            continue
        yield Reason(
            "alone", weight, "its dtype, its shape or autocast rules a fused call out"
        )  # unless it ran
        last = group.layers[-1]
        if not group.product and node in last.nodes and (end := _what_follows(last)):
            yield Reason("ends", weight, end)
