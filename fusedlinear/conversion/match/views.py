"""Layouts: the views that a call can do without, and the order of a tensor's strides."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from fusedlinear.conversion.match.nodes import example, name_of, shape_of
from fusedlinear.conversion.match.steps import Steps
from fusedlinear.conversion.private import example_size
from fusedlinear.network.stages.spelling import TRANSPOSED, Operand
from fusedlinear.network.stages.wiring import RESHAPES

VIEWS = (*RESHAPES, "t", "T", "mT", "transpose", "permute", "getattr", "getitem")


def _swaps_last_two_axes(node: Node) -> bool:
    name, rank = name_of(node), example(node).dim()
    args: Any = node.args[1:]
    if name == "getattr":
        name = args[0]
    if name in ("t", "T", "mT"):
        return name == "mT" or rank == 2
    axes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    if name not in ("transpose", "permute") or not all(type(axis) is int for axis in axes):
        return False
    axes = [axis % rank for axis in axes]
    return (
        sorted(axes) == [rank - 2, rank - 1]
        if name == "transpose"
        else axes == [*range(rank - 2), rank - 1, rank - 2]
    )


def only_reshapes(node: Node) -> bool:
    """Whether `node` has the elements of its first argument, in their order."""
    if not node.args or not isinstance(source := example(node.args[0]), Tensor):
        return False
    if name_of(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(each in (None, ..., slice(None)) for each in index)
    return name_of(node) in RESHAPES and example(node).dtype == source.dtype


def without_view(steps: Steps, operand: Operand, place: Node) -> Node | None:
    """The node that already is `operand` at `place`, if its view only undoes the user's, as in `x @ w.T`."""
    node: Any = operand.source
    if not node.args or steps.stretch[node] != steps.stretch[place]:
        return None
    undoes = _swaps_last_two_axes(node) if operand.view == TRANSPOSED else only_reshapes(node)
    return node.args[0] if undoes and shape_of(example(node.args[0])) == operand.shape else None


def stride_order(tensor: Tensor) -> list[int] | None:
    """The axes from the longest stride to the shortest, or None if that is their own order."""
    strides = list(map(example_size, tensor.stride()))
    spread = [axis for axis, size in enumerate(shape_of(tensor)) if size != 1 and strides[axis]]
    ordered = sorted(spread, key=lambda axis: -strides[axis])
    if ordered == spread:
        return None
    place = dict(zip(spread, ordered, strict=True))
    return [place.get(axis, axis) for axis in range(tensor.dim())]
