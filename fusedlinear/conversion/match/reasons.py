"""Why a layer of a graph is left alone, and why a group ends where it does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.fx import Node

from fusedlinear.conversion.match.groups import Group
from fusedlinear.conversion.match.nodes import call_of, example
from fusedlinear.conversion.match.steps import Steps
from fusedlinear.conversion.notes import ACTIVE_DROPOUT, IN_TRAINING_MODE, NOTHING_FOLLOWS
from fusedlinear.conversion.private import LEAVE_VMAP


class Reason(NamedTuple):
    kind: Literal["alone", "ends"]
    weight: Any  # its node
    text: str


def _modules(node: Node) -> list[tuple[str, type]]:
    return list(node.meta.get("nn_module_stack", {}).values())


def _is_an_exit(node: Node) -> bool:
    """Whether it hands on the results of the graph, or of a function under `vmap`."""
    return node.op == "output" or getattr(node.target, "__name__", None) == LEAVE_VMAP


def _what_follows(steps: Steps, group: Group) -> str | None:
    """What closed the group, or None if the graph returns its results."""
    closer, inside = group.before, group.nodes
    readers = [user for node in inside for user in node.users if not (user in inside or _is_an_exit(user))]
    if not readers:
        return None
    reader = min(readers)
    if reader in steps and steps.stretch[reader] != steps.stretch[closer]:
        return "a call that may change a tensor or a mode comes next"
    if (call := call_of(reader)) and "dropout" in call.name:
        return ACTIVE_DROPOUT
    entered = [each for each in _modules(reader) if each not in _modules(max(inside))]
    is_torchs = entered and entered[-1][1].__module__.startswith("torch.")
    name = entered[-1][1].__name__ if is_torchs else getattr(reader.target, "__name__", reader.target)
    if reader in steps:
        return f"{name} follows, over other rows or along another axis"
    is_training_norm = (
        call and call.name == "batch_norm" and call.kwargs.get("training", call.args[5:6] == (True,))
    )
    return f"{name} follows, which {IN_TRAINING_MODE if is_training_norm else 'does not fuse'}"


def _origin(steps: Steps, weight: Any) -> Node:
    """The input that a weight is, or is derived from by a view, a mask or a norm."""
    while weight in steps.weights and (inputs := weight.all_input_nodes):
        weight = next((each for each in inputs if isinstance(example(each), nn.Parameter)), inputs[0])
    return weight


def reasons(steps: Steps, group: Group) -> Iterator[Reason]:
    layers = (layer for node in sorted(group.steps) for layer in group.steps[node].layers)
    weights = [_origin(steps, layer.params[0].source) for layer in layers]
    end = _what_follows(steps, group)
    if not group.saves_an_operation():
        yield from (Reason("alone", weight, end or NOTHING_FOLLOWS) for weight in weights)
    elif end is not None:
        yield Reason("ends", weights[-1], end)
