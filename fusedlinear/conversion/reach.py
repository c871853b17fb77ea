"""Which objects can be changed, in the middle of a forward, by the calls that the tracer cannot see into."""

from __future__ import annotations

import gc
import weakref
from types import CodeType, FunctionType, ModuleType

from torch import Tensor

MOST_OBJECTS = 200_000  # beyond this, everything counts as reached


class Reach:
    def __init__(self) -> None:
        self.any_call = False
        self._waiting: list[object] = []
        self._reached: dict[int, object] = {}

    def add_call(self, *objects: object) -> None:
        """Unseen code has run, with these objects in hand."""
        self.any_call = True
        self._waiting += objects

    def add_global(self, value: object) -> None:
        self._waiting.append(value)

    def __contains__(self, target: object) -> bool:
        if not self.any_call:
            return False
        while self._waiting and len(self._reached) < MOST_OBJECTS:
            value = self._waiting.pop()
            if id(value) not in self._reached:
                self._reached[id(value)] = value
                self._waiting += _references(value)
        return bool(self._waiting) or id(target) in self._reached


def _references(value: object) -> list[object]:
    kind = type(value)  # isinstance would run the user's __getattribute__
    if issubclass(kind, (type, ModuleType, CodeType, Tensor)):
        return []
    if kind is weakref.ref:
        return [value()]  # type: ignore[operator]
    if kind is FunctionType and isinstance(value, FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    return gc.get_referents(value)
