"""What a spelling takes and gives. Each kind of stage lists, in its own file, the torch calls that mean it.

A spelling has the signature of torch's function, after a first argument that describes the call's result.
Tensors arrive as operands. It returns None for a call that its kind of stage would not compute exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch

from fusedlinear.network.stages.base import PARAM, READ, Argument, Op

# A size that may change from call to call is the text of its formula, so that comparing it assumes nothing.
Shape: TypeAlias = tuple[Any, ...]


class View(NamedTuple):
    """A Tensor method that gives a tensor the layout that a stage has for it."""

    method: str
    args: tuple[int, ...] = ()

    def shape(self, before: Shape) -> Shape:
        sizes = list(before)
        if self.method == "unsqueeze":
            sizes.insert(len(sizes) + 1 + self.args[0], 1)
        elif self.method == "squeeze":
            del sizes[self.args[0]]
        elif self.method == "transpose":
            sizes[-2:] = sizes[-1], sizes[-2]
        elif self == FOLDED:
            sizes[-2:] = [sizes[-2] * sizes[-1]]
        else:
            del sizes[:-1]
        return tuple(sizes)


TRANSPOSED = View("transpose", (-1, -2))
COLUMN = View("unsqueeze", (-1,))  # one number for each row becomes one feature
FOLDED = View("flatten", (-2,))  # two axes of features become one
VECTOR = View("flatten")  # of a bias whose other sizes are all 1


@dataclass(frozen=True)
class Operand:
    """A tensor of the user's code, perhaps seen through a view."""

    source: Hashable
    shape: Shape  # after the view
    dtype: torch.dtype
    device: torch.device | None = None
    is_weight: bool = False  # a parameter or a buffer, or computed from those alone
    is_number: bool = False  # a Python float that changes from call to call
    view: View | None = None
    held: View | None = None  # the view under which a stage computes it, if one does

    @property
    def rank(self) -> int:
        return len(self.shape)

    def viewed(self, view: View | None) -> Operand:
        return self if view is None else replace(self, shape=view.shape(self.shape), view=view)

    def axis(self, dim: object) -> int | None:
        """torch's `dim` counted from the end, if it names one axis."""
        if isinstance(dim, (tuple, list)) and len(dim) == 1:
            dim = dim[0]
        if type(dim) is not int or not -self.rank <= dim < self.rank:
            return None
        return dim % self.rank - self.rank


@dataclass(frozen=True)
class Term:
    """The stages that compute one tensor of the user's code."""

    op: Op | None  # None where the result is the one read, perhaps with its rows in another shape
    reads: tuple[Operand | Term, ...]
    params: tuple[Operand, ...] = ()
    axis: int | None = None  # along which it needs the features, if it matters
    view: View | None = None  # from the user's tensor to the stage's result

    def walk(self) -> Iterator[Term]:
        """The terms inside this one, then itself."""
        for read in self.reads:
            if isinstance(read, Term):
                yield from read.walk()
        yield self

    def operands(self) -> list[Operand]:
        """What it reads, its parameters aside."""
        return [read for term in self.walk() for read in term.reads if isinstance(read, Operand)]


Spelling: TypeAlias = Callable[..., "Term | list[Term] | None"]  # a list for a call that returns a tuple


def is_number(value: object) -> TypeGuard[float]:
    """Whether a stage can hold `value`. Not -0.0: that stage would equal the one with 0.0."""
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        return False
    return value != 0 or math.copysign(1, value) > 0


def is_tensor(value: object) -> TypeGuard[Operand]:
    return isinstance(value, Operand) and not value.is_number


def with_params(
    kind: Callable[[str, tuple[Argument, ...]], Op],
    name: str,
    x: Operand,
    params: tuple[Operand | None, ...],
    numbers: tuple[object, ...],
    axis: int | None,
) -> Term | None:
    """The function `name` of x, of parameters that may be absent, and of numbers."""
    if not all(map(is_number, numbers)):
        return None
    arguments: Any = (READ, *(None if each is None else PARAM for each in params), *numbers)
    return Term(kind(name, arguments), (x,), tuple(each for each in params if each is not None), axis)
