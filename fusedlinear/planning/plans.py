"""What the planner answers. A plan is a tuple of steps, each taking `depth` layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusedlinear.planning.problem import BYTES, Problem, cdiv, power_of_two

SMALLEST_K = 16  # of a tensor-core product
SMALLEST_N = 8

MOST_SCRATCH_BYTES = 256 * 10**6
# A pass starts at a multiple of this many outputs and makes more than this many, unless it makes them all.
# Every pass then has the alignment and the run-time width that its kernel was compiled for.
PASS_OUTPUTS = 256


def piece_count(arithmetic: str) -> int:
    return 3 if arithmetic == "split" else 1


def operand_dtype(arithmetic: str, dtype: str) -> str:
    return "bfloat16" if arithmetic == "split" else dtype


def operand_bytes(arithmetic: str, dtype: str) -> int:
    """The size of one element as it is multiplied, all of its pieces together."""
    return piece_count(arithmetic) * BYTES[operand_dtype(arithmetic, dtype)]


class Pass(NamedTuple):
    """The most of a layer that is computed from one filling of its scratch memory."""

    rows: int
    outputs: tuple[range, ...]  # the layer's outputs, in the parts that are made together


@dataclass(frozen=True)
class TorchStep:
    """torch's own GEMM and activation."""

    depth: int = 1

    def __str__(self) -> str:
        return "torch GEMM"


@dataclass(frozen=True)
class LayerStep:
    """One layer in tiles of m rows, n outputs and k inputs."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    arithmetic: str = "native"  # see fusedlinear_kernels.tiles
    tma: bool = False  # the persistent form
    staged: bool = False  # a launch before it turns x and the weights into aligned operands
    splits: int = 1  # programs that share out each tile's K; a launch after it adds their results
    depth: int = 1

    @property
    def launches(self) -> int:
        return 1 + self.staged + (self.splits > 1)

    def padded_inputs(self, problem: Problem) -> int:
        return cdiv(problem.layers[0].inputs, self.k) * self.k

    def staged_line_bytes(self, problem: Problem) -> int:
        """Of one row of x or of a weight."""
        if not self.staged:
            return 0
        return self.padded_inputs(problem) * operand_bytes(self.arithmetic, problem.dtype)

    def bytes_for(self, problem: Problem, rows: int, outputs: int) -> int:
        """The scratch memory that so many rows and outputs would take at once."""
        columns = outputs * len(problem.layers)
        partials = self.splits * rows * columns * max(4, BYTES[problem.dtype]) if self.splits > 1 else 0
        return (rows + columns) * self.staged_line_bytes(problem) + partials

    def largest_pass(self, problem: Problem) -> Pass:
        """Staged weights take up to half of the scratch memory, and whole tiles of rows take the rest."""
        n, width = problem.layers[0].outputs, problem.layers[0].outputs
        if self.bytes_for(problem, 0, n) > MOST_SCRATCH_BYTES // 2:
            # The last part also takes what is left over, up to PASS_OUTPUTS more.
            fitting = MOST_SCRATCH_BYTES // 2 // self.bytes_for(problem, 0, PASS_OUTPUTS)
            width = max(fitting - 1, 2) * PASS_OUTPUTS
        starts = range(0, max(n - PASS_OUTPUTS, 1), width)
        parts = tuple(map(range, starts, [*starts[1:], n]))
        widest = max(map(len, parts))
        weights = self.bytes_for(problem, 0, widest)
        tile = self.bytes_for(problem, self.m, widest) - weights
        tiles = (MOST_SCRATCH_BYTES - weights) // max(tile, 1)
        return Pass(max(tiles, 1) * self.m, parts)

    def scratch_bytes(self, problem: Problem) -> int:
        """The most that is held at once."""
        rows, parts = self.largest_pass(problem)
        return self.bytes_for(problem, min(rows, problem.rows), max(map(len, parts)))

    def passes(self, problem: Problem) -> int:
        if self.launches == 1:
            return 1
        rows, parts = self.largest_pass(problem)
        return cdiv(problem.rows, rows) * len(parts)

    def __str__(self) -> str:
        notes = [self.arithmetic] * (self.arithmetic != "native") + ["staged"] * self.staged
        notes += [f"split-K {self.splits}"] * (self.splits > 1)
        return " ".join(["tma" if self.tma else "tiled", f"{self.m}x{self.n}x{self.k}", *notes])


@dataclass(frozen=True)
class ChainStep:
    """`depth` layers in one launch, `rows` at a time, with the hidden state in chunks of `chunk` columns."""

    depth: int
    rows: int
    chunk: int
    warps: int
    arithmetic: str = "native"
    resident: bool = False  # the weights stay on chip
    streamed: bool = False  # the first layer's inputs go by in a loop
    stages: int = 1  # of that loop's pipeline

    def chunks(self, width: int, output: bool = False) -> tuple[int, ...]:
        """The padded chunks of a width. The chain's output is never summed over, so it may be narrower."""
        whole, rest = divmod(width, self.chunk)
        if self.arithmetic == "vector":  # its accumulator is as deep as a chunk, so all must be alike
            return (min(self.chunk, power_of_two(width)),) * cdiv(width, self.chunk)
        last = max(SMALLEST_N if output else SMALLEST_K, power_of_two(rest))
        return (self.chunk,) * whole + (last,) * (rest > 0)

    def __str__(self) -> str:
        notes = [self.arithmetic] * (self.arithmetic != "native")
        notes += ["resident"] * self.resident + ["streamed"] * self.streamed
        return " ".join([f"chain of {self.depth}, {self.rows} row{'s' * (self.rows > 1)} a tile", *notes])


Step: TypeAlias = TorchStep | LayerStep | ChainStep
Plan: TypeAlias = tuple[Step, ...]


@dataclass(frozen=True)
class BackwardPlan:
    """A chain's backward pass on chip. Each launch finds the gradients of the layers that it lists."""

    step: ChainStep
    launches: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        return f"backward on chip in {len(self.launches) + 1} launches"


def sections(problem: Problem, plan: Plan) -> list[tuple[Problem, Step, slice]]:
    """Each step with its own problem, and where its parameters lie."""
    result, start = [], 0
    for step in plan:
        stop = start + step.depth
        result.append((problem.section(start, stop), step, problem.spec.section(start, stop)[1]))
        start = stop
    return result


def describe(problem: Problem, plan: Plan) -> str:
    parts = []
    for section, step, _ in sections(problem, plan):
        extra = ""
        if isinstance(step, LayerStep) and step.launches > 1:
            passes = step.passes(section)
            launches = f"{step.launches} launches" + (
                f" in each of up to {passes} passes" if passes > 1 else ""
            )
            extra = f" ({launches}, up to {step.scratch_bytes(section) / 1e6:.3g} MB scratch)"
        parts.append(f"{step}{extra}")
    return "; ".join(parts)
