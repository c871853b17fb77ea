"""What a node of a graph does, however it was spelled."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from fusedlinear.activations import TABLE, Activation, recognise

PRODUCTS = frozenset({"linear", "addmm", "mm", "matmul"})
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow", "erf"})
DROPOUTS = frozenset({"dropout", "alpha_dropout"})
LAYOUT = frozenset({"t", "transpose", "view", "reshape", "unsqueeze", "expand_as", "size", "getitem"})

_SIZES = (torch.Size, torch.SymInt, torch.SymFloat)
_OPERATIONS: dict[Any, tuple[str, bool]] = {  # target: (name, whether it overwrites its first argument)
    operator.truediv: ("div", False),
    operator.itruediv: ("div", True),
    **{getattr(operator, f"i{name}"): (name, True) for name in ("add", "sub", "mul", "pow")},
    **{
        target: (name, suffix == "_")
        for name in PRODUCTS | ARITHMETIC | DROPOUTS | LAYOUT | {"cat"}
        for suffix in ("", "_")
        for target in [name + suffix, *(getattr(home, name + suffix, None) for home in (torch, F, operator))]
        if target is not None
    },
}


def operation(value: object) -> str | None:
    """The name of a product, of arithmetic or of a change of layout. Anything else has none."""
    if not isinstance(value, Node) or not value.op.startswith("call") or "out" in value.kwargs:
        return None
    if value.target is getattr:
        return "t" if value.args[1] in ("T", "mT") else "getattr"
    return _OPERATIONS.get(value.target, (None,))[0] if value.op != "call_module" else None


def arguments(node: Node, **defaults: Any) -> list[Any] | None:
    """The node's arguments in the order of `defaults`, or None if it has others."""
    given = dict(zip(defaults, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(defaults) or not given.keys() <= defaults.keys():
        return None
    return list((defaults | given).values())


def operands(value: object, name: str) -> tuple[Any, ...]:
    """The arguments of operation `name` if `value` is one, called with no keywords. Otherwise none."""
    return value.args if isinstance(value, Node) and operation(value) == name and not value.kwargs else ()


def example(value: object) -> Tensor | None:
    """A tensor like the one that `value` will hold, where the graph knows one."""
    found = value.meta.get("example_value") if isinstance(value, Node) else None
    return found if isinstance(found, Tensor) else None


def number(value: object) -> float | None:
    """The constant that `value` is. A symbolic float counts where the graph's owner has noted its value."""
    if isinstance(value, Node):
        return value.meta.get("number")
    return float(value) if isinstance(value, (int, float)) else None


def activation_call(node: Node) -> tuple[Activation, int, bool] | None:
    """For a call of a function in the table: the activation, its axis, and whether it is in place."""
    if node.op not in ("call_function", "call_method") or not node.args:
        return None
    function = getattr(Tensor, node.target, "") if isinstance(node.target, str) else node.target
    found = recognise(function) if callable(function) else None
    if found is None:
        return None
    extra = {"inplace": False, "approximate": "none"}
    if not found.kind.elementwise:
        extra = {"dim": None, "_stacklevel": 3, "dtype": None}
    values = arguments(node, input=None, **found.kind.scalars, **extra)
    if values is None:
        return None
    scalars: Any = tuple(map(number, values[1 : 1 + len(found.scalars)]))
    rest = values[1 + len(scalars) :]
    if not found.kind.elementwise:  # Tensor.softmax has its dtype where F.softmax has its stack level
        plain = isinstance(rest[0], int) and isinstance(rest[1], int) and rest[2] is None
        return (found, rest[0], False) if plain else None
    name = found.name if rest[1] == "none" else f"{found.name}_{rest[1]}"
    if name not in TABLE or None in scalars or not isinstance(rest[0], int):
        return None
    in_place = bool(rest[0]) or function.__name__.endswith("_")  # type: ignore[union-attr]
    return Activation(name, scalars), -1, in_place


def is_idle_dropout(node: Node) -> bool:
    """Whether `node` is a dropout that hands back its input."""
    if operation(node) not in DROPOUTS:
        return False
    values = arguments(node, input=None, p=0.5, training=None, inplace=False)
    return values is not None and (values[2] is False or number(values[1]) == 0)


def overwrites(node: Node) -> bool:
    """Whether a node that we know writes to its first argument, and returns it."""
    if operation(node) in DROPOUTS:
        return any(value is not False for value in (*node.args[3:], node.kwargs.get("inplace", False)))
    if operation(node):
        return _OPERATIONS.get(node.target, ("", False))[1]
    found = activation_call(node)
    return found is not None and found[2]


def is_harmless(node: Node) -> bool:
    """Whether work may move past `node`: it changes no tensor and no mode."""
    if node.op in ("placeholder", "get_attr") or isinstance(node.meta.get("example_value"), _SIZES):
        return True
    return bool(operation(node) or activation_call(node)) and not overwrites(node)


def is_private(nodes: Collection[Node], result: Node) -> bool:
    """Whether nothing outside `nodes` reads any of them but `result`."""
    return all(user in nodes for node in nodes if node is not result for user in node.users)


def thread_overwrites(graph: Graph) -> None:
    """After `h.relu_()`, let the readers of `h` read that call's result, which is the same tensor."""
    tensors: set[Node] = set()  # `n += 1` on a number overwrites nothing
    done: set[Node] = set()
    for node in graph.nodes:
        done.add(node)
        name, first = operation(node), node.args[0] if node.args else None
        keeps_tensor = name in ARITHMETIC | DROPOUTS or activation_call(node)
        if keeps_tensor and overwrites(node):
            if isinstance(first, Node) and first in tensors:
                tensors.add(node)
                first.replace_all_uses_with(node, lambda user: user not in done)
        elif name in PRODUCTS or (keeps_tensor and tensors.intersection(node.all_input_nodes)):
            tensors.add(node)
