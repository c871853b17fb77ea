"""Stages that move columns about. In a kernel they cost nothing: they change which columns are asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusedlinear.network.stages.base import Op, TorchForm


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
    """Each column of its first read times each of its second, flattened: the angles of a positional encoding."""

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
