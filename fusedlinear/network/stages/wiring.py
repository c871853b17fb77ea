"""Stages that move columns about. In a kernel they cost nothing: they change which columns are asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from fusedlinear.network.stages.base import Op, TorchForm
from fusedlinear.network.stages.spelling import COLUMN, Operand, Spelling, Term, View, is_tensor


@dataclass(frozen=True)
class Join(Op):
    """Its reads side by side, as `torch.cat` along the features."""

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return sum(reads)

    def torch_form(self, axis: int) -> TorchForm:
        return lambda *parts: torch.cat(parts, axis)

    def sources(self, column: int, widths: Sequence[int]) -> list[tuple[int, int]]:
        part = 0
        while column >= widths[part]:
            column, part = column - widths[part], part + 1
        return [(part, column)]

    def __str__(self) -> str:
        return "cat"


@dataclass(frozen=True)
class Slice(Op):
    """The columns `range(start, stop, step)` of its read. None of the three is negative."""

    start: int
    stop: int
    step: int = 1

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return len(range(self.start, self.stop, self.step))

    def torch_form(self, axis: int) -> TorchForm:
        index = (..., slice(self.start, self.stop, self.step), *[slice(None)] * (-axis - 1))
        return lambda x: x[index]

    @property
    def is_view(self) -> bool:
        return True

    def sources(self, column: int, widths: Sequence[int]) -> list[tuple[int, int]]:
        return [(0, self.start + column * self.step)]

    def __str__(self) -> str:
        return "slice"


@dataclass(frozen=True)
class Outer(Op):
    """Each column of its first read times each of its second, flattened, as in a positional encoding."""

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return reads[0] * reads[1]

    def torch_form(self, axis: int) -> TorchForm:
        return lambda a, b: (a.unsqueeze(axis) * b.unsqueeze(axis - 1)).flatten(axis - 1, axis)

    @property
    def instructions(self) -> int:
        return 1

    def sources(self, column: int, widths: Sequence[int]) -> list[tuple[int, int]]:
        return list(enumerate(divmod(column, widths[1])))

    def __str__(self) -> str:
        return "outer product"


def same(result: Operand, input: Operand, *_: Any, **__: Any) -> Term | None:
    """For a call that hands back its input, or a copy of it."""
    is_same = (result.shape, result.dtype, result.device) == (input.shape, input.dtype, input.device)
    return Term(None, (input.viewed(input.held),), view=input.held) if is_same else None


def _dropout(result: Operand, input: Operand, p: Any = 0.5, training: Any = True) -> Term | None:
    return same(result, input) if training is False or p == 0 else None


def _reshape(result: Operand, input: Operand, *_: Any, **__: Any) -> Term | None:
    """One that leaves each row's features together, and in their order."""
    if result.dtype != input.dtype or result.shape == input.shape:
        return same(result, input)
    held = input.viewed(input.held)
    if held.shape == (*result.shape, 1):
        return Term(None, (held,), axis=-1, view=COLUMN)
    keeps_features = min(held.rank, result.rank) > 1 and held.shape[-1] == result.shape[-1]
    return Term(None, (held,), axis=-1) if keeps_features else None


def _cat(result: Operand, tensors: Any, dim: Any = 0) -> Term | None:
    axis = result.axis(dim)
    if axis is None or not all(is_tensor(part) and part.rank == result.rank for part in tensors):
        return None
    return Term(Join(), tuple(tensors), axis=axis)


def _stack(result: Operand, tensors: Any, dim: Any = 0) -> Term | None:
    return _cat(result, [part.viewed(COLUMN) for part in tensors], -1) if result.axis(dim) == -1 else None


def columns(x: Operand, dim: Any, index: Any) -> Term | None:
    """`x` indexed along one axis, by a slice or an integer."""
    axis = x.axis(dim)
    if axis is None or not isinstance(width := x.shape[axis], int):
        return None
    if type(index) is int:
        return Term(Slice(index % width, index % width + 1), (x,), axis=axis, view=View("unsqueeze", (axis,)))
    if not isinstance(index, slice):
        return None
    if not all(each is None or type(each) is int for each in (index.start, index.stop, index.step)):
        return None
    return Term(Slice(*index.indices(width)), (x,), axis=axis) if range(width)[index] else None


def _getitem(result: Operand, input: Operand, index: Any) -> Term | None:
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(each is None or each is ... or type(each) in (int, slice) for each in entries):
        return None
    taken = [at for at, each in enumerate(entries) if each not in (None, ..., slice(None))]
    if not taken:
        return _reshape(result, input)
    if len(taken) > 1 or None in entries:
        return None
    (at,) = taken
    return columns(input, at - len(entries) if ... in entries[:at] else at, entries[at])


def _narrow(result: Operand, input: Operand, dim: Any, start: Any, length: Any) -> Term | None:
    if type(start) is not int or type(length) is not int or not length:
        return None
    return columns(input, dim, slice(start, start + length or None))


def _pieces(results: Sequence[Operand], input: Operand, sizes: Any, dim: Any = 0) -> list[Term] | None:
    """Any cut into adjacent pieces: their sizes are read from the results."""
    axis = input.axis(dim)
    if axis is None or not all(isinstance(each.shape[axis], int) for each in results):
        return None
    bounds = accumulate((each.shape[axis] for each in results), initial=0)
    terms: Any = [columns(input, axis, slice(start, stop)) for start, stop in pairwise(bounds)]
    return terms if all(terms) else None


def _unbind(results: Sequence[Operand], input: Operand, dim: Any = 0) -> list[Term] | None:
    terms: Any = [columns(input, dim, at) for at in range(len(results))]
    return terms if all(terms) else None


RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(("identity", "contiguous", "clone", "pos", "positive"), same),
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_alpha_dropout"), _dropout),
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d"), _dropout),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "hstack": lambda result, tensors: _cat(result, tensors, min(1, result.rank - 1)),
    "column_stack": lambda result, tensors: _cat(result, tensors, 1),
    "stack": _stack,
    "getitem": _getitem,
    "select": lambda result, input, dim, index: columns(input, dim, index),
    "narrow": _narrow,
    **dict.fromkeys(("split", "split_with_sizes"), _pieces),
    "chunk": lambda results, input, chunks, dim=0: _pieces(results, input, chunks, dim),
    "unbind": _unbind,
}
