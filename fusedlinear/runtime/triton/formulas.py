"""Writes the source that computes any columns of any value, for the stages that treat each column by itself.

A tile's lanes may come from different values. Joins and slices only change what a lane asks for, and lanes
that apply the same function share one application, so a positional encoding is one sine and one cosine.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

from fusedlinear.network.stages import PARAM, READ, Elementwise, Join, Linear, Outer, Reduce, Slice
from fusedlinear.planning.problem import BYTES, Problem
from fusedlinear.runtime.triton.source import Arguments


class Column(NamedTuple):
    value: int
    index: int  # type: ignore[assignment]


Lanes: TypeAlias = tuple[Column | None, ...]  # None is padding


@dataclass(eq=False)
class Loop:
    """A loop of the generated source over tiles of columns. Its lanes name the first iteration's columns."""

    span: Callable[[int], str]  # from the loop's first column to source for the current iteration's span
    is_ragged: bool  # the last iteration has padding
    body: list[str] = field(default_factory=list)


class Tile(NamedTuple):
    """A variable of the source. It may be one row high or one column wide, and then broadcasts."""

    name: str
    is_wide: bool = True  # in the accumulator's type
    has_zero_padding: bool = False

    @property
    def wide(self) -> str:
        return self.name if self.is_wide else f"widen({self.name})"


def adjacent(value: int, start: int, stop: int, size: int) -> Lanes:
    return (*[Column(value, index) for index in range(start, stop)], *[None] * (size - (stop - start)))


def indices_of(lanes: Lanes) -> list[int | None]:
    """Each lane's column index, or None for padding."""
    return [None if lane is None else lane.index for lane in lanes]


def lane_table(entries: Sequence[object]) -> str:
    """Source for a vector with these entries, each itself source. None takes its predecessor's."""
    runs: list[tuple[int, object]] = []
    for lane, entry in enumerate(entries):
        if entry is not None and (not runs or runs[-1][1] != entry):
            runs.append((lane, entry))
    source = str(runs[0][1])
    for lane, entry in runs[1:]:
        source = f"tl.where(tl.arange(0, {len(entries)}) < {lane}, {source}, {entry})"
    return source


