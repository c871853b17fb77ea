"""One linear layer in a graph, in each of its spellings, with the activation that follows it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node

from fusedlinear.activations import IDENTITY, Activation
from fusedlinear.conversion.match.formulas import spelled_activation
from fusedlinear.conversion.match.needs import Needs, both
from fusedlinear.conversion.match.nodes import (
    activation_call,
    arguments,
    example,
    is_idle_dropout,
    is_private,
    operands,
    operation,
    overwrites,
)
from fusedlinear.conversion.private import autocast_widens


class Operand(NamedTuple):
    """A weight or a bias: a node, and the Tensor method that gives it nn.Linear's layout."""

    node: Node
    method: str | None = None
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layer:
    x: Node
    weight: Operand
    bias: Operand | None
    nodes: tuple[Node, ...]  # what a fused call replaces; the last holds the result
    needs: Needs | None = None
    activation: Activation = IDENTITY
    widens: bool = False  # autocast may give the user's activation a float32 result

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def shape(self) -> tuple[int, ...] | None:
        """(out, in), where the graph knows it."""
        weight = example(self.weight.node)
        return None if weight is None else tuple(weight.shape[:: -1 if self.weight.method else 1])

    def then(self, *nodes: Node, **changes: Any) -> Layer:
        return replace(self, nodes=(*self.nodes, *nodes), **changes)


def _sole_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _same(left: Any, right: Any) -> bool:
    """Whether sizes are equal. Comparing symbolic sizes with == would make torch.compile guard on them."""
    return str(left) == str(right)


def _from_product(product: Node, x: Any, matrix: Any, bias: Any = None) -> Layer | None:
    """The layer `x @ matrix + bias`."""
    turned = operation(matrix) == "t" or set(operands(matrix, "transpose")[1:]) in ({0, 1}, {-1, -2})
    weight = Operand(matrix.args[0]) if turned else Operand(matrix, "t")
    held = example(weight.node)
    if not isinstance(x, Node) or held is None or held.dim() != 2:
        return None
    nodes = (matrix, product) if turned and len(matrix.users) == 1 else (product,)
    return Layer(x, weight, None if bias is None else Operand(bias), nodes)


def _with_added_bias(layer: Layer) -> Layer:
    """Take in `+ b`, `+ b.expand_as(z)` or `+ b.unsqueeze(0).expand_as(z)`, for b of (out,) or (1, out)."""
    z, (outputs, _) = layer.result, layer.shape or (0, 0)
    for total in z.users:
        terms = operands(total, "add")
        if len(terms) != 2 or z not in terms or (overwrites(total) and terms[0] is not z):
            continue
        bias, nodes, rank = terms[terms[0] is z], [total], 1
        for name, argument in (("expand_as", z), ("unsqueeze", 0)):
            if operands(bias, name)[1:] == (argument,):
                nodes, bias, rank = [bias, *nodes], bias.args[0], rank + (name == "unsqueeze")
        held = example(bias)
        if held is None or bias.op.startswith("call") or not is_private([z, *nodes], total):
            continue
        if _same(tuple(held.shape), (outputs,)):
            return layer.then(*nodes, bias=Operand(bias), needs=Needs(rank, autocast=False))
        if _same(tuple(held.shape), (1, outputs)) and rank == 1:
            return layer.then(*nodes, bias=Operand(bias, "squeeze", (0,)), needs=Needs(2, autocast=False))
    return layer


def _without_flattening(layer: Layer) -> Layer:
    """See through `addmm(b, x.view(-1, x.size(-1)), w).view(x.size()[:-1] + (out,))`."""
    flat: Any = layer.x
    back: Any = _sole_reader(layer.result)
    if back is None or layer.shape is None or not {operation(flat), operation(back)} <= {"view", "reshape"}:
        return layer
    x = flat.args[0]
    outputs, inputs = layer.shape
    before, after = example(x), example(back)
    if before is None or after is None:
        return layer
    shapes = (before.shape[-1:], after.shape), ((inputs,), (*before.shape[:-1], outputs))
    fits = before.dtype == example(flat).dtype and _same(*([list(s) for s in pair] for pair in shapes))  # type: ignore[union-attr]
    sizes = [node for node in flat.all_input_nodes[1:] if operands(node, "size")[:1] == (x,)]
    nodes = (*sizes, flat, *layer.nodes, back)
    return replace(layer, x=x, nodes=nodes) if fits and is_private(nodes, back) else layer


def _past_dropout(layer: Layer) -> Layer:
    while (reader := _sole_reader(layer.result)) and is_idle_dropout(reader):
        layer = layer.then(reader)
    return layer


def layer_at(node: Node) -> Layer | None:
    """The layer whose matrix product is `node`, up to its activation."""
    name, layer = operation(node), None
    if name is None or overwrites(node):
        return None
    if name == "linear" and (values := arguments(node, input=None, weight=None, bias=None)):
        x, weight, bias = values
        if isinstance(x, Node) and isinstance(weight, Node):
            layer = Layer(x, Operand(weight), None if bias is None else Operand(bias), (node,))
    elif len(operands(node, "addmm")) == 3:
        layer = _from_product(node, node.args[1], node.args[2], node.args[0])
    elif name in ("mm", "matmul") and len(operands(node, name)) == 2:
        layer = _from_product(node, node.args[0], node.args[1])
        layer = layer and replace(layer, needs=Needs())
    if layer is None:
        return None
    if layer.bias is None and layer.shape is not None and len(layer.shape) == 2:
        layer = _with_added_bias(layer)
    return _past_dropout(_without_flattening(layer) if name == "addmm" else layer)


def activated(layer: Layer) -> Layer:
    """`layer` with the activation that is the only reader of its sum, if there is one."""
    reader = _sole_reader(layer.result)
    if reader is not None and (call := activation_call(reader)):
        activation, axis, _ = call
        nodes, needs = [reader], None if axis == -1 else Needs(axis + 1, axis + 1)
        widens = not activation.kind.elementwise or autocast_widens(activation.name)
    elif spelled := spelled_activation(layer.result):
        activation, nodes, exact = spelled
        needs = None if exact else Needs(float64=False)
        widens = any(operation(node) == "pow" for node in nodes)
    else:
        return layer
    return _past_dropout(
        layer.then(*nodes, activation=activation, needs=both(layer.needs, needs), widens=widens)
    )
