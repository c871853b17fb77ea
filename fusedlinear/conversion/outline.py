"""A call's arguments without their tensors: all that a trace may depend on. Dynamo can trace this file."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

Outline = tuple[tuple[Any, ...], dict[str, Any]]  # of the positional and the keyword arguments


def outline(value: Any, keep_integers: bool = True) -> Any:
    """`value` with each tensor, float and object replaced by its class. Flags and names stay."""
    cls = type(value)
    if cls is tuple or cls is list:
        return cls([outline(item, keep_integers) for item in value])
    if cls is dict:
        return {key: outline(item, keep_integers) for key, item in value.items()}
    if value is None or cls is bool or cls is str or (cls is int and keep_integers):
        return value
    return Tensor if isinstance(value, Tensor) else cls


def likely_calls(method: Callable[..., Any]) -> list[Outline]:
    """Guesses at how `method` is called: tensors for its required arguments, then for its optional ones."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    required = [p for p in parameters if p.default is p.empty]
    positional = [p for p in required if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    args = (Tensor,) * (len(positional) or any(p.kind == p.VAR_POSITIONAL for p in required))
    kwargs = {p.name: Tensor for p in required if p.kind == p.KEYWORD_ONLY}
    optional = {p.name: Tensor for p in parameters if p.default is None}
    return [(args, kwargs), (args, kwargs | optional)] if optional else [(args, kwargs)]
