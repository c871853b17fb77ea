"""Activations spelled out as arithmetic, recognised by expanding them.

A value is a polynomial in the sum z and in at most one function f of a polynomial in z. Expanding makes
the order of the factors and the place of the brackets irrelevant.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

from torch.fx import Node

from fusedlinear.conversion.match.steps import Step, Steps
from fusedlinear.network.activations import Activation
from fusedlinear.network.stages import READ, Elementwise

Terms = dict[tuple[int, int], float]  # (power of z, power of f): coefficient

MOST_NODES = 16  # the longest spelling of tanh-GELU has ten
FLOAT64_EXACT = 1e-15  # relative error of a constant that is computed, or written with every digit
FLOAT32_EXACT = 1e-8  # 0.7978845608 passes, well under one float32 rounding; 0.7979 does not


class Value(NamedTuple):
    terms: Terms
    function: tuple[str, Terms] | None = None


_Z: Terms = {(1, 0): 1.0}
_HALF_Z_TIMES_ONE_PLUS_F: Terms = {(1, 0): 0.5, (1, 1): 0.5}
_ROOT = math.sqrt(2 / math.pi)
_FORMS = {
    "gelu_tanh": (_HALF_Z_TIMES_ONE_PLUS_F, "tanh", {(1, 0): _ROOT, (3, 0): _ROOT * 0.044715}),
    "gelu": (_HALF_Z_TIMES_ONE_PLUS_F, "erf", {(1, 0): math.sqrt(0.5)}),
    "silu": ({(1, 1): 1.0}, "sigmoid", _Z),
}


def _multiply(left: Terms, right: Terms) -> Terms:
    terms: Terms = defaultdict(float)
    for ((i, j), a), ((k, m), b) in product(left.items(), right.items()):
        terms[i + k, j + m] += a * b
    return dict(terms)


def _evaluate(step: Step, known: dict[Any, Value]) -> Value | None:
    op, reads = step.term.op, step.term.operands()
    if (
        not isinstance(op, Elementwise)
        or list(step.term.reads) != reads
        or step.term.params
        or step.term.view
    ):
        return None
    if None in op.arguments or not all(each.source in known for each in reads):
        return None
    name, values = op.name, (known[each.source] for each in reads)
    args = [next(values) if each == READ else Value({(0, 0): float(each or 0)}) for each in op.arguments]
    if name in ("tanh", "erf", "sigmoid") or (name == "sin" and op.arguments[1] == 1):
        return None if args[0].function else Value({(0, 1): 1.0}, (name, args[0].terms))
    if len(args) != 2:
        return None
    (left, first), (right, second) = args
    if first and second:
        return None
    constant: Any = None if op.arguments[1] == READ else op.arguments[1]
    if name == "add":
        return Value({key: left.get(key, 0) + right.get(key, 0) for key in left | right}, first or second)
    if name == "mul":
        return Value(_multiply(left, right), first or second)
    if name == "div" and constant:
        return Value(_multiply(left, {(0, 0): 1 / constant}), first)
    if name == "pow" and constant in (2, 3):
        square = _multiply(left, left)
        return Value(square if constant == 2 else _multiply(square, left), first)
    return None


def _close(ours: Terms, form: Terms, tolerance: float) -> bool:
    return ours.keys() == form.keys() and all(math.isclose(ours[k], form[k], rel_tol=tolerance) for k in form)


def _identify(value: Value, tolerance: float) -> Activation | None:
    if value.function is None:
        return None
    function, inner = value.function
    if function == "sin" and value.terms == {(0, 1): 1} and inner.keys() == _Z.keys():
        return Activation("sin", (float(inner[1, 0]),))
    for name, (outer, form_function, form_inner) in _FORMS.items():
        same = _close(value.terms, outer, tolerance) and _close(inner, form_inner, tolerance)
        if same and function == form_function:
            return Activation(name)
    return None


def spelled_activation(steps: Steps, z: Node) -> tuple[Activation, list[Node], bool] | None:
    """The activation that all readers of `z` spell, its nodes, and whether its constants suit float64."""
    known = {z: Value(_Z)}
    while len(known) <= MOST_NODES:
        waiting = {user for node in known for user in node.users if user not in known}
        if not waiting:
            break
        node = min(waiting)  # the first in the graph
        is_near = node in steps and steps.stretch[node] == steps.stretch[z]
        value = _evaluate(steps[node], known) if is_near else None
        if value is None:
            break
        known[node] = value
        found = _identify(value, FLOAT32_EXACT)
        is_private = all(user in known for each in known if each is not node for user in each.users)
        if found is not None and is_private:
            return found, list(known)[1:], _identify(value, FLOAT64_EXACT) is not None
    return None
