"""Writes the prologue and the epilogue that the single-layer kernels call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusedlinear.planning.problem import Problem
from fusedlinear.runtime.triton.arguments import FIXED_WIDTH
from fusedlinear.runtime.triton.formulas import Formulas, Loop, adjacent
from fusedlinear.runtime.triton.source import Arguments, compiled, indented

HEADER = """@triton.jit
def {name}(products, call, group, down, across):
    tensors, strides, numbers = call
"""


class _Function(Formulas):
    """A prologue or an epilogue. Its columns are the span `across`, which the kernel passes for each tile."""

    def __init__(self, problem: Problem, arguments: Arguments) -> None:
        super().__init__(problem, arguments)
        self.loop = Loop(lambda start: "across", is_ragged=True, body=self.lines)  # type: ignore[arg-type]

    def product(self, value: int, indices: Sequence[int | None], loop: Loop | None) -> str:
        branch = [each.value for each in self.problem.products].index(value)
        return self.with_bias(value, f"products[{branch}]", indices, loop)

    def finish(self, name: str, result: str) -> Any:
        lines = [*self.constants, *map(str, self.lines), f"return {result}"]
        return compiled(HEADER.format(name=name) + "\n".join(indented(lines)) + "\n", name)


def prologue(problem: Problem, arguments: Arguments, k: int) -> Any:
    """Gives a tile of the layer's input, `k` columns at a time, with zeros in its padding."""
    source, first = _Function(problem, arguments), problem.products[0]
    source.loop.is_ragged = first.inputs % k != 0
    tile = source.padded_with_zeros(adjacent(first.read, 0, 2, 2), source.loop)
    shape = "(down[1].shape[0], across[1].shape[0])"
    return source.finish("prologue", f"cast(tl.broadcast_to({tile}, {shape}), tl.{problem.dtype})")


def epilogue(problem: Problem, arguments: Arguments) -> Any:
    """Gives a tile of each output, from tiles of the finished products."""
    source = _Function(problem, arguments)
    source.widest_fixed = FIXED_WIDTH
    tiles = [source.tile(adjacent(value, 0, 2, 2), source.loop) for value in problem.network.outputs]
    return source.finish("epilogue", "".join(f"{tile.name}, " for tile in tiles))
