"""A Python call, as a capture needs to see it."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (type(None), int, float, str, Tensor)


class GraphFailed(Exception):
    """A graph raised before it had changed anything, so the user's code can run in its place."""


class Signature:
    """Gives a call's arguments the names that its frame would, several times as fast as `inspect` does.

    It describes all functions with this code and these defaults, and holds on to no closure.
    """

    def __init__(self, function: FunctionType) -> None:
        self.code, self.globals = function.__code__, function.__globals__
        self.defaults, self.keyword_defaults = function.__defaults__, function.__kwdefaults__
        names, self._rest, self._keywords = inspect.getargs(self.code)
        self._names, self._positional = frozenset(names), names[: self.code.co_argcount]
        self._defaults = dict(zip(reversed(self._positional), reversed(self.defaults or ()), strict=False))
        self._is_simple = not (self._rest or self._keywords or self.code.co_freevars or self.keyword_defaults)

    def describes(self, function: Any) -> bool:
        """False once the function has been replaced, or edited in place as a notebook's autoreload does."""
        return (
            type(function) is FunctionType
            and function.__code__ is self.code
            and function.__globals__ is self.globals
            and function.__defaults__ is self.defaults
            and function.__kwdefaults__ is self.keyword_defaults
        )

    def bind(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The frame's variables. Arguments that do not fit raise later, when a function is called on them."""
        scope = self._defaults.copy()
        positional = self._positional
        if len(args) == 2 == len(positional):  # the usual `forward(self, x)`, in a third of the time
            scope[positional[0]], scope[positional[1]] = args
        else:
            scope.update(zip(positional, args))  # noqa: B905 (passing `strict` costs as much as the rest)
        if self._is_simple:
            return scope | kwargs if kwargs else scope
        if self.keyword_defaults:
            scope.update(self.keyword_defaults)
        if self._rest:
            scope[self._rest] = args[len(positional) :]
        others: dict[str, Any] = {}
        for name, value in kwargs.items():
            (scope if name in self._names else others)[name] = value
        if self._keywords:
            scope[self._keywords] = others
        for name, cell in zip(self.code.co_freevars, function.__closure__ or ()):  # noqa: B905
            try:  # noqa: SIM105
                scope[name] = cell.cell_contents
            except ValueError:  # a variable of the enclosing function that is not assigned yet
                pass
        return scope


def are_plain(values: Iterable[object]) -> bool:
    """Whether these are tensors, numbers, strings and None, alone or in tuples and lists."""
    for value in values:  # a generator would take twice as long
        if not (isinstance(value, _PLAIN) or (isinstance(value, (tuple, list)) and are_plain(value))):
            return False
    return True


def kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What is cheap to read, and most often decides whether a capture succeeds."""
    training = bool(args) and isinstance(args[0], nn.Module) and args[0].training
    return training, torch.is_grad_enabled(), *map(type, (*args[1:], *kwargs.values())), *kwargs
