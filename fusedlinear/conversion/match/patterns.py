"""Stages that the user's code spells as several calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fusedlinear.conversion.match.formulas import spelled_activation
from fusedlinear.conversion.match.nodes import example, name_of, shape_of
from fusedlinear.conversion.match.steps import Step, Steps
from fusedlinear.conversion.match.views import only_reshapes
from fusedlinear.network.stages import Elementwise, Outer
from fusedlinear.network.stages.elementwise import ADD, MULTIPLY
from fusedlinear.network.stages.linear import with_bias
from fusedlinear.network.stages.spelling import FOLDED, Operand, Term, View
from fusedlinear.network.stages.wiring import RESHAPES


def _fold_bias(steps: Steps, node: Node) -> None:
    """`x @ w + b` is one Linear stage, unless autocast gives the sum another dtype than the product."""
    total = steps[node]
    if total.term.op != ADD or total.term.view:
        return
    reads: Any = total.term.reads
    for product, bias in (reads, reads[::-1]):
        if not (isinstance(product, Operand) and isinstance(bias, Operand) and product.source in steps):
            continue
        source: Any = product.source
        is_private = len(source.users) == 1 and steps.stretch[source] == steps.stretch[node]
        fits = bias.is_weight and bias.source is not source and bias.dtype == product.dtype
        if is_private and fits and (layer := with_bias(steps[source].term, bias, product)):
            steps.cover([source, node], layer)
            return


def _name_activation(steps: Steps, z: Node) -> None:
    found = spelled_activation(steps, z)
    if found is None:
        return
    activation, nodes, suits_float64 = found
    operand = replace(steps[z].result, held=None)
    keeps_dtype = all(steps[node].result.dtype == operand.dtype for node in nodes)  # autocast widens a power
    if keeps_dtype and (suits_float64 or operand.dtype != torch.float64):
        steps.cover(nodes, Term(Elementwise.of(activation), (operand,)))


def _without_unit_axis(steps: Steps, factor: Operand, axis: int, changes: dict[Node, Step]) -> Operand:
    """A factor of an outer product, without the axis that it was given for broadcasting."""
    if factor.rank < -axis:
        return factor
    view, node = View("squeeze", (axis,)), factor.source
    assert isinstance(node, Node)
    source: Any = node.args[0] if only_reshapes(node) else None
    if source in steps and steps[source].result.shape == view.shape(factor.shape):
        changes[node] = Step((node,), Term(None, (steps[source].result,), axis=-1, view=view), factor)
    return factor.viewed(view)


def _fold(steps: Steps, node: Any, changes: dict[Node, Step]) -> bool:
    """Compute `node` with its last two axes as one, if it is a pointwise function of outer products."""
    step = steps.get(node)
    if step is not None and (node in changes or step.term.view == FOLDED):
        return True
    if step is None or not isinstance(step.term.op, Elementwise) or step.term.params or step.term.view:
        return False
    reads: Any = step.term.reads
    if not all(isinstance(each, Operand) for each in reads):
        return False
    *_, outer, inner = step.shape
    for first, second in (reads, reads[::-1]) if step.term.op == MULTIPLY else ():
        if first.shape[-2:] == (outer, 1) and second.shape[-2:] in ((inner,), (1, inner)):
            factors = (
                _without_unit_axis(steps, first, -1, changes),
                _without_unit_axis(steps, second, -2, changes),
            )
            changes[node] = replace(step, term=Term(Outer(), factors, axis=-1, view=FOLDED))
            return True
    if not all(
        not each.rank or (each.shape == step.shape and _fold(steps, each.source, changes)) for each in reads
    ):
        return False
    folded = tuple(each.viewed(FOLDED) if each.rank else each for each in reads)
    changes[node] = replace(step, term=Term(step.term.op, folded, axis=-1, view=FOLDED))
    return True


def _fold_outer_product(steps: Steps, node: Node) -> None:
    """`f(x[..., None] * frequencies).flatten(-2)`, the usual positional encoding."""
    source: Any = node.args[0] if node.args else None
    if source not in steps or not isinstance(result := example(node), torch.Tensor):
        return
    before = steps[source].result
    changes: dict[Node, Step] = {}
    if before.rank < 2 or not all(isinstance(size, int) for size in before.shape[-2:]):
        return
    flat = before.viewed(FOLDED)
    if (flat.shape, flat.dtype) == (shape_of(result), result.dtype) and _fold(steps, source, changes):
        steps.update(changes)
        steps[node] = Step((node,), Term(None, (flat,), axis=-1), replace(flat, source=node, view=None))


def find_patterns(steps: Steps) -> None:
    for node in list(steps):
        if node in steps:
            _fold_bias(steps, node)
    for node in list(steps):
        if node in steps and not steps[node].term.view and isinstance(example(node), torch.Tensor):
            _name_activation(steps, node)
    for node in steps.graph.nodes:
        if name_of(node) in RESHAPES:
            _fold_outer_product(steps, node)