class Formulas:
    """Subclasses say how a product or a row's statistics come about."""

    widest_fixed = float("inf")  # of a tensor whose strides may be compiled in

    def __init__(self, problem: Problem, arguments: Arguments) -> None:
        self.problem, self.network, self.arguments = problem, problem.network, arguments
        self.constants: list[str] = []  # lines that hold for all rows
        self.lines: list[object] = []  # lines of source, or loops that expand to lines
        self._numbers = count()
        self._known: dict[Hashable, str] = {}
        self._tiles: dict[tuple[Lanes, Loop | None], Tile] = {}

    def assign(self, lines: list, prefix: str, source: str) -> str:
        """The name of a variable that holds `source`. Equal source in the same place is assigned once."""
        key = id(lines), source
        if key not in self._known:
            self._known[key] = name = self.fresh(prefix)
            lines.append(f"{name} = {source}")
        return self._known[key]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"

    def place(self, loop: Loop | None) -> list:
        return self.lines if loop is None else loop.body

    def span(self, indices: Sequence[int | None], loop: Loop | None) -> str:
        """A span (see fusedlinear_kernels.tiles) of these columns."""
        size, taken = len(indices), [index for index in indices if index is not None]
        if loop is not None:
            return self.assign(loop.body, "across", loop.span(taken[0]))
        start, stop = taken[0], taken[0] + len(taken)
        if list(indices[: len(taken)]) == list(range(start, stop)):
            return self.assign(
                self.constants, "across", f"columns({start}, {size}, {stop}, {len(taken) == size})"
            )
        shifts = lane_table([None if index is None else index - lane for lane, index in enumerate(indices)])
        inside = self.mask([index is not None for index in indices])
        return self.assign(self.constants, "across", f"gathered(tl.arange(0, {size}) + {shifts}, {inside})")

    def mask(self, flags: Sequence[bool]) -> str:
        """A vector of truth values, from their bits."""
        words = [
            sum(flag << bit for bit, flag in enumerate(flags[at : at + 16]))
            for at in range(0, len(flags), 16)
        ]
        table = lane_table([words[lane // 16] for lane in range(len(flags))])
        return self.assign(self.constants, "mask", f"lane_bits({table}, {len(flags)})")

    def resolved(self, column: Column) -> Column:
        """The column that this one is a mere copy of."""
        while (stage := self.network.stage(column.value)) and isinstance(stage.op, (Join, Slice)):
            ((read, index),) = stage.op.sources(column.index, [self.problem.widths[at] for at in stage.reads])
            column = Column(stage.reads[read], index)
        return column

    def tile(self, lanes: Lanes, loop: Loop | None = None) -> Tile:
        lanes = tuple([lane and self.resolved(lane) for lane in lanes])
        if (lanes, loop) not in self._tiles:
            self._tiles[lanes, loop] = self._mixed(lanes, loop)
        return self._tiles[lanes, loop]

    def _kind(self, value: int) -> Hashable:
        """Equal for values whose lanes can be computed together."""
        stage = self.network.stage(value)
        if stage is None or not isinstance(stage.op, Elementwise):
            return value
        markers = tuple(each if isinstance(each, str) or each is None else 0 for each in stage.op.arguments)
        return stage.op.on_device.formula, markers, self.problem.dtypes[value]

    def _mixed(self, lanes: Lanes, loop: Loop | None) -> Tile:
        kinds = [lane and (self._kind(lane.value),) for lane in lanes]
        first, *others = dict.fromkeys(filter(None, kinds))
        if not others:
            return self._uniform(lanes, loop)
        parts = {
            kind: self.tile(
                tuple(lane if own == kind else None for lane, own in zip(lanes, kinds, strict=True))
            )
            for kind in (first, *others)
        }
        source = parts[first].wide
        for kind in others:
            mask = self.mask([own == kind for own in kinds])
            source = f"tl.where({mask}[None, :], {parts[kind].wide}, {source})"
        return Tile(self.assign(self.lines, "joined", source))

    def _uniform(self, lanes: Lanes, loop: Loop | None) -> Tile:
        values = list(dict.fromkeys(lane.value for lane in lanes if lane))
        value, indices = values[0], indices_of(lanes)
        stage = self.network.stage(value)
        if stage is None:
            return self.load(value, indices, loop)
        if isinstance(stage.op, Linear):
            source = self.product(value, indices, loop)
        elif isinstance(stage.op, Outer):
            source = " * ".join(self._operand(lanes, loop, READ, at) for at in range(2))
        else:
            source = self.formula(values, lanes, loop)
        name = str(stage.op).split("(")[0].split()[0]
        if BYTES[self.problem.dtypes[value]] == 2 and self._outlives_a_product(value):
            # Rounded as torch rounds it, it takes half the registers.
            return Tile(
                self.assign(self.place(loop), name, f"cast({source}, tl.{self.problem.dtypes[value]})"),
                is_wide=False,
            )
        return Tile(self.assign(self.place(loop), name, source))

    def _outlives_a_product(self, value: int) -> bool:
        """Whether `value` is read again after a product that follows from it, as a residual is."""
        readers = self.network.readers[value]
        return len(self._reader_kinds(value)) > 1 and any(
            value in self.network.ancestors(each.read) and each.value <= max(readers, default=0)
            for each in self.problem.products
        )

    def _reader_kinds(self, value: int) -> list[type | None]:
        """The kind of each stage that reads `value`, and None if it is an output."""
        kinds = [type(self.network.producer(each).op) for each in self.network.readers[value]]
        return [*kinds, None] if value in self.network.outputs else [*kinds]

    def grade(self, lanes: Lanes) -> str:
        """How finely the result is stored; see fusedlinear_kernels.activations."""
        values = list(dict.fromkeys(lane.value for lane in lanes if lane))
        dtype = self.problem.dtypes[values[0]]
        if BYTES[dtype] != 2:
            return "FULL"
        is_hidden = all(kind is Linear for value in values for kind in self._reader_kinds(value))
        return "HIDDEN_BFLOAT16" if is_hidden and dtype == "bfloat16" else "HALF"

    def _needs_rounded_quotient(self, values: Sequence[int]) -> bool:
        """Triton's division may be two roundings off, which shows in a float32 output, or in floor(x / x)."""
        jumps = [
            value
            for value, (op, _, _) in self.network.numbered()
            if isinstance(op, Elementwise) and op.on_device.jumps
        ]
        fine = [value for value in self.network.outputs if self.problem.dtypes[value] == "float32"]
        is_seen = any(
            value in fine or any(value in self.network.ancestors(at) for at in jumps) for value in values
        )
        return is_seen and self.problem.dtype != "float64"

    def formula(self, values: Sequence[int], lanes: Lanes, loop: Loop | None) -> str:
        stages = {value: self.network.producer(value) for value in values}
        op: Elementwise | Reduce = stages[values[0]].op  # type: ignore[assignment]
        sources, taken = [], {READ: count(), PARAM: count()}
        for place, argument in enumerate(op.arguments):
            if isinstance(argument, str):
                is_needed = f"{{{place}}}" in op.on_device.formula
                at = next(taken[argument])
                sources.append(self._operand(lanes, loop, argument, at) if is_needed else "")
            elif argument is None:
                sources.append(self.arguments.number(None, op.on_device.absent[place]))
            else:
                numbers = {
                    value: self.arguments.number((value, place), stage.op.arguments[place])  # type: ignore[attr-defined]
                    for value, stage in stages.items()
                }
                table = lane_table([lane and numbers[lane.value] for lane in lanes])
                is_uniform = len(set(numbers.values())) == 1
                sources.append(
                    table if is_uniform else self.assign(self.constants, "numbers", f"{table}[None, :]")
                )
        if op.name == "div" and self._needs_rounded_quotient(values):
            return f"tl.div_rn({sources[0]}, {sources[1]})"
        if not isinstance(op, Reduce):
            return op.on_device.formula.format(*sources, grade=self.grade(lanes))
        statistics, width = self.statistics(values[0]), self.problem.widths[stages[values[0]].reads[0]]
        return op.on_device.formula.format(
            *sources, first=f"{statistics}[0]", second=f"{statistics}[1]", width=float(width)
        )

    def _operand(self, lanes: Lanes, loop: Loop | None, marker: str, at: int) -> str:
        """The `at`th read or parameter of each lane's stage."""
        widths = self.problem.widths

        def source(lane: Column) -> Column:
            op, reads, params = self.network.producer(lane.value)
            if marker == PARAM:
                return Column(params[at], lane.index if widths[params[at]] > 1 else 0)
            return Column(reads[at], op.sources(lane.index, [widths[each] for each in reads])[at][1])

        wanted = tuple([lane and source(lane) for lane in lanes])
        first, *others = filter(None, wanted)
        is_one_column = (
            all(other == first for other in others) if others else loop and widths[first.value] == 1
        )
        if is_one_column:  # it broadcasts
            return self.tile((first,)).wide
        return self.tile(wanted, loop).wide

    def load(self, tensor: int, indices: Sequence[int | None], loop: Loop | None) -> Tile:
        layout = self.problem.layouts[tensor]
        if not layout.strides:
            source = f"tl.full((1, 1), {self.arguments.passed_number(tensor)}, tl.float32)"
            return Tile(self.assign(self.constants, "number", source))
        base, down, across = self.arguments.tensor(tensor, self.widest_fixed)
        span = self.span(indices, loop)
        if layout.strides[0] == 0 and tensor >= self.network.inputs:
            name = self.assign(
                self.place(loop), "features", f"load_vector({base}, {span}, {across})[None, :]"
            )
        else:
            name = self.load_rows(f"load({base}, {{down}}, {span}, {down}, {across})", loop)
        if layout.dtype == "float64" and self.problem.dtype != "float64":
            # Such a tensor is 0-d, so torch does not promote the others to its dtype.
            name = self.assign(self.place(loop), "number", f"{name}.to(tl.float32)")
        return Tile(name, is_wide=layout.dtype in ("float32", "float64"), has_zero_padding=True)

    def load_rows(self, source: str, loop: Loop | None) -> str:
        """`source` has a place for the span of rows."""
        return self.assign(self.place(loop), "x", source.format(down="down"))

    def with_bias(self, value: int, sums: str, indices: Sequence[int | None], loop: Loop | None) -> str:
        _, *bias = self.network.producer(value).params
        if not bias:
            return sums
        tile, dtype = self.load(bias[0], indices, loop), self.problem.dtypes[value]
        is_cast = self.problem.layouts[bias[0]].dtype != dtype
        return f"{sums} + " + (f"widen(cast({tile.name}, tl.{dtype}))" if is_cast else tile.wide)

    def padded_with_zeros(self, lanes: Lanes, loop: Loop | None) -> str:
        """A tile that a product can take: an infinity in its padding times a zero weight would be NaN."""
        tile = self.tile(lanes, loop)
        if tile.has_zero_padding or (None not in lanes and not (loop and loop.is_ragged)):
            return tile.name
        span = self.span(indices_of(lanes), loop)
        return f"tl.where({span}[2][None, :], {tile.wide}, 0.0)"

    def product(self, value: int, indices: Sequence[int | None], loop: Loop | None) -> str:
        """Source for these columns of a Linear stage."""
        raise NotImplementedError

    def statistics(self, value: int) -> str:
        """The variable that holds a Reduce stage's two statistics."""
        raise NotImplementedError
