"""Triton source under construction, and the arguments that it comes to need."""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import triton
from torch import Tensor

from fusedlinear.planning.problem import Layout, Problem
from fusedlinear.runtime.triton.driver import as_given
from fusedlinear_kernels import vocabulary

INDENT = "    "
_DEFINING = threading.Lock()


def indented(lines: Sequence[str]) -> list[str]:
    return [INDENT + line for line in lines]


def compiled(source: str, name: str) -> Any:
    """The function `name` that `source` defines. Equal source is one function, and so compiles once."""
    with _DEFINING:  # a cache alone lets two threads each make their own
        return _defined(source, name)


@functools.cache
def _defined(source: str, name: str) -> Any:
    filename = f"<fusedlinear_kernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)  # Triton reads it back
    namespace = vars(vocabulary) | {"triton": triton}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


class Arguments:
    """Hands out the source for a tensor, a stride or a number, and remembers what a launch must pass for it.

    Whatever may change between calls that are otherwise alike is passed, so that it causes no compile.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.tensors: list[int] = []
        self.strides: list[int] = []
        self.numbers: list[float] = []
        self._passed_numbers: dict[int, int] = {}  # by place in `numbers`, the tensor that holds it
        self._sources: dict[object, str] = {}

    def _slot(self, key: object, name: str, values: list[Any], value: object) -> str:
        if key not in self._sources:
            self._sources[key] = f"{name}[{len(values)}]"
            values.append(value)
        return self._sources[key]

    def _stride(self, key: object, stride: int, is_fixed: bool) -> str:
        return str(stride) if is_fixed or stride <= 1 else self._slot(key, "strides", self.strides, stride)

    def matrix(
        self, base: str, layout: Layout, fixed: bool, fixed_groups: bool = False
    ) -> tuple[str, str, str]:
        """The address of this program's group, and the strides between rows and between columns."""
        if layout.group_stride:
            base += f" + group * {self._stride((base, 'group'), layout.group_stride, fixed_groups)}"
        down, across = (
            self._stride((base, axis), stride, fixed) for axis, stride in enumerate(layout.strides)
        )
        return base, down, across

    def tensor(self, at: int, widest_fixed: float = math.inf) -> tuple[str, str, str]:
        """As `matrix`. Strides that cannot follow the batch size are compiled in, which allows wide loads."""
        layout, width = self._problem.layouts[at], self._problem.widths[at]
        is_weight = any(at == each.weight for each in self._problem.products)
        is_parameter = is_weight or (at >= self._problem.network.inputs and self._problem.shape is None)
        fixed = (is_parameter or layout.strides == (width, 1)) and width <= widest_fixed
        return self.matrix(self._slot(("tensor", at), "tensors", self.tensors, at), layout, fixed, is_weight)

    def number(self, key: object, value: float) -> str:
        """Triton passes a float in 32 bits, and often rounds a literal so, which float64 has to avoid."""
        if self._problem.dtype == "float64":
            return f'tl.full((1, 1), float("{float(value)!r}"), tl.float64)'
        if not math.isfinite(value):
            return f'float("{value}")'
        if value in (0, 1, -1):
            return f"({float(value)!r})"
        return self._slot(key, "numbers", self.numbers, float(value))

    def passed_number(self, at: int) -> str:
        """For a tensor with no axes that lives on the host."""
        if ("number", at) not in self._sources:
            self._passed_numbers[len(self.numbers)] = at
        return self._slot(("number", at), "numbers", self.numbers, 0.0)

    def caller(self) -> Callable[..., tuple[Any, ...]]:
        """For the finished source: from a call's tensors to (tensors, strides, numbers), as it reads them."""
        used, strides, fixed = tuple(self.tensors), tuple(self.strides), tuple(self.numbers)
        # Given one index, itemgetter would return the tensor itself and not a sequence.
        first = min(used, default=0)
        pick = itemgetter(*used) if len(used) > 1 else itemgetter(slice(first, first + len(used)))
        numbers_for = self._numbers_for if self._passed_numbers else None

        def call(tensors: Sequence[Tensor], pointer: Callable[[Tensor], Any] = as_given) -> tuple[Any, ...]:
            return (*map(pointer, pick(tensors)),), strides, numbers_for(tensors) if numbers_for else fixed

        return call

    def _numbers_for(self, tensors: Sequence[Tensor]) -> tuple[float, ...]:
        passed = self._passed_numbers
        return tuple(
            [float(tensors[passed[at]]) if at in passed else each for at, each in enumerate(self.numbers)]
        )
