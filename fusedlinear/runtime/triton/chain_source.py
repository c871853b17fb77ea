"""Writes the kernel of a ChainStep, in which a tile of rows passes through every stage on chip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusedlinear.network.stages.elementwise import ADD
from fusedlinear.planning.plans import SMALLEST_K, ChainStep, steps_in_run
from fusedlinear.planning.problem import Problem, Product, cdiv
from fusedlinear.planning.tiling import Run, Tiling
from fusedlinear.runtime.triton.formulas import Column, Formulas, Lanes, Loop, Tile, adjacent, indices_of
from fusedlinear.runtime.triton.source import Arguments, indented

HEADER = """@triton.jit(do_not_specialize=["rows", "programs"])
def chain(tensors, outputs, strides, numbers, rows: tl.int64, programs):
"""


@dataclass(eq=False)
class Stream(Loop):
    """A loop over the columns of one wide run. Every stage that takes that run adds its lines to it."""

    header: str = ""
    turn: str = ""
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    collected: list[str] = field(default_factory=list)  # the variables in which it leaves its tiles
    tiles_before: set[tuple[Lanes, Loop | None]] = field(default_factory=set)

    def lines(self) -> list[str]:
        return [*self.before, self.header, *indented(self.body), *self.after]


class ChainSource(Formulas):
    def __init__(self, problem: Problem, step: ChainStep) -> None:
        super().__init__(problem, Arguments(problem))
        self._step, self._tiling = step, Tiling(problem, step)
        self._products = {product.value: product for product in problem.products}
        self._dtype = f"tl.{problem.dtype}"
        self._streams: dict[tuple[Column, int], Stream] = {}
        # By a product and its columns, the tile that is to be added to them.
        self._residuals: dict[tuple[int | None, ...], tuple[Lanes, None]] = {}
        self._collected: dict[Lanes, str] = {}
        self._prefetched: dict[str, str] = {}  # by its source, each tile of rows that loads a turn ahead
        for at, value in enumerate(problem.network.outputs):
            self._store(at, value)

    def text(self) -> str:
        step = self._step
        start = ["first = tl.program_id(0)"]
        if self.problem.groups > 1:
            start = [
                "group = (tl.program_id(0) // programs).to(tl.int64)",
                "first = tl.program_id(0) % programs",
            ]
        tile = [
            line
            for each in self.lines
            for line in (each.lines() if isinstance(each, Stream) else [str(each)])
        ]
        down = f"span({{}}, {step.rows}, rows, False)"
        body = [f"down = {down.format('first')}", *tile]
        if step.resident:
            # The next tile loads while this one is computed. Done by hand, this serves odd widths too.
            loads = self._prefetched.items()
            body = [
                body[0],
                *(f"{name} = {source.format(down='down')}" for source, name in loads),
                f"for tile in range(first, tl.cdiv(rows, {step.rows}).to(tl.int32), programs):",
                *indented([
                    f"ahead = {down.format('tile + programs')}",
                    *(f"next_{name} = {source.format(down='ahead')}" for source, name in loads),
                    f"down = {down.format('tile')}",
                    *tile,
                    *(f"{name} = next_{name}" for _, name in loads),
                ]),
            ]  # fmt: skip
        return HEADER + "\n".join(indented([*start, *self.constants, *body])) + "\n"

    def load_rows(self, source: str, loop: Loop | None) -> str:
        if not self._step.resident:
            return super().load_rows(source, loop)
        if source not in self._prefetched:
            self._prefetched[source] = self.fresh("x")
        return self._prefetched[source]

    def _stream(self, value: int, run: Run) -> tuple[Stream, Lanes]:
        """The loop over a run, in which its tile has been made."""
        size = self._step.streamed
        lanes, key = (
            adjacent(value, run.start, run.start + size, size),
            (self.resolved(Column(value, run.start)), run.width),
        )
        if key not in self._streams:
            turn, is_whole = self.fresh("turn"), run.width % size == 0

            def span(start: int) -> str:
                return f"columns({start} + {turn} * {size}, {size}, {start + run.width}, {is_whole})"

            stream = Stream(
                span, not is_whole, header=f"for {turn} in range({cdiv(run.width, size)}):", turn=turn
            )
            self.tile(lanes, stream)  # what this needs from outside the loop comes before it
            self.lines.append(stream)
            stream.tiles_before = set(self._tiles)
            self._streams[key] = stream
        return self._streams[key], lanes

    def _collect(self, value: int, run: Run) -> None:
        """Make a run by a loop, and keep its tiles. Registers cannot be indexed, so each turn shifts them."""
        stream, lanes = self._stream(value, run)
        size = self._step.streamed
        if not stream.collected:
            stream.collected = names = [self.fresh("held") for _ in range(0, run.width, size)]
            shape = f"({self._step.rows}, {size})"
            made = f"cast(tl.broadcast_to({self.padded_with_zeros(lanes, stream)}, {shape}), {self._dtype})"
            stream.before += [f"{name} = tl.zeros({shape}, {self._dtype})" for name in names]
            stream.body += [
                f"{name} = {source}" for name, source in zip(names, [*names[1:], made], strict=True)
            ]
        for start, name in zip(range(run.start, run.stop, size), stream.collected, strict=True):
            self._collected[adjacent(value, start, min(start + size, run.stop), size)] = name

    def _store(self, at: int, value: int) -> None:
        layout = self.problem.result_layout(value)
        base, down, across = self.arguments.matrix(f"outputs[{at}]", layout, self.problem.shape is None)

        def store(lanes: Lanes, loop: Loop | None) -> None:
            tile, span = self.tile(lanes, loop), self.span(indices_of(lanes), loop)
            self.place(loop).append(f"store({base}, {tile.name}, down, {span}, {down}, {across})")

        cover = self._tiling.outputs[value]
        for tile in cover.tiles:
            store(adjacent(value, *tile), None)
        for run in cover.loops:
            stream, lanes = self._stream(value, run)
            store(lanes, stream)

    def statistics(self, value: int) -> str:
        stage = self.network.producer(value)
        tiles = [adjacent(stage.reads[0], *tile) for tile in self._tiling.reads[value].tiles]
        values = "".join(f"{self.tile(lanes).wide}, " for lanes in tiles)
        spans = "".join(f"{self.span(indices_of(lanes), None)}, " for lanes in tiles)
        function, width = stage.op.on_device.statistics, self.problem.widths[stage.reads[0]]  # type: ignore[attr-defined]
        return self.assign(self.lines, "statistics", f"{function}(({values}), ({spans}), {width})")

    def _row_operand(self, lanes: Lanes, loop: Loop | None) -> str:
        step = self._step
        tile = self._collected.get(lanes) if loop is None else None
        tile = tile or f"tl.broadcast_to({self.padded_with_zeros(lanes, loop)}, ({step.rows}, {len(lanes)}))"
        return self.assign(
            self.place(loop), "operand", f'operand({tile}, {self._dtype}, "{step.arithmetic}")'
        )

    def _weight(self, product: Product, inner: str, outer: str, loop: Loop | None) -> str:
        base, output_stride, input_stride = self.arguments.tensor(product.weight)
        tile = f"load({base}, {inner}, {outer}, {input_stride}, {output_stride})"
        lines = self.constants if self._step.resident else self.place(loop)
        return self.assign(lines, "weight", f'operand({tile}, {self._dtype}, "{self._step.arithmetic}")')

    def _zeros(self, outputs: int, inputs: int) -> str:
        return f'zeros({self._step.rows}, {outputs}, {inputs}, {self._dtype}, "{self._step.arithmetic}")'

    def product(self, value: int, indices: Sequence[int | None], loop: Loop | None) -> str:
        product, arithmetic = self._products[value], self._step.arithmetic
        if arithmetic == "scalar":
            return self._scalar_product(product, indices[0] or 0, loop)
        if len(indices) == 1 and arithmetic != "vector":  # tensor cores make no single column
            padded = adjacent(value, indices[0] or 0, (indices[0] or 0) + 1, SMALLEST_K)
            return f"first_column({self.tile(padded).wide})"

        cover, outer = self._tiling.reads[value], self.span(indices, loop)
        held = [adjacent(product.read, *tile) for tile in cover.tiles]
        for run in cover.collected:
            self._collect(product.read, run)
        # The "vector" accumulator is as deep as its operand is wide, so each width has its own.
        sums: dict[int, str] = {}
        for run in cover.loops:
            depth = self._step.streamed if arithmetic == "vector" else 0
            running = self._streamed_sums(product, run, outer, indices)
            sums[depth] = f"({sums[depth]} + {running})" if depth in sums else running
        for lanes in held:  # all of them first, so that the layer before this one is done with its registers
            if lanes not in self._collected:
                self.tile(lanes)
        for lanes in held:
            depth = len(lanes) if arithmetic == "vector" else 0
            operand = self._row_operand(lanes, None)
            weight = self._weight(product, self.span(indices_of(lanes), None), outer, loop)
            running = sums.get(depth) or self._zeros(len(indices), depth)
            sums[depth] = self.assign(
                self.place(loop), "sums", f'multiply_add({operand}, {weight}, {running}, "{arithmetic}")'
            )
        return self.with_bias(
            value, " + ".join(f'total({each}, "{arithmetic}")' for each in sums.values()), indices, loop
        )

    def _residual(self, product: Product, indices: Sequence[int | None], stream: Stream) -> str:
        """Source that starts a product's sums from the value that is added to them, if that is at hand.

        That value then needs no registers of its own while the loop runs.
        """
        key = (product.value, *indices)
        if self._residuals.get(key) not in stream.tiles_before:
            return ""
        return f" + {self.tile(*self._residuals.pop(key)).wide}"

    def formula(self, values: Sequence[int], lanes: Lanes, loop: Loop | None) -> str:
        network, value = self.network, values[0]
        op, reads, _ = network.producer(value)
        if op == ADD and len(values) == 1 and loop is None and self._step.arithmetic == "native":
            for read, other in (reads, reads[::-1]):
                is_only_added = network.sole_reader(read) == value and read != other
                is_as_wide = self.problem.widths[read] == self.problem.widths[other]
                if read in self._products and self._tiling.reads[read].loops and is_only_added and is_as_wide:
                    own, added = (
                        tuple([lane and Column(at, lane.index) for lane in lanes]) for at in (read, other)
                    )
                    key = (read, *indices_of(lanes))
                    self._residuals[key] = (added, None)
                    sums = self.tile(own)
                    if self._residuals.pop(key, None) is None:  # the product has taken it
                        del self._tiles[own, None]
                        return sums.wide
        return super().formula(values, lanes, loop)

    def _streamed_sums(self, product: Product, run: Run, outer: str, indices: Sequence[int | None]) -> str:
        step, name = self._step, self.fresh("sums")
        stream, lanes = self._stream(product.read, run)
        operand = self._row_operand(lanes, stream)
        weight = self._weight(product, self.span([run.start], stream), outer, stream)
        update = f'multiply_add({operand}, {weight}, {name}, "{step.arithmetic}")'
        source = self.resolved(Column(product.read, run.start)).value
        is_loaded = source < self.network.tensors and self.problem.layouts[source].dtype == self.problem.dtype
        if step.arithmetic == "tf32" or (step.arithmetic == "native" and not is_loaded):
            update = f"finished({update})"  # its left operand is in registers
        zeros = self._zeros(len(indices), step.streamed)
        stream.before.append(f"{name} = {zeros}{self._residual(product, indices, stream)}")
        stream.body.append(f"{name} = {update}")
        if turns := steps_in_run(run.width, step.streamed, self.problem.dtype, step.arithmetic):
            stream.before.append(f"earlier_{name} = {zeros}")
            stream.body += [
                f"if ({stream.turn} + 1) % {turns} == 0:",
                *indented([f"earlier_{name} += {name}", f"{name} = tl.zeros_like({name})"]),
            ]
            stream.after.append(f"{name} += earlier_{name}")
        return name

    def _scalar_product(self, product: Product, output: int, loop: Loop | None) -> str:
        """One output of a tiny layer, from tiles one column wide and weights that are plain numbers."""
        layout, base = self.problem.layouts[product.weight], self.arguments.tensor(product.weight)[0]
        row = f"({output} + {loop.turn})" if isinstance(loop, Stream) else output

        def term(tile: Tile, index: object) -> str:
            weight = f"tl.load({base} + ({row} * {layout.strides[0]} + {index} * {layout.strides[1]}))"
            if layout.dtype != self.problem.dtype:
                weight = f"cast({weight}, {self._dtype})"
            return f"{tile.wide} * " + (weight if self.problem.dtype == "float32" else f"widen({weight})")

        cover = self._tiling.reads[product.value]
        sums = self.with_bias(
            product.value, f"tl.full(({self._step.rows}, 1), -0.0, tl.float32)", [output], loop
        )
        for run in cover.loops:
            (stream, lanes), name = self._stream(product.read, run), self.fresh("sums")
            stream.before.append(f"{name} = tl.zeros(({self._step.rows}, 1), tl.float32)")
            stream.body.append(
                f"{name} += {term(self.tile(lanes, stream), f'({run.start} + {stream.turn})')}"
            )
            sums += f" + {name}"
        return " + ".join(
            [sums, *(term(self.tile(adjacent(product.read, *tile)), tile.start) for tile in cover.tiles)]
        )

    def grade(self, lanes: Lanes) -> str:
        """The coarsest sigmoid trades a special-function instruction for several ordinary ones.

        Both kinds limit a scalar network, so its odd columns take the finer formula to balance them.
        """
        grade = super().grade(lanes)
        is_odd = self._step.arithmetic == "scalar" and lanes[0] is not None and lanes[0].index % 2
        stage = lanes[0] and self.network.stage(lanes[0].value)
        return (
            "HALF"
            if grade == "HIDDEN_BFLOAT16" and is_odd and stage and str(stage.op) == "sigmoid"
            else grade
        )
