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


def likely_calls(forward: Callable[..., Any]) -> list[Outline]:
    """Guesses at how `forward` is called: tensors for its required arguments, then for its optional ones."""
    _, *parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    calls: list[Outline] = []
    for defaults in ([inspect.Parameter.empty], [inspect.Parameter.empty, None]):
        given = [p for p in parameters if any(p.default is default for default in defaults)]
        args = tuple(Tensor for p in given if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL))
        named = [p.name for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if any(p.kind == p.VAR_POSITIONAL for p in given) and named:
            args, named = (Tensor,) * len(named), []
        call = args, dict.fromkeys(named, Tensor)
        if call not in calls:
            calls.append(call)
    return calls
