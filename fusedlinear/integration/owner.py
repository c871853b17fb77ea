"""Methods on one instance that neither keep it alive nor follow it into a copy.

A bound method stored on its own instance is a reference cycle, so `del` would not free the model. It is also
carried along by any copy of `__dict__`, where it would run on the original's parameters. So ours are bound to
an `Owner`, which refers to the module weakly, and the module's `__dict__` becomes an `Attributes`, which
leaves them out of every listing and copy.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn


class Owner:
    """Stands for the module as the `__self__` of its methods."""

    def __init__(self, module: nn.Module, routes: dict[str, Any]) -> None:
        self.reference, self.cls = weakref.ref(module), type(module)
        self.routes = routes  # by method name, what serves its calls
        self.last_attributes: dict[str, Any] = {}
        self._successor: nn.Module | None = None

    def module(self) -> nn.Module:
        """The module; or, for a method that has outlived it, an equal one."""
        module = self.reference()
        if module is None:
            if self._successor is None:
                self._successor = object.__new__(self.cls)
                vars(self._successor).update(self.last_attributes)
            return self._successor
        return module

    def __getattr__(self, name: str) -> Any:
        """For code that reaches a module through a method, as in `forward.__self__.parameters()`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of one of the methods is bound to a copy of the module itself."""
        return operator.getitem, ((self.module(),), 0)


class Attributes(dict[str, Any]):
    """A module's `__dict__`. Attribute look-up finds the owner's methods in it, and nothing else does."""

    __slots__ = ("hidden", "owner")

    def __init__(self, attributes: dict[str, Any], owner: Owner) -> None:
        super().__init__(attributes)
        self.owner = owner
        self.hidden: dict[str, MethodType] = {}

    def add_method(self, name: str, function: Callable[..., Any]) -> None:
        self[name] = self.hidden[name] = MethodType(function, self.owner)

    def copy(self) -> dict[str, Any]:
        hidden = self.hidden  # the user may have put a method of their own in the place of one
        return {name: value for name, value in dict.items(self) if hidden.get(name, self) is not value}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __del__(self) -> None:
        self.owner.last_attributes = self.copy()


def owner_of(module: nn.Module) -> Owner | None:
    attributes = module.__dict__
    return attributes.owner if type(attributes) is Attributes else None


def module_of(target: object) -> nn.Module | None:
    """The module that `target` is, or whose method it is."""
    if not isinstance(target, nn.Module):
        target = getattr(target, "__self__", None)
    if isinstance(target, Owner):
        return target.module()
    return target if isinstance(target, nn.Module) else None
