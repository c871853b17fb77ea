"""Why a layer of a graph is left alone, and why a group ends where it does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from fusedlinear.conversion.match.groups import Group
from fusedlinear.conversion.match.nodes import call_of
from fusedlinear.conversion.match.steps import Steps
from fusedlinear.conversion.match.views import without_view
from fusedlinear.conversion.notes import ACTIVE_DROPOUT, NOTHING_FOLLOWS


class Reason(NamedTuple):
    kind: Literal["alone", "ends"]
    weight: Any  # its node
    text: str


def _modules(node: Node) -> list[tuple[str, type]]:
    return list(node.meta.get("nn_module_stack", {}).values())


def _what_follows(steps: Steps, group: Group) -> str | None:
    """What closed the group, or None if the graph returns its results."""
    closer, inside = group.before, group.nodes
    readers = [user for node in inside for user in node.users if user not in inside and user.op != "output"]
    if not readers:
        return None
    reader = min(readers)
    if reader in steps and steps.stretch[reader] != steps.stretch[closer]:
        return "a call that may change a tensor or a mode comes next"
    if (call := call_of(reader)) and "dropout" in call.name:
        return ACTIVE_DROPOUT
    entered = [each for each in _modules(reader) if each not in _modules(max(inside))]
    name = entered[-1][1].__name__ if entered else getattr(reader.target, "__name__", reader.target)
    if reader in steps:
        return f"{name} follows, over other rows or along another axis"
    return f"{name} follows, which does not fuse"


def reasons(steps: Steps, group: Group) -> Iterator[Reason]:
    operands = [layer.params[0] for node in sorted(group.steps) for layer in group.steps[node].layers]
    weights = [(each.view and without_view(steps, each, group.before)) or each.source for each in operands]
    end = _what_follows(steps, group)
    if not group.saves_an_operation():
        yield from (Reason("alone", weight, end or NOTHING_FOLLOWS) for weight in weights)
    elif end is not None:
        yield Reason("ends", weights[-1], end)
