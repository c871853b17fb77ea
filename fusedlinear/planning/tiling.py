"""How a ChainStep covers each value's columns: by tiles that are held, or by a loop.

A wide value need not be whole at any time. If it comes from memory, or from a product whose operand is held,
a loop can make a few of its columns at a time and add them into the sums of the next product.

Where registers cannot hold both that operand and those sums, the loop collects the value instead. Either way
the loop is what lets Triton load the next weights during this product, and keeps the kernel short.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from fusedlinear.network.stages import Elementwise, Join, Linear, Reduce, Slice
from fusedlinear.planning.plans import SMALLEST_K, ChainStep, operand_bytes
from fusedlinear.planning.problem import Problem, power_of_two

NARROW = 32  # neighbouring runs from memory that are narrower than this share their tiles
# Registers of a thread.
MOST_SUMS = 128  # for the product that a loop feeds
MOST_IN_LOOP = 168  # for those sums and the operand of the product inside the loop
WARP_ROWS = 16  # of a tensor-core operand, which every warp that shares those rows holds in full


class Run(NamedTuple):
    """Adjacent columns of a value that are made in the same way."""

    start: int
    stop: int
    origins: frozenset[int] = frozenset()  # the products that any of its columns can be computed from anew
    is_held: bool = False  # it exists only as tiles in registers
    is_gathered: bool = False  # its columns are not adjacent where they come from

    @property
    def width(self) -> int:
        return self.stop - self.start


class Tile(NamedTuple):
    start: int
    stop: int
    size: int  # with its padding


class Cover(NamedTuple):
    """The columns of a value, as one stage takes them."""

    tiles: list[Tile]
    loops: list[Run]  # a loop makes these, and uses each iteration's columns at once
    collected: list[Run]  # a loop makes these, and leaves them among the tiles

    @property
    def held(self) -> int:
        """The padded columns that are in registers together."""
        return sum(tile.size for tile in self.tiles)


def operand_registers(problem: Problem, step: ChainStep) -> float:
    """The registers of a thread that one column of a product's left operand takes."""
    return operand_bytes(step.arithmetic, problem.dtype) / 4 * max(step.rows / step.warps, WARP_ROWS) / 32


def tiles_of(start: int, stop: int, step: ChainStep, least: int = SMALLEST_K) -> list[Tile]:
    """Sizes are powers of two, and a large one is halved if that saves much padding."""
    tiles = []
    while start < stop:
        size = min(power_of_two(stop - start), step.chunk)
        if size > 64 and size - (stop - start) >= 32:
            size //= 2
        if step.arithmetic not in ("scalar", "vector"):
            size = max(size, least)
        tiles.append(Tile(start, min(start + size, stop), size))
        start += size
    return tiles


def _overlaid(width: int, operands: list[list[Run]]) -> list[Run]:
    """The runs of an elementwise result: it changes wherever an operand does."""
    edges = sorted({0, width, *(run.start for runs in operands for run in runs)})
    result = []
    for start, stop in pairwise(edges):
        parts = [run for runs in operands for run in runs if run.start <= start < run.stop]
        origins = frozenset().union(*(run.origins for run in parts))
        held, gathered = any(run.is_held for run in parts), any(run.is_gathered for run in parts)
        result.append(Run(start, stop, origins, held, gathered))
    return result


