"""Runs a LayerStep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlinear.backends.torch_ops import cast
from fusedlinear.backends.triton.arguments import (
    accumulator_dtype,
    device_activation,
    new_rows,
    pickers,
    strides_argument,
    torch_dtype,
    width_argument,
)
from fusedlinear.backends.triton.driver import Kernel
from fusedlinear.planning.plans import LayerStep, operand_dtype, piece_count
from fusedlinear.planning.problem import Device, Problem, cdiv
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

        self.width = width_argument(self.n)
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
        self.column_tiles = cdiv(self.n, step.n)
        self.tiled_tail: tuple[Any, ...] = (
            self.width,
            *self.strides,
            self.bias_strides,
            self.inner,
            self.tile,
            self.activation,
        )
        self.tiled_tail += (step.staged, step.splits > 1)
        self.form = self._persistent if step.tma else self._split if step.splits > 1 else self._tiled

    def __call__(self, x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.needs_cast:
            x, *params = [cast(tensor, self.dtype) for tensor in (x, *params)]
        rows, flat = x.numel() // self.k, (*params, None)
        outputs: tuple[Tensor, ...] = (new_rows(x, rows, self.n, self.dtype),)
        if self.problem.keep_sums:
            outputs += tuple(torch.empty_like(outputs[0]) for _ in self.problem.layers)
        weights = self.weights(flat)
        if self.step.staged:
            x, weights = self._stage(x, weights, rows)
        self.form(x, weights, self.biases(flat), outputs, rows)
        return outputs if self.softmax is None else (self.softmax.apply(outputs[0]),)

    def _stage(self, x: Tensor, weights: tuple[Tensor, ...], rows: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        dtype = torch_dtype(operand_dtype(self.step.arithmetic, self.problem.dtype))
        staged_x = x.new_empty((rows, self.line), dtype=dtype)
        staged_weights = tuple([x.new_empty((self.n, self.line), dtype=dtype) for _ in weights])
        blocks = cdiv(rows, STAGE_BLOCK[0]) + len(weights) * cdiv(self.n, STAGE_BLOCK[0])
        arguments = (x, weights, staged_x, staged_weights, rows, self.width, *self.given_strides)
        constants = (self.k, self.inner, *STAGE_BLOCK, self.step.arithmetic)
        self.stage.launch(blocks * cdiv(self.inner, STAGE_BLOCK[1]), 1, arguments + constants)
        return staged_x, staged_weights

    def _tiled(self, x: Tensor, weights: Any, biases: Any, outputs: tuple[Tensor, ...], rows: int) -> None:
        tiles = cdiv(rows, self.step.m) * self.column_tiles
        self.main.launch(tiles, self.step.splits, (x, weights, biases, outputs, rows, *self.tiled_tail))

    def _split(self, x: Tensor, weights: Any, biases: Any, outputs: tuple[Tensor, ...], rows: int) -> None:
        splits, dtype = self.step.splits, accumulator_dtype(self.problem.dtype)
        partials = tuple([x.new_empty(splits, rows, self.n, dtype=dtype) for _ in weights])
        self._tiled(x, weights, biases, partials, rows)
        arguments = (partials, biases, outputs, rows, splits, self.width, self.bias_strides)
        self.finish.launch(rows, cdiv(self.n, FINISH_BLOCK), (*arguments, FINISH_BLOCK, self.activation))

    def _persistent(
        self, x: Tensor, weights: Any, biases: Any, outputs: tuple[Tensor, ...], rows: int
    ) -> None:
        step, n = self.step, self.n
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
        targets: list[Any] = [TensorDescriptor(y, [rows, n], [n, 1], [step.m, step.n // 2]) for y in outputs]
        arguments = (
            source, *(*targets, None, None)[:3], *(*matrices, None)[:2], biases, rows, self.width,
            self.bias_strides, self.inner, self.tile, self.activation, in_by_out,
        )  # fmt: skip
        tiles = cdiv(rows, step.m) * self.column_tiles
        self.main.launch(min(tiles, self.main.wave(arguments)), 1, arguments)
