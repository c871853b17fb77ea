"""What can be fused in one method of one module, for one kind of call."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from fusedlinear.conversion.groups import Group, find_groups
from fusedlinear.conversion.outline import Outline, likely_calls
from fusedlinear.conversion.state import class_attribute
from fusedlinear.conversion.tracer import Tracer, describe


class Subject(NamedTuple):
    """`cls.method`, called on `module`. The class is the user's, whatever the module's type now is."""

    module: nn.Module
    cls: type[nn.Module]
    method: str


class Analysis(NamedTuple):
    tracer: Tracer
    groups: list[Group]  # those that no single child holds: a child fuses its own
    refusal: str | None = None  # completes "its forward ..."


def _is_own(group: Group) -> bool:
    nodes = group.nodes
    return not all(node.meta["modules"] and node.meta["visit"] == nodes[0].meta["visit"] for node in nodes)


def analyse(subject: Subject, call: Outline, **settings: Any) -> Analysis:
    """`settings` are the tracer's."""
    tracer = Tracer(**settings)
    try:
        tracer.trace(*subject, call)
    except Exception as error:
        return Analysis(tracer, [], describe(error))
    return Analysis(tracer, list(filter(_is_own, find_groups(tracer.graph))))


def narrowed(subject: Subject, call: Outline, full: Analysis) -> Analysis:
    """The same groups, from a trace that leaves every child with no part in them a call."""
    nodes = [node for group in full.groups for node in group.nodes]
    needed = {id(child) for node in nodes for child in node.meta["modules"]} | full.tracer.idle
    narrow = analyse(subject, call, only=needed, live_floats=full.tracer.live_floats)
    same = [group.spec for group in narrow.groups] == [group.spec for group in full.groups]
    return narrow if same else full._replace(groups=find_groups(full.tracer.graph))


def _methods(module: nn.Module, cls: type[nn.Module]) -> Iterator[str]:
    """`forward`, and the class's own methods that name a child or a parameter."""
    members = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
    for name in dict.fromkeys(name for base in cls.__mro__ for name in vars(base)):
        function = class_attribute(cls, name)
        if not isinstance(function, FunctionType) or function is getattr(nn.Module, name, None):
            continue
        if name == "forward" or (
            not name.startswith("__") and members.intersection(function.__code__.co_names)
        ):
            yield name


def promising_methods(module: nn.Module, cls: type[nn.Module]) -> tuple[str, ...]:
    """The methods that have a group now, or would have one in eval mode with no hooks in the way."""
    return tuple(
        name
        for name in _methods(module, cls)
        if any(
            analyse(Subject(module, cls, name), call, hopeful=hopeful).groups
            for call in likely_calls(getattr(cls, name))
            for hopeful in (True, False)
        )
    )
