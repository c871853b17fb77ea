"""Write a traced graph as a Python function, with a fused call in each group's place."""

from __future__ import annotations

import linecache
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node

from fusedlinear.conversion.groups import Group, find_groups
from fusedlinear.conversion.guards import Guards, dotted
from fusedlinear.conversion.needs import are_met, attempt

MISS = object()  # what a program returns when its guards fail


def _variable(node: Node) -> str:
    return str(node.target) if node.op == "placeholder" else node.name


def _alone(group: Group) -> tuple[Graph, list[Node]]:
    """The group's nodes as a graph of their own, and the outer nodes that it takes."""
    graph, nodes = Graph(), group.nodes
    inputs = list({each: None for node in nodes for each in node.all_input_nodes if each not in nodes})
    copies = {node: graph.placeholder(f"a{index}") for index, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta.update(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[group.result])
    return graph, inputs


class _Writer:
    def __init__(self, guards: Guards) -> None:
        self.name = guards.name
        self.functions: list[list[str]] = []

    def expression(self, value: Any) -> str:
        if isinstance(value, Node):
            return _variable(value)
        if isinstance(value, (tuple, list)):
            items = "".join(f"{self.expression(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.name(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        return "..." if value is ... else self.name(value)

    def call(self, node: Node) -> str:
        args = [self.expression(arg) for arg in node.args]
        if node.target is getattr:
            return dotted(args[0], str(node.args[1]))
        if node.target is operator.getitem:
            return f"({args[0]})[{args[1]}]"
        if isinstance(node.target, str):
            callee = args.pop(0) + ("" if node.target == "__call__" else f".{node.target}")
        else:
            callee = self.name(node.target)
        keywords = [f"**{self.expression(node.kwargs)}"] if node.kwargs else []
        return f"{callee}({', '.join(args + keywords)})"

    def fused(self, group: Group) -> tuple[list[str], list[Node]]:
        """The statements for a group, and the nodes that they read."""
        result, x = _variable(group.result), _variable(group.x)
        params = "".join(
            f"{_variable(n)}{f'.{method}{args}' if method else ''}, " for n, method, args in group.params
        )
        call = f"{self.name(attempt)}({self.name(group.spec)}, {x}, ({params}))"
        if group.needs:
            held = self.expression([operand.node for operand in group.params])
            call += f" if {self.name(are_met)}({self.name(tuple(group.needs))}, {x}, {held}) else None"

        # Where the call is ruled out, the same nodes run with those fusions that need nothing, or with none.
        graph, inputs = _alone(group)
        body = self.body(graph, find_groups(graph, unconditional=True) if group.needs else [])
        function = f"otherwise{len(self.functions)}"
        self.define(function, [f"a{index}" for index in range(len(inputs))], body)
        otherwise = f"if {result} is None: {result} = {function}{self.expression(tuple(inputs))}"
        return [f"{result} = {call}", otherwise], inputs

    def body(self, graph: Graph, groups: Sequence[Group]) -> list[str]:
        results = {group.result: group for group in groups}
        inner = {node for group in groups for node in group.nodes} - results.keys()
        lines: list[str] = []
        live: set[Node] = set()
        for node in reversed(graph.nodes):  # backwards, to free each value after its last reader
            if node.op == "placeholder" or node in inner:
                continue
            if node.op == "output":
                lines, live = [f"return {self.expression(node.args[0])}"], set(node.all_input_nodes)
                continue
            statements, inputs = [f"{node.name} = {self.call(node)}"], node.all_input_nodes
            if node in results:
                statements, inputs = self.fused(results[node])
            dead = [each.name for each in (*inputs, node) if each not in live and each.op != "placeholder"]
            lines[:0] = statements + ([f"del {', '.join(dead)}"] if dead else [])
            live.update(inputs)
        return lines

    def define(self, name: str, arguments: Sequence[str], body: Sequence[str]) -> None:
        self.functions.append([f"def {name}({', '.join(arguments)}):", *(f"    {line}" for line in body)])


def write(
    guards: Guards, graph: Graph, groups: Sequence[Group], cls: type, method: str
) -> Callable[..., Any]:
    """A function of (module, args, kwargs) that returns MISS unless the guards hold.

    With no groups it runs `cls.method` as the user wrote it.
    """
    writer = _Writer(guards)
    as_written = [f"return {guards.name(cls)}.{method}(module, *args, **kwargs)"]
    body = writer.body(graph, groups) if groups else as_written
    writer.define("program", ["module", "args", "kwargs"], guards.lines(f"return {guards.name(MISS)}") + body)
    source = "".join(f"{line}\n" for function in writer.functions for line in function)
    # Named by content: dynamo may trace a frame twice, and must then meet the same file.
    file = f"<fused {cls.__name__}.{method} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
    exec(compile(source, file, "exec"), guards.namespace)
    return guards.namespace["program"]
