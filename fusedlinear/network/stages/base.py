"""What every kind of stage provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

# An argument of a torch function is a number, None, or a place for the stage's next read or next parameter.
READ, PARAM = "read", "param"
Argument: TypeAlias = float | str | None
TorchForm: TypeAlias = Callable[..., Tensor]


@dataclass(frozen=True)
class Op:
    """What a stage does. Its fields are numbers, text or tuples of them, so that it can be stored as JSON.

    A stage takes its reads, which are values with a width that broadcast over the rows, and then its
    parameters, which keep the layout that torch's modules give them.
    """

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        """The result's width, from the widths of the reads and the shapes of the parameters."""
        raise NotImplementedError

    def torch_form(self, axis: int) -> TorchForm:
        """A function of the reads and the parameters. Features lie along `axis`, counted from the end."""
        raise NotImplementedError

    def in_place_form(self) -> TorchForm | None:
        """As `torch_form`, but it may overwrite its first read."""
        return None

    @property
    def instructions(self) -> int:
        """For each element on a GPU, matrix products aside."""
        return 0

    @property
    def is_view(self) -> bool:
        """Whether torch's result shares memory with the first read."""
        return False

    def sources(self, column: int, widths: Sequence[int]) -> list[tuple[int, int]]:
        """(read, its column) for each element that a column of the result is computed from by itself."""
        return [(at, column if width > 1 else 0) for at, width in enumerate(widths)]


def bound(function: Callable[..., Tensor], arguments: Sequence[Argument]) -> TorchForm:
    """`function` as a function of the reads and then the parameters that `arguments` has places for."""
    places = [at for marker in (READ, PARAM) for at, each in enumerate(arguments) if each == marker]
    if places == list(range(len(places))):
        rest = tuple(arguments[len(places) :])
        return (lambda *tensors: function(*tensors, *rest)) if rest else function

    def call(*tensors: Tensor) -> Tensor:
        values: list[Any] = list(arguments)
        for place, tensor in zip(places, tensors, strict=True):
            values[place] = tensor
        return function(*values)

    return call
