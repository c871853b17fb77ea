"""What the planner is told: a problem and the facts of a device. No tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fusedlinear.network.graph import Network, Part
from fusedlinear.network.stages import Elementwise, Linear

BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "bool": 1}
ALIGNMENT = 16  # bytes in the widest load, and what TMA asks of addresses and strides


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is `n` or more."""
    return 1 << max(n - 1, 0).bit_length()


class Device(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use


H100 = Device("H100", 90, 132, 232448)


class Layout(NamedTuple):
    """How a matrix lies in memory. A vector is a matrix whose rows are 0 apart."""

    dtype: str
    strides: tuple[int, ...]  # between rows and between columns; none for a number that is passed by value
    aligned: bool = True  # its first element is on an ALIGNMENT boundary
    group_stride: int = 0

    def lines_aligned(self, along: int) -> bool:
        """Whether a matrix is contiguous along one axis, with every such line aligned."""
        step = self.strides[1 - along] * BYTES[self.dtype]
        return self.aligned and self.strides[along] == 1 and step > 0 and step % ALIGNMENT == 0


class Product(NamedTuple):
    """A Linear stage."""

    value: int
    read: int
    weight: int
    bias: int | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Problem:
    """A network on tensors of given sizes.

    Its rows come in `groups`, and each tensor steps by one stride through a group and by another from one to
    the next. The members of an ensemble are groups, and so are the images of a channels-first batch.
    """

    network: Network
    rows: int  # in a group; with no `shape`, rounded up to a power of two so that nearby batches share a plan
    layouts: tuple[Layout, ...]  # of the tensors
    widths: tuple[int, ...]  # of all values
    dtypes: tuple[str, ...]  # of all values, as torch would give them, under autocast or not
    tf32: bool = False  # the user has allowed TF32
    groups: int = 1
    order: tuple[str, ...] = ("groups", "rows", "features")  # of an output's axes in memory, outermost first
    shape: tuple[int, ...] | None = None  # of an output of width 1, unless the rows are plain and may vary

    @cached_property
    def products(self) -> list[Product]:
        return [
            Product(value, reads[0], params[0], (*params, None)[1], self.widths[reads[0]], self.widths[value])
            for value, (op, reads, params) in self.network.numbered()
            if isinstance(op, Linear)
        ]

    @cached_property
    def dtype(self) -> str:
        """What the products are computed in; with none, the dtype of the first output."""
        linears = (value for value, stage in self.network.numbered() if isinstance(stage.op, Linear))
        return self.dtypes[next(linears, self.network.outputs[0])]

    @property
    def arithmetic(self) -> str:
        """How tensor cores would multiply. See fusedlinear_kernels.tiles."""
        if self.dtype != "float32":
            return "native"
        return "tf32" if self.tf32 else "split"

    @cached_property
    def is_one_layer(self) -> bool:
        """Whether this is one layer, plain or gated, with only elementwise stages before and after it."""
        network, products = self.network, self.products
        if not 1 <= len(products) <= 2 or len({(each.read, each.outputs) for each in products}) > 1:
            return False
        before = network.ancestors(products[0].read)
        return all(isinstance(stage.op, (Linear, Elementwise)) for stage in network.stages) and all(
            self.widths[at] == products[0].outputs and at not in before for at in network.outputs
        )

    @property
    def has_prologue(self) -> bool:
        """Whether the first product reads a stage's result."""
        return self.products[0].read >= self.network.tensors

    def is_number(self, value: int) -> bool:
        """Whether `value` is a tensor that a launch takes by value."""
        return value < self.network.tensors and not self.layouts[value].strides

    def result_layout(self, value: int) -> Layout:
        """Of a stage's result once it is written to memory."""
        sizes = {"groups": self.groups, "rows": self.rows, "features": self.widths[value]}
        strides, step = {}, 1
        for axis in reversed(self.order):
            strides[axis], step = step, step * sizes[axis]
        group_stride = strides["groups"] if self.groups > 1 else 0
        return Layout(self.dtypes[value], (strides["rows"], strides["features"]), True, group_stride)

    def section(self, part: Part, values: Sequence[int]) -> Problem:
        """The problem of `part`, which computes `values` in their order."""
        tensors = self.network.tensors
        layouts = [self.layouts[at] if at < tensors else self.result_layout(at) for at in part.tensors]
        taken = (*part.tensors, *values)
        return replace(
            self,
            network=part.network,
            layouts=tuple(layouts),
            widths=tuple(self.widths[at] for at in taken),
            dtypes=tuple(self.dtypes[at] for at in taken),
        )

    @property
    def casts(self) -> list[int]:
        """The plain matrices that only products read, and that autocast gives another dtype."""
        operands = dict.fromkeys(at for each in self.products for at in (each.read, each.weight))
        return [at for at in operands if self._may_be_cast(at) and self.layouts[at].dtype != self.dtype]

    def _may_be_cast(self, value: int) -> bool:
        stages = map(self.network.stage, self.network.readers[value])
        only_multiplied = all(stage and isinstance(stage.op, Linear) for stage in stages)
        return value < self.network.tensors and self.shape is None and only_multiplied

    def after_cast(self) -> Problem:
        """The problem once each of `casts` has been copied to a dense tensor."""
        layouts, dtypes = list(self.layouts), list(self.dtypes)
        for at in self.casts:
            layouts[at], dtypes[at] = Layout(self.dtype, (self.widths[at], 1)), self.dtype
        return replace(self, layouts=tuple(layouts), dtypes=tuple(dtypes))
