"""The tensors and numbers inside whatever a model takes or returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedlinear.measuring.checking import sampled

CHECKED_ELEMENTS = 2**20  # of each tensor


def leaves(value: object) -> Iterator[Any]:
    """What `value` holds at any depth, in containers and in the attributes of objects."""
    waiting, opened = [value], {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, (Tensor, np.ndarray, np.generic, int, float, torch.Generator)):
            yield value
        elif id(value) not in opened and not isinstance(value, (type, ModuleType, FunctionType, MethodType)):
            opened[id(value)] = value
            if isinstance(value, Mapping):
                waiting += value.values()
            elif isinstance(value, (list, tuple, deque)):
                waiting += value
            else:
                waiting += getattr(value, "__dict__", {}).values()
                waiting += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]


class Value(NamedTuple):
    shape: tuple[int, ...]
    elements: Tensor  # a flat copy on the host: floats in their own dtype, and anything else as int64

    def equals(self, other: Value) -> bool:
        a, b = self.elements, other.elements
        return self.shape == other.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _tensors(leaf: Any) -> list[Tensor]:
    if isinstance(leaf, (np.ndarray, np.generic, float)):
        array = np.array(leaf)
        return [torch.from_numpy(array)] if array.dtype.kind in "biufc" else []
    if isinstance(leaf, int):
        return [torch.tensor(leaf % 2**63)]
    if isinstance(leaf, Tensor):
        return list(leaf.unbind()) if leaf.is_nested else [leaf.to_dense()]
    return []


def values_in(holder: object) -> list[Value]:
    """A copy of each tensor, array and number in `holder`. Of a large one, a sample."""
    found = []
    for tensor in (each.detach() for leaf in leaves(holder) for each in _tensors(leaf)):
        elements = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
        elements = elements[sampled(len(elements), CHECKED_ELEMENTS).to(elements.device)].cpu()
        found.append(
            Value(tuple(tensor.shape), elements if elements.is_floating_point() else elements.long())
        )
    return found
