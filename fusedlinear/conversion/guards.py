"""What a trace assumed, as the lines of Python that check it again at each call."""

from __future__ import annotations

from enum import Enum
from keyword import iskeyword
from typing import Any

import numpy as np
import torch

_SINGLETONS = (type(None), bool, type(...), Enum)
_IMMUTABLE = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.number,
    torch.dtype,
    torch.device,
    torch.memory_format,
)


def is_constant(value: object) -> bool:
    return issubclass(type(value), _SINGLETONS + _IMMUTABLE)


def dotted(source: str, name: str) -> str:
    return (
        f"{source}.{name}" if name.isidentifier() and not iskeyword(name) else f"getattr({source}, {name!r})"
    )


class Guards:
    """Reads and conditions in order. They hold no module and no tensor, so they serve replicas too."""

    def __init__(self) -> None:
        self.steps: dict[str, str | None] = {}  # expression: the variable it is read into, or None to test it
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """An expression for `value` itself."""
        if value is None or type(value) in (bool, int, str) or (type(value) is float and np.isfinite(value)):
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def read(self, expression: str) -> str:
        """The variable that holds `expression` from the start of the call."""
        if expression.isidentifier():
            return expression
        return self.steps.setdefault(expression, f"v{len(self.steps)}") or ""

    def require(self, condition: str) -> None:
        self.steps.setdefault(condition, None)

    def require_type(self, expression: str, value: object) -> None:
        self.require(f"type({expression}) is {self.name(type(value))}")

    def require_same(self, expression: str, value: object) -> None:
        self.require(f"{expression} is {self.name(value)}")

    def require_equal(self, expression: str, value: object) -> None:
        if isinstance(value, _SINGLETONS):
            self.require_same(expression, value)
            return
        variable = self.read(expression)
        self.require_type(variable, value)
        self.require(f"{variable} == {self.name(value)}" if value == value else f"{variable} != {variable}")

    def lines(self, failure: str) -> list[str]:
        """Statements that do the reads, and run `failure` unless all still holds."""
        steps = [f"{to} = {step}" if to else f"if not ({step}): {failure}" for step, to in self.steps.items()]
        return [
            "try:",
            *(f"    {step}" for step in steps),
            f"except (AttributeError, LookupError): {failure}",
        ]