class Tiling:
    def __init__(self, problem: Problem, step: ChainStep) -> None:
        self._problem, self._step = problem, step
        self._held: set[int] = set()  # products whose result is held although no loop feeds them
        # A product that is both held and made inside a loop would be computed twice: hold it, and retry.
        while conflicts := self._lay_out():
            self._held.add(min(conflicts))

    @property
    def has_loops(self) -> bool:
        return any(cover.loops or cover.collected for cover in (*self.reads.values(), *self.outputs.values()))

    def is_streamed(self, value: int) -> bool:
        """Whether `value` exists only a few columns at a time."""
        return all(not self.in_loops.isdisjoint(run.origins) for run in self._runs[value])

    def is_computed(self, value: int) -> bool:
        """Whether `value` follows from a product or a reduction, and so has tiles of its own."""
        return any(run.origins or run.is_held for run in self._runs[value])

    def _lay_out(self) -> set[int]:
        network, widths = self._problem.network, self._problem.widths
        self._runs = {at: [Run(0, widths[at])] for at in range(network.tensors)}
        self._in_tiles: set[int] = set()
        self.in_loops: set[int] = set()  # the products that are made inside a loop
        self.reads: dict[int, Cover] = {}  # by Linear or Reduce stage, of what it reads
        for value, stage in network.numbered():
            self._runs[value] = self._runs_of(value, stage.op, stage.reads)
        self.outputs = {value: self._cover(value, sums=0, least=8) for value in network.outputs}
        return self._in_tiles & self.in_loops

    def _runs_of(self, value: int, op: object, reads: tuple[int, ...]) -> list[Run]:
        widths, step = self._problem.widths, self._step
        width, first = widths[value], self._runs[reads[0]]
        if isinstance(op, Linear):
            cover = self.reads[value] = self._cover(reads[0], sums=width * step.rows / (32 * step.warps))
            is_held = bool(cover.loops) or value in self._held
            return [Run(0, width, frozenset() if is_held else frozenset({value}), is_held)]
        if isinstance(op, Reduce):
            self.reads[value] = self._cover(reads[0], sums=None)
            if width == 1:
                return [Run(0, 1, is_held=True)]
            return [run._replace(origins=frozenset(), is_held=True) for run in self._packed(first)]
        if isinstance(op, Elementwise):
            return _overlaid(width, [self._runs[at] for at in reads if widths[at] == width])
        if isinstance(op, Join):
            offsets = [sum(widths[at] for at in reads[:part]) for part in range(len(reads))]
            return [
                run._replace(start=offset + run.start, stop=offset + run.stop)
                for at, offset in zip(reads, offsets, strict=True)
                for run in self._runs[at]
            ]
        if isinstance(op, Slice) and op.step == 1:
            return [
                run._replace(start=max(run.start - op.start, 0), stop=min(run.stop - op.start, width))
                for run in first
                if run.start < op.stop and run.stop > op.start
            ]
        return [Run(0, width, is_gathered=True)]

    def _packed(self, runs: list[Run]) -> list[Run]:
        """A positional encoding is dozens of runs of three columns, which would each be padded to a tile."""
        packed: list[Run] = []
        is_open = False
        for run in runs:
            is_loose = run.width < NARROW and not (run.origins or run.is_held)
            if is_loose and is_open:
                packed[-1] = Run(packed[-1].start, run.stop, is_gathered=True)
            else:
                packed.append(run)
            is_open = is_loose
        return packed

    def _cover(self, value: int, sums: float | None, least: int = SMALLEST_K) -> Cover:
        """`sums` is the registers that the reader would need beside a loop, or None if it takes no loop."""
        cover, step = Cover([], [], []), self._step
        for run in self._packed(self._runs[value]):
            size = step.streamed
            can_loop = (
                sums is not None and size and run.width > 2 * size and not (run.is_held or run.is_gathered)
            )
            if can_loop and step.arithmetic == "scalar":  # here a loop only shortens the source
                if run.origins and sums:
                    cover.loops.append(run)
                    self.in_loops |= run.origins
                    continue
            elif can_loop and sums is not None:
                inner = sum(self.reads[origin].held for origin in run.origins)
                operand = 0 if step.arithmetic == "vector" else inner * operand_registers(self._problem, step)
                if sums <= MOST_SUMS and (not sums or sums + operand <= MOST_IN_LOOP):
                    cover.loops.append(run)
                    self.in_loops |= run.origins
                    continue
                if run.origins:
                    cover.collected.append(run)
                    cover.tiles.extend(
                        Tile(at, min(at + size, run.stop), size) for at in range(run.start, run.stop, size)
                    )
                    self.in_loops |= run.origins
                    continue
            cover.tiles.extend(tiles_of(run.start, run.stop, step, least))
            self._in_tiles |= run.origins
        return cover
