"""Runs the fused activation derivative and bias gradient of one layer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.planning.problem import BYTES, Device, Layout, cdiv, power_of_two
from fusedlinear.runtime.triton.arguments import (
    FIXED_WIDTH,
    accumulator_dtype,
    device_activation,
    scalars_argument,
    strides_argument,
    width_argument,
)
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear_kernels import derivative
from fusedlinear_kernels.constants import constant

BLOCK_BYTES = 4096  # of each matrix: two 16-byte loads a thread
WIDEST_BLOCK = 64
PROGRAMS_PER_MULTIPROCESSOR = 8  # enough loads in flight to fill the memory bus


class DerivativeRunner:
    """Call with the output's gradient and the saved tensors.

    It returns each branch's gradient of the sum, then each one's of the bias, or None where not `wanted`.
    """

    def __init__(
        self, activation: Activation, n: int, grad: Layout, wanted: tuple[bool, ...], device: Device
    ) -> None:
        self.n, self.accumulator = n, accumulator_dtype(grad.dtype)
        self.wants_sums, self.wants_biases = wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]
        columns = min(power_of_two(n), WIDEST_BLOCK)
        self.block_rows, self.column_blocks = BLOCK_BYTES // BYTES[grad.dtype] // columns, cdiv(n, columns)
        self.most_groups = cdiv(PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors, self.column_blocks)
        strides = strides_argument(grad, n) if n <= FIXED_WIDTH else grad.strides
        block = constant((self.block_rows, columns))
        self.fixed_arguments = (
            width_argument(n),
            strides,
            scalars_argument(activation, grad.dtype),
            block,
            constant(device_activation(activation)),
        )
        self.kernel = Kernel(derivative.sum_gradients, device, warps=4, roomy=True)

    def __call__(self, grad: Tensor, saved: Sequence[Tensor]) -> list[Tensor | None]:
        rows = grad.numel() // self.n
        groups = min(cdiv(rows, self.block_rows), self.most_groups)
        sums = [grad.new_empty(grad.shape) if flag else None for flag in self.wants_sums]
        partials = [
            grad.new_empty((groups, self.n), dtype=self.accumulator) if flag else None
            for flag in self.wants_biases
        ]
        self.kernel.launch(
            self.column_blocks,
            groups,
            (grad, tuple(saved), tuple(sums), tuple(partials), rows, *self.fixed_arguments),
        )
        return sums + [None if each is None else each.sum(0).to(grad.dtype) for each in partials]
