"""What can be fused in one module's forward, for one kind of call."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from fusedlinear.conversion.groups import Group, find_groups
from fusedlinear.conversion.outline import Outline, likely_calls
from fusedlinear.conversion.tracer import Tracer, describe


class Analysis(NamedTuple):
    tracer: Tracer
    groups: list[Group]  # those that no single child holds: a child fuses its own
    refusal: str | None = None  # completes "its forward ..."


def _is_own(group: Group) -> bool:
    nodes = group.nodes
    return not all(node.meta["modules"] and node.meta["visit"] == nodes[0].meta["visit"] for node in nodes)


def analyse(
    module: nn.Module, cls: type, call: Outline, only: Collection[int] | None = None, hopeful: bool = False
) -> Analysis:
    tracer = Tracer(only, hopeful)
    try:
        tracer.trace(module, cls, call)
    except Exception as error:
        return Analysis(tracer, [], describe(error))
    return Analysis(tracer, list(filter(_is_own, find_groups(tracer.graph))))


def narrowed(module: nn.Module, cls: type, call: Outline, full: Analysis) -> Analysis:
    """The same groups, from a trace that leaves every child with no part in them a call."""
    nodes = [node for group in full.groups for node in group.nodes]
    needed = {id(child) for node in nodes for child in node.meta["modules"]} | full.tracer.idle
    narrow = analyse(module, cls, call, needed)
    same = [group.spec for group in narrow.groups] == [group.spec for group in full.groups]
    return narrow if same else full._replace(groups=find_groups(full.tracer.graph))


def is_promising(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the forward has a group now, or would have one in eval mode with its hooks removed."""
    return any(
        analyse(module, cls, call, hopeful=hopeful).groups
        for call in likely_calls(cls.forward)
        for hopeful in (True, False)
    )
