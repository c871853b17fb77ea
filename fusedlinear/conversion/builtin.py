"""Python's builtins and standard helpers, as traced code sees them."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import sys
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fusedlinear.conversion.bytecode import Untraceable
from fusedlinear.conversion.standins import HeldDict, HeldList, Opaque, StandIn, Symbol, node_of, real

if TYPE_CHECKING:
    from fusedlinear.conversion.tracer import Tracer

# These reach their arguments only through operators, which stand-ins record or refuse.
_TRANSPARENT = frozenset(
    "abs all any bool dict divmod enumerate filter float frozenset int iter list map max min next pow "  # noqa: SIM905
    "range reversed round set slice sorted str sum tuple zip".split()
)
_HELPERS = [
    functools.reduce,
    *(getattr(operator, name) for name in ("add", "mul", "index", "getitem", "itemgetter")),
    *(getattr(itertools, name) for name in ("chain", "islice", "pairwise", "product", "zip_longest")),
]


def is_transparent(function: object) -> bool:
    return any(function is helper for helper in _HELPERS)


def is_pure(function: object) -> bool:
    """Whether `function` gives the same result whenever it is called on the same constants."""
    return (
        isinstance(function, np.ufunc)
        or getattr(function, "__self__", None) is math
        or function is torch.jit.is_scripting
    )


def _known(value: Any) -> Any:
    if isinstance(value, Symbol):
        raise Untraceable("inspects a value that is known only when it runs")
    return real(value)


def _isinstance(value: Any, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_isinstance(value, each) for each in classes)
    cls = _known(classes)
    is_tensor = isinstance(value, Symbol) and node_of(value).meta.get("is_tensor")
    if is_tensor and (cls is Tensor or cls.__module__ == "builtins"):
        return issubclass(Tensor, cls)
    if isinstance(value, HeldDict) and cls is OrderedDict:
        raise Untraceable("inspects the class of a dict")
    return isinstance(_known(value), cls)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if default:
        _known(value)
    return getattr(value, name, *default)


def _hasattr(value: Any, name: str) -> bool:
    _known(value)
    return hasattr(value, name)


class _Super(Opaque):
    """Its state: an object with `attribute` (the class itself), the tracer, the class and the instance."""

    __slots__ = ()

    @staticmethod
    def attribute(proxy: _Super, name: str) -> Any:
        _, tracer, cls, instance = proxy._fl
        order = type(real(instance)).__mro__
        owner = next(base for base in order[order.index(cls) + 1 :] if name in vars(base))
        return functools.partial(tracer.inline, tracer.method(owner, name), instance)


def look_up(tracer: Tracer, name: str) -> Any:
    def length(value: Any) -> Any:
        return tracer.emit(len, (value,)) if isinstance(value, Symbol) else len(value)

    def type_of(value: Any) -> Any:
        cls = type(value).__bases__[0] if isinstance(value, (HeldList, HeldDict)) else type(_known(value))
        return cls if cls.__module__ == "builtins" else tracer.fixed(cls)

    def parent(cls: Any = None, instance: StandIn | None = None) -> _Super:
        if instance is None:
            frame = sys._getframe(1)
            cls, instance = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(_Super, tracer, real(cls), instance)

    replaced = {
        "len": length,
        "type": type_of,
        "super": parent,
        "isinstance": _isinstance,
        "getattr": _getattr,
        "hasattr": _hasattr,
        "callable": lambda value: callable(_known(value)),
    }
    if name in replaced:
        return replaced[name]
    value = getattr(builtins, name)
    if name in _TRANSPARENT or (isinstance(value, type) and issubclass(value, BaseException)):
        return value
    if name == "print":
        return tracer.fixed(value)
    raise Untraceable(f"uses `{name}`")
