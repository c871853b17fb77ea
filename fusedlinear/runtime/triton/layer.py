"""Runs a LayerStep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedlinear.planning.plans import LayerStep, operand_dtype, piece_count, steps_in_run
from fusedlinear.planning.problem import Device, Layout, Problem, cdiv
from fusedlinear.planning.resources import WARPGROUP_ROWS
from fusedlinear.runtime.problems import torch_dtype
from fusedlinear.runtime.torch_ops import cast
from fusedlinear.runtime.triton import layer_source
from fusedlinear.runtime.triton.arguments import (
    FIXED_WIDTH,
    Outputs,
    accumulator_dtype,
    strides_argument,
    width_argument,
)
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear.runtime.triton.source import Arguments
from fusedlinear_kernels import layer, stage
from fusedlinear_kernels.constants import constant

STAGE_BLOCK = (32, 64)  # 16 elements a thread: enough loads in flight, few enough for odd strides
FINISH_BLOCK = 256


class Block(NamedTuple):
    """The part of a layer's output that one launch makes. Its tensors are offset to that part's start."""

    rows: int
    columns: int
    before: tuple[Any, ...]  # what the prologue is given
    after: tuple[Any, ...]  # and the epilogue
    x: Tensor | None  # the matrix that TMA loads, or the staged one
    weights: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def _with_group(layout: Layout, strides: tuple[Any, ...]) -> tuple[Any, ...]:
    return layout.group_stride or tl.constexpr(0), *strides


def _offset_view(tensor: Tensor, layout: Layout, rows: int, columns: int) -> Tensor:
    """A tensor that starts so many rows and columns further on. Only its address is of use."""
    if not layout.strides:
        return tensor
    offset = rows * layout.strides[0] + columns * layout.strides[1]
    return tensor.as_strided((1, 1), layout.strides, tensor.storage_offset() + offset)


class LayerRunner:
    """Call with the network's tensors for its outputs."""

    def __init__(self, problem: Problem, step: LayerStep, device: Device) -> None:
        self._casts, problem = problem.casts, problem.after_cast()
        self._problem, self._step, self._outputs = problem, step, Outputs(problem)
        first = problem.products[0]
        self._k, self._n, self._dtype = first.inputs, first.outputs, torch_dtype(problem.dtype)
        self._x = None if problem.has_prologue else first.read
        self._weights = [each.weight for each in problem.products]
        self._largest_pass = step.largest_pass(problem)

        self._before, self._after = Arguments(problem), Arguments(problem)
        self._prologue = layer_source.prologue(
            problem, self._before, STAGE_BLOCK[1] if step.staged else step.k
        )
        self._epilogue = layer_source.epilogue(problem, self._after)
        self.source = (self._prologue, self._epilogue)
        self._prologue_call, self._epilogue_call = self._before.caller(), self._after.caller()

        layouts = [problem.layouts[at] for at in self._weights]
        self._given_strides = tuple(_with_group(each, strides_argument(each, self._k)) for each in layouts)
        self._inner, self._weight_strides = self._k, self._given_strides
        if step.staged:
            self._inner = step.padded_inputs(problem)
            self._line = piece_count(step.arithmetic) * self._inner
            self._weight_strides = ((tl.constexpr(0), tl.constexpr(self._line), 1),) * len(layouts)
        self._result = problem.result_layout(problem.network.outputs[0])
        is_plain = self._result.strides == (self._n, 1)
        self._output_strides = _with_group(
            self._result, (width_argument(self._n), 1) if is_plain else self._result.strides
        )

        is_converted = (
            problem.has_prologue or step.arithmetic == "tf32" or problem.dtypes[first.read] != problem.dtype
        )
        computes_operand = (
            is_converted and not step.staged and step.m >= WARPGROUP_ROWS and step.arithmetic != "split"
        )
        tile = layer.Tile(
            m=step.m,
            n=step.n,
            k=step.k,
            arithmetic=step.arithmetic,
            whole_n=self._n % step.n == 0,
            dtype=getattr(tl, problem.dtype),
            computes_operand=computes_operand,
            run=steps_in_run(self._inner, step.k, problem.dtype, step.arithmetic),
        )
        self._tile = constant(tile)
        self._stage_kernel = Kernel(stage.stage, device, warps=4)
        function = layer.persistent_layer if step.tma else layer.tiled_layer
        # With four warps, two programs fit whatever registers they take.
        self._kernel = Kernel(function, device, step.warps, step.stages, roomy=step.warps <= 4 and step.m > 1)
        self._finish_kernel = Kernel(layer.finish_partials, device, warps=2)
        self._launch_block = self._persistent if step.tma else self._split if step.splits > 1 else self._tiled
        self._is_one_tiled_launch = step.launches == 1 and not step.tma
        self._all_columns = width_argument(self._n)
        self._tiled_constants = (
            self._weight_strides, self._output_strides, self._inner, self._tile, self._prologue,
            self._epilogue, problem.groups > 1, step.splits > 1,
        )  # fmt: skip

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._casts:
            tensors = [
                cast(each, self._dtype) if at in self._casts else each for at, each in enumerate(tensors)
            ]
        rows, outputs = self._outputs(tensors[0])
        if self._is_one_tiled_launch:  # the hot path of small batches
            pointer = self._kernel.pointer
            self._launch_tiles(
                self._prologue_call(tensors, pointer),
                self._epilogue_call(tensors, pointer),
                None,
                tuple([pointer(tensors[at]) for at in self._weights]),
                (*map(pointer, outputs),),
                rows,
                self._n,
            )
            return outputs
        if self._step.launches > 1 and (
            rows > self._largest_pass.rows or len(self._largest_pass.outputs) > 1
        ):
            self._in_passes(tensors, outputs, rows)
            return outputs
        block = Block(
            rows,
            self._n,
            self._prologue_call(tensors),
            self._epilogue_call(tensors),
            None if self._x is None else tensors[self._x],
            tuple([tensors[at] for at in self._weights]),
            tuple(outputs),
        )
        if self._step.staged:
            block = self._stage(block, *self._scratch(outputs[0], rows, self._n), self._n)
        self._launch_block(block)
        return outputs

    def _in_passes(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], rows: int) -> None:
        """A block of the output at a time, so that scratch memory stays within its bound."""
        (most_rows, parts), problem = self._largest_pass, self._problem
        if self._step.staged:
            scratch = self._scratch(outputs[0], min(rows, most_rows), max(map(len, parts)))
        # Kernels compile for the first width that they meet, and only the last part's may be uneven.
        for part in reversed(parts):
            weights = tuple(
                [_offset_view(tensors[at], problem.layouts[at], part.start, 0) for at in self._weights]
            )
            for start in range(0, rows, most_rows):
                before, after = list(tensors), list(tensors)
                for at in self._before.tensors:
                    before[at] = _offset_view(tensors[at], problem.layouts[at], start, 0)
                for at in self._after.tensors:
                    after[at] = _offset_view(
                        tensors[at], problem.layouts[at], start, part.start if problem.widths[at] > 1 else 0
                    )
                targets = tuple([_offset_view(y, self._result, start, part.start) for y in outputs])
                calls = self._prologue_call(before), self._epilogue_call(after)
                block = Block(min(most_rows, rows - start), len(part), *calls, None, weights, targets)
                if self._step.staged:
                    # Staged weights serve all blocks of rows, but a compiled-in width cannot be 0.
                    block = self._stage(block, *scratch, 0 if start and self._n > FIXED_WIDTH else len(part))
                self._launch_block(block)

    def _columns(self, n: int) -> Any:
        """The argument for the `n` outputs of one launch."""
        return self._all_columns if n == self._n else n

    def _scratch(self, like: Tensor, rows: int, n: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Room for the staged input and weights."""
        dtype = torch_dtype(operand_dtype(self._step.arithmetic, self._problem.dtype))
        weights = tuple([like.new_empty((n, self._line), dtype=dtype) for _ in self._weights])
        return like.new_empty((rows, self._line), dtype=dtype), weights

    def _stage(self, block: Block, x: Tensor, weights: tuple[Tensor, ...], n: int) -> Block:
        blocks = cdiv(block.rows, STAGE_BLOCK[0]) + len(weights) * cdiv(n, STAGE_BLOCK[0])
        arguments = (
            block.before,
            block.weights,
            x,
            weights,
            block.rows,
            self._columns(n),
            self._given_strides,
        )
        constants = (self._k, self._inner, *STAGE_BLOCK, self._step.arithmetic, self._prologue)
        self._stage_kernel.launch(blocks * cdiv(self._inner, STAGE_BLOCK[1]), 1, arguments + constants)
        return block._replace(x=x, weights=weights)

    def _tiled(self, block: Block) -> None:
        staged = block.x if self._step.staged else None
        self._launch_tiles(
            block.before, block.after, staged, block.weights, block.outputs, block.rows, block.columns
        )

    def _launch_tiles(
        self, before: Any, after: Any, staged: Tensor | None, weights: Any, outputs: Any, rows: int, n: int
    ) -> None:
        step = self._step
        self._kernel.launch(
            self._problem.groups * cdiv(rows, step.m) * cdiv(n, step.n),
            step.splits,
            (before, after, staged, weights, outputs, rows, self._columns(n), *self._tiled_constants),
        )

    def _split(self, block: Block) -> None:
        splits, rows, n = self._step.splits, block.rows, block.columns
        dtype = accumulator_dtype(self._problem.dtype)
        partials = tuple([block.outputs[0].new_empty(splits, rows, n, dtype=dtype) for _ in block.weights])
        self._tiled(block._replace(outputs=partials))
        arguments = (
            block.after,
            partials,
            block.outputs,
            rows,
            splits,
            self._columns(n),
            self._output_strides,
        )
        self._finish_kernel.launch(rows, cdiv(n, FINISH_BLOCK), (*arguments, FINISH_BLOCK, self._epilogue))

    def _persistent(self, block: Block) -> None:
        step, layouts, rows, n = self._step, self._problem.layouts, block.rows, block.columns
        if block.outputs[0].is_cuda:  # the driver encodes a descriptor, in a context that a new thread lacks
            torch.cuda.set_device(block.outputs[0].device)
        k = self._line if step.staged else self._k
        in_by_out = not step.staged and not layouts[self._weights[0]].lines_aligned(1)
        x_stride = k if step.staged else layouts[self._problem.products[0].read].strides[0]
        source = TensorDescriptor(block.x, [rows, k], [x_stride, 1], [step.m, step.k])
        matrices: list[Any] = [
            TensorDescriptor(weight, [k, n], [layouts[at].strides[1], 1], [step.k, step.n])
            if in_by_out
            else TensorDescriptor(
                weight, [n, k], [k if step.staged else layouts[at].strides[0], 1], [step.n, step.k]
            )
            for weight, at in zip(block.weights, self._weights, strict=True)
        ]
        targets: list[Any] = [
            TensorDescriptor(y, [rows, n], [self._n, 1], [step.m, step.n // 2]) for y in block.outputs
        ]
        arguments = (
            block.after, source, *(*targets, None, None)[:3], *(*matrices, None)[:2], rows, self._columns(n),
            self._inner, self._tile, self._epilogue, in_by_out,
        )  # fmt: skip
        tiles = cdiv(rows, step.m) * cdiv(n, step.n)
        self._kernel.launch(min(tiles, self._kernel.wave(arguments)), 1, arguments)
