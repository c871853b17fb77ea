"""Whether torch's functions and modules are still its own. A fused call would bypass a patch on one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
import torch.nn.functional as F

from fusedlinear.conversion.private import CALL_IMPLEMENTATION

PATCHED = "a torch function or module that it uses has been patched"
_NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


def _is_stock(name: str, value: object) -> bool:
    """Whether a function is torch's own or ours. `functools.wraps` cannot forge where code was defined."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0] in ("torch", "fusedlinear")
    return isinstance(value, _NATIVE) and value.__name__.replace("_", "") == name.replace("_", "")


def is_our_module(cls: type) -> bool:
    """Whether `cls` is FusedLinear or FusedMLP, which import this package and so cannot be imported by it."""
    return cls.__module__ == "fusedlinear.modules"


class Bindings:
    """What some attributes of modules and classes are now."""

    def __init__(self, attributes: Iterable[tuple[Any, str]] = ()) -> None:
        self._attributes = list(dict.fromkeys(attributes))
        self._owners = [owner for owner, _ in self._attributes]
        self._names = [name for _, name in self._attributes]
        self._values = list(map(getattr, self._owners, self._names))

    def __add__(self, other: Bindings) -> Bindings:
        return Bindings(self._attributes + other._attributes)

    def hold(self) -> bool:
        try:
            return list(map(getattr, self._owners, self._names)) == self._values
        except AttributeError:
            return False

    def are_stock(self) -> bool:
        return all(map(_is_stock, self._names, self._values))


def function_bindings(names: Iterable[str], owners: Collection[Any] = (torch, F)) -> Bindings:
    """Of each spelling of the named operations."""
    return Bindings(
        (owner, name) for name in names for owner in owners if callable(getattr(owner, name, None))
    )


def class_bindings(classes: Iterable[type]) -> Bindings:
    """Of the methods that run when a module of one of these classes is called."""
    methods = function_bindings(("__call__", "forward"), list(dict.fromkeys(classes)))
    return methods + Bindings([(torch.nn.Module, CALL_IMPLEMENTATION)])
