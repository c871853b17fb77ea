"""What the planner is told: a problem and the facts of a device. No tensors."""

from __future__ import annotations

from typing import NamedTuple

from fusedlinear.network.activations import Activation
from fusedlinear.network.chain import Chain

BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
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
    emulates_tma: bool = False  # each TMA load would be a call into the driver's own code
    hoards_tensor_memory: bool = False  # each product in a loop would keep its own


H100 = Device("H100", 90, 132, 232448)


class Layout(NamedTuple):
    """How a matrix or vector lies in memory."""

    dtype: str
    strides: tuple[int, ...]
    aligned: bool = True  # its first element is on an ALIGNMENT boundary

    def lines_aligned(self, along: int) -> bool:
        """Whether a matrix is contiguous along one axis, with every such line aligned."""
        step = self.strides[1 - along] * BYTES[self.dtype]
        return self.aligned and self.strides[along] == 1 and step > 0 and step % ALIGNMENT == 0


class Layer(NamedTuple):
    inputs: int
    outputs: int
    activation: Activation
    weight: Layout
    bias: Layout | None


class Problem(NamedTuple):
    rows: int  # rounded up to a power of two, so that nearby batch sizes share a plan
    dtype: str  # what is computed in; under autocast, not what the tensors hold
    x: Layout
    layers: tuple[Layer, ...]
    gated: bool = False
    tf32: bool = False  # the user has allowed TF32, and dtype is float32
    keep_sums: bool = False  # a single layer also returns its sums, for the backward pass

    @property
    def spec(self) -> Chain:
        activations = tuple(layer.activation for layer in self.layers)
        return Chain(activations, tuple(layer.bias is not None for layer in self.layers), self.gated)

    @property
    def depth(self) -> int:
        return 1 if self.gated else len(self.layers)

    @property
    def needs_cast(self) -> bool:
        layouts = [self.x, *(layout for layer in self.layers for layout in (layer.weight, layer.bias))]
        return any(layout is not None and layout.dtype != self.dtype for layout in layouts)

    def section(self, start: int, stop: int) -> Problem:
        """Layers `start` to `stop` as a problem of their own."""
        if self.gated:
            return self
        x = self.x if start == 0 else Layout(self.dtype, (self.layers[start].inputs, 1))
        return self._replace(x=x, layers=self.layers[start:stop])

    def after_cast(self) -> Problem:
        """The problem once each tensor of another dtype has been copied to a dense one of `dtype`."""

        def cast(layout: Layout, *strides: int) -> Layout:
            return layout if layout.dtype == self.dtype else Layout(self.dtype, strides)

        layers = tuple(
            layer._replace(
                weight=cast(layer.weight, layer.inputs, 1), bias=layer.bias and cast(layer.bias, 1)
            )
            for layer in self.layers
        )
        return self._replace(x=cast(self.x, self.layers[0].inputs, 1), layers=layers)
