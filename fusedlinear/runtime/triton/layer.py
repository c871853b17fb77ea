"""Runs a LayerStep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlinear.planning.plans import LayerStep, operand_dtype, piece_count
from fusedlinear.planning.problem import Device, Problem, cdiv
from fusedlinear.runtime.torch_ops import cast
from fusedlinear.runtime.triton.arguments import (
    FIXED_WIDTH,
    accumulator_dtype,
    device_activation,
    new_rows,
    pickers,
    strides_argument,
    torch_dtype,
    width_argument,
)
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear_kernels import layer, stage
from fusedlinear_kernels.constants import constant

STAGE_BLOCK = (32, 64)  # 16 elements a thread: enough loads in flight, few enough for odd strides
FINISH_BLOCK = 256


class LayerRunner:
    """Call with x and the parameters for (output, *kept sums)."""

    def __init__(self, problem: Problem, step: LayerStep, device: Device) -> None:
        self.needs_cast, problem = problem.needs_cast, problem.after_cast()
        first = problem.layers[0]
        self.problem, self.step = problem, step
        self.k, self.n, self.dtype = first.inputs, first.outputs, torch_dtype(problem.dtype)
        self.softmax = None if first.activation.kind.elementwise else first.activation

        self.width, self.largest_pass = width_argument(self.n), step.largest_pass(problem)
        self.activation = constant(device_activation(first.activation))
        self.tile = constant(layer.Tile(step.m, step.n, step.k, step.arithmetic, self.n % step.n == 0))
        self.bias_strides = tuple(each.bias.strides[0] if each.bias else 1 for each in problem.layers)
        self.given_strides = (
            strides_argument(problem.x, self.k),
            tuple(strides_argument(each.weight, self.k) for each in problem.layers),
        )
        self.inner, self.strides = self.k, self.given_strides
        if step.staged:
            self.inner = step.padded_inputs(problem)
            self.line = piece_count(step.arithmetic) * self.inner
            dense = (tl.constexpr(self.line), 1)
            self.strides = (dense, (dense,) * len(problem.layers))

        self.stage = Kernel(stage.stage, device, 4)
        function = layer.persistent_layer if step.tma else layer.tiled_layer
        # With four warps, two programs fit whatever registers they take.
        self.main = Kernel(function, device, step.warps, step.stages, roomy=step.warps <= 4 and step.m > 1)
        self.finish = Kernel(layer.finish_partials, device, 2)

        self.weights, self.biases = pickers(problem)
        self.tiled_tail: tuple[Any, ...] = (
            self.width, *self.strides, self.bias_strides, self.inner, self.tile, self.activation,
            step.staged, step.splits > 1,
        )  # fmt: skip
        self.form = self._persistent if step.tma else self._split if step.splits > 1 else self._tiled

    def __call__(self, x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.needs_cast:
            x, *params = [cast(tensor, self.dtype) for tensor in (x, *params)]
        rows, flat = x.numel() // self.k, (*params, None)
        outputs: tuple[Tensor, ...] = (new_rows(x, rows, self.n, self.dtype),)
        if self.problem.keep_sums:
            outputs += tuple(torch.empty_like(outputs[0]) for _ in self.problem.layers)
        weights, biases = self.weights(flat), self.biases(flat)
        if self.step.launches > 1 and (rows > self.largest_pass.rows or len(self.largest_pass.outputs) > 1):
            self._in_passes(x.view(rows, self.k), weights, biases, [y.view(rows, self.n) for y in outputs])
        else:
            if self.step.staged:
                staged = self._scratch(x, rows, self.n)
                self._stage(x, weights, *staged, rows, self.n)
                x, weights = staged
            self.form(x, weights, biases, outputs, rows, self.n)
        return outputs if self.softmax is None else (self.softmax.apply(outputs[0]),)

    def _in_passes(self, x: Tensor, weights: Any, biases: Any, outputs: Sequence[Tensor]) -> None:
        """A block of the output at a time, so that scratch memory stays within its bound."""
        most_rows, parts = self.largest_pass
        if self.step.staged:
            staged = self._scratch(x, min(len(x), most_rows), max(map(len, parts)))
        # Kernels compile for the first width that they meet, and only the last part's may be uneven.
        for part in reversed(parts):
            n, columns = len(part), slice(part.start, part.stop)
            part_weights = tuple([weight[columns] for weight in weights])
            part_biases = tuple([None if bias is None else bias[columns] for bias in biases])
            for start in range(0, len(x), most_rows):
                block = x[start : start + most_rows]
                rows, operands = len(block), (block, part_weights)
                if self.step.staged:
                    # Staged weights serve every block of rows, but a width that is compiled in cannot be 0.
                    self._stage(*operands, *staged, rows, 0 if start and self.n > FIXED_WIDTH else n)
                    operands = staged
                targets = tuple([y[start : start + rows, columns] for y in outputs])
                self.form(*operands, part_biases, targets, rows, n)

    def _columns(self, n: int) -> Any:
        """The argument for the `n` outputs of one launch."""
        return self.width if n == self.n else n

    def _scratch(self, x: Tensor, rows: int, n: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for staged x and weights."""
        dtype = torch_dtype(operand_dtype(self.step.arithmetic, self.problem.dtype))
        weights = tuple([x.new_empty((n, self.line), dtype=dtype) for _ in self.problem.layers])
        return x.new_empty((rows, self.line), dtype=dtype), weights

    def _stage(
        self, x: Tensor, weights: Any, staged_x: Tensor, staged_weights: Any, rows: int, n: int
    ) -> None:
        blocks = cdiv(rows, STAGE_BLOCK[0]) + len(weights) * cdiv(n, STAGE_BLOCK[0])
        arguments = (x, weights, staged_x, staged_weights, rows, self._columns(n), *self.given_strides)
        constants = (self.k, self.inner, *STAGE_BLOCK, self.step.arithmetic)
        self.stage.launch(blocks * cdiv(self.inner, STAGE_BLOCK[1]), 1, arguments + constants)

    def _tiled(self, x: Tensor, weights: Any, biases: Any, outputs: Any, rows: int, n: int) -> None:
        tiles = cdiv(rows, self.step.m) * cdiv(n, self.step.n)
        arguments = (x, weights, biases, outputs, rows, self._columns(n), *self.tiled_tail)
        self.main.launch(tiles, self.step.splits, arguments)

    def _split(self, x: Tensor, weights: Any, biases: Any, outputs: Any, rows: int, n: int) -> None:
        splits, dtype = self.step.splits, accumulator_dtype(self.problem.dtype)
        partials = tuple([x.new_empty(splits, rows, n, dtype=dtype) for _ in weights])
        self._tiled(x, weights, biases, partials, rows, n)
        arguments = (partials, biases, outputs, rows, splits, self._columns(n), self.width, self.bias_strides)
        self.finish.launch(rows, cdiv(n, FINISH_BLOCK), (*arguments, FINISH_BLOCK, self.activation))

    def _persistent(self, x: Tensor, weights: Any, biases: Any, outputs: Any, rows: int, n: int) -> None:
        step = self.step
        if x.is_cuda:  # a descriptor is encoded by the driver, which needs a context that a new thread lacks
            torch.cuda.set_device(x.device)
        in_by_out = not step.staged and not self.problem.layers[0].weight.lines_aligned(1)
        k = self.line if step.staged else self.k
        source = TensorDescriptor(
            x, [rows, k], [k if step.staged else self.problem.x.strides[0], 1], [step.m, step.k]
        )
        matrices: list[Any] = [
            TensorDescriptor(weight, [k, n], [weight.stride(1), 1], [step.k, step.n])
            if in_by_out
            else TensorDescriptor(weight, [n, k], [weight.stride(0), 1], [step.n, step.k])
            for weight in weights
        ]
        targets: list[Any] = [
            TensorDescriptor(y, [rows, n], [self.n, 1], [step.m, step.n // 2]) for y in outputs
        ]
        arguments = (
            source, *(*targets, None, None)[:3], *(*matrices, None)[:2], biases, rows, self._columns(n),
            self.bias_strides, self.inner, self.tile, self.activation, in_by_out,
        )  # fmt: skip
        tiles = cdiv(rows, step.m) * cdiv(n, step.n)
        self.main.launch(min(tiles, self.main.wave(arguments)), 1, arguments)
