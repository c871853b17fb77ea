"""Guards that Dynamo lacks, on things that it takes for equal: distinct objects, and the two zeros."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from math import copysign
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

Check = Callable[[dict[str, Any]], bool]  # of a frame's variables

_GUARDED_BY_DYNAMO = (Tensor, type, ModuleType, FunctionType, MethodType, Enum)


def _has_identity(value: object) -> bool:
    if isinstance(value, _GUARDED_BY_DYNAMO):
        return False
    return isinstance(value, (list, dict, set, deque)) or hasattr(value, "__dict__")


def _may_come_to_alias(read: dict[str, object]) -> list[list[str]]:
    """Sets of expressions for distinct objects of one type, which a later call might make the same."""
    read_ids = set(map(id, read.values()))
    modules = [value for value in read.values() if isinstance(value, nn.Module)]
    tables = vars(nn.Module()).keys()  # of parameters, children and hooks, which no two modules share
    skipped = {id(vars(each).get(name)) for each in modules for name in tables}
    skipped |= {id(vars(each)) for each in modules}
    by_type: dict[type, dict[int, str]] = defaultdict(dict)
    for expression, value in read.items():
        if _has_identity(value) and id(value) not in skipped:
            by_type[type(value)].setdefault(id(value), expression)
    # Two layers cannot alias unless their parameters do, which Dynamo guards if it has read them.
    layers = {id(each) for each in modules if read_ids.intersection(map(id, each.parameters(recurse=False)))}
    return [list(alike.values()) for alike in by_type.values() if len(alike) > 1 and alike.keys() - layers]


def guard(read: dict[str, object], scope: dict[str, Any], namespace: dict[str, Any]) -> Check | None:
    """`read` has what the trace read, by its expression in the variables `L` and the globals `G`."""
    found = {}
    for expression, value in read.items():
        with suppress(Exception):  # a few of Dynamo's expressions use helpers of its own
            if eval(expression, {"L": scope, "G": namespace}) is value:
                found[expression] = value
    tests = [
        f"len({{{', '.join(f'id({each})' for each in alike)}}}) == {len(alike)}"
        for alike in _may_come_to_alias(found)
    ]
    for expression, value in found.items():
        if type(value) is float and value == 0:
            tests.append(f"({expression} != 0 or copysign(1, {expression}) == {copysign(1, value)})")
    return eval(f"lambda L: {' and '.join(tests)}", {"G": namespace, "copysign": copysign}) if tests else None
