"""What the planner answers. A plan cuts a network into sections, and says by which step each is computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusedlinear.network.graph import Part
from fusedlinear.planning.problem import BYTES, Problem, cdiv

SMALLEST_K = 16  # of a tensor-core product

# Each addition to an accumulator rounds at the size of the whole sum, so a long sum is made in RUNS runs.
RUNS = 16
LONGEST_SPLIT_SUM = 2048  # terms in one run; the accumulator takes them 32 or more at a time
LONGEST_PLAIN_SUM = 256  # here it takes them one by one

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


def steps_in_run(terms: int, step_terms: int, dtype: str, arithmetic: str) -> int:
    """After how many steps a long sum starts a fresh accumulator, or 0 if one is accurate enough.

    Coarser types lose more in their own rounding, and "vector" keeps many short sums side by side.
    """
    if arithmetic == "split":
        is_long = terms > LONGEST_SPLIT_SUM
    else:
        is_long = arithmetic == "native" and BYTES[dtype] > 2 and terms > LONGEST_PLAIN_SUM
    return cdiv(terms, step_terms * RUNS) if is_long else 0


class Pass(NamedTuple):
    """The most of a layer that is computed from one filling of its scratch memory."""

    rows: int
    outputs: tuple[range, ...]  # the layer's outputs, in the parts that are made together


@dataclass(frozen=True)
class TorchStep:
    """torch's own operations."""

    def __str__(self) -> str:
        return "torch GEMM"


@dataclass(frozen=True)
class LayerStep:
    """One layer, plain or gated, with elementwise stages around it. A tile: m rows, n outputs, k inputs."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    arithmetic: str = "native"  # see fusedlinear_kernels.tiles
    tma: bool = False  # the persistent form
    staged: bool = False  # a launch before it turns x and the weights into aligned operands
    splits: int = 1  # programs that share out each tile's K; a launch after it adds their results

    @property
    def launches(self) -> int:
        return 1 + self.staged + (self.splits > 1)

    def padded_inputs(self, problem: Problem) -> int:
        return cdiv(problem.products[0].inputs, self.k) * self.k

    def staged_line_bytes(self, problem: Problem) -> int:
        """Of one row of x or of a weight."""
        if not self.staged:
            return 0
        return self.padded_inputs(problem) * operand_bytes(self.arithmetic, problem.dtype)

    def bytes_for(self, problem: Problem, rows: int, outputs: int) -> int:
        """The scratch memory that so many rows and outputs would take at once."""
        columns = outputs * len(problem.products)
        partials = self.splits * rows * columns * max(4, BYTES[problem.dtype]) if self.splits > 1 else 0
        return (rows + columns) * self.staged_line_bytes(problem) + partials

    def largest_pass(self, problem: Problem) -> Pass:
        """Staged weights take up to half of the scratch memory, and whole tiles of rows take the rest."""
        n = width = problem.products[0].outputs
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
        notes = [self.arithmetic] if self.arithmetic != "native" else []
        if self.staged:
            notes.append("staged")
        if self.splits > 1:
            notes.append(f"split-K {self.splits}")
        return " ".join(["tma" if self.tma else "tiled", f"{self.m}x{self.n}x{self.k}", *notes])


@dataclass(frozen=True)
class ChainStep:
    """Any stages in one launch: a tile of `rows` passes through them all without leaving the chip."""

    rows: int
    chunk: int  # the widest tile of a value that is held in registers
    warps: int
    arithmetic: str = "native"
    resident: bool = False  # the weights stay on chip, and a program walks over many tiles
    # If not 0, a wide value is never held whole: a loop makes and uses this many columns at a time.
    streamed: int = 0
    stages: int = 1  # of that loop's pipeline

    def __str__(self) -> str:
        notes = [self.arithmetic] if self.arithmetic != "native" else []
        notes += [word for word, flag in (("resident", self.resident), ("streamed", self.streamed)) if flag]
        return " ".join([f"{self.rows} row{'s' if self.rows > 1 else ''} a tile", *notes])


Step: TypeAlias = TorchStep | LayerStep | ChainStep


class Launch(NamedTuple):
    values: tuple[int, ...]  # the stages of its section, in order
    outputs: tuple[int, ...]  # those that the caller or a later launch needs
    step: Step

    def part(self, problem: Problem) -> Part:
        return problem.network.part(self.values, self.outputs)

    def section(self, problem: Problem) -> Problem:
        return problem.section(self.part(problem), self.values)


Plan: TypeAlias = tuple[Launch, ...]


def whole(problem: Problem, step: Step) -> Plan:
    """The plan that computes all of the network by one step."""
    return (Launch(tuple(value for value, _ in problem.network.numbered()), problem.network.outputs, step),)


@dataclass(frozen=True)
class BackwardPlan:
    """A chain's backward pass on chip. Each launch finds the gradients of the layers that it lists."""

    rows: int
    warps: int
    launches: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        return f"backward on chip in {len(self.launches) + 1} launches"


def describe_step(problem: Problem, step: Step) -> str:
    if isinstance(step, ChainStep):
        return f"chain of {len(problem.products)}, {step}" if problem.products else f"rowwise, {step}"
    if isinstance(step, TorchStep):
        return str(step) if problem.products else "torch ops"
    if step.launches == 1:
        return str(step)
    passes = step.passes(problem)
    launches = f"{step.launches} launches" + (f" in each of up to {passes} passes" if passes > 1 else "")
    return f"{step} ({launches}, up to {step.scratch_bytes(problem) / 1e6:.3g} MB scratch)"


def describe(problem: Problem, plan: Plan) -> str:
    return "; ".join(describe_step(launch.section(problem), launch.step) for launch in plan)
