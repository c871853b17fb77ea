"""Runs a ChainStep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedlinear.planning.plans import ChainStep
from fusedlinear.planning.problem import Device, Problem, cdiv
from fusedlinear.runtime.triton.arguments import Outputs
from fusedlinear.runtime.triton.chain_source import ChainSource
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear.runtime.triton.source import compiled


class ChainRunner:
    """Call with the network's tensors for its outputs. It is the hot path of small batches."""

    def __init__(self, problem: Problem, step: ChainStep, device: Device) -> None:
        source = ChainSource(problem, step)
        self.source, self._call = source.text(), source.arguments.caller()
        self.kernel = Kernel(compiled(self.source, "chain"), device, step.warps, step.stages)
        self._outputs = Outputs(problem)
        self._tile_rows, self._resident, self._groups = step.rows, step.resident, problem.groups

    def arguments(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], rows: int) -> tuple[Any, ...]:
        """The kernel's arguments but the last, which is the number of programs for each group."""
        pointer = self.kernel.pointer
        used, strides, numbers = self._call(tensors, pointer)
        return used, (*map(pointer, outputs),), strides, numbers, rows

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        rows, outputs = self._outputs(tensors[0])
        arguments, programs = self.arguments(tensors, outputs, rows), cdiv(rows, self._tile_rows)
        if self._resident:
            programs = min(programs, max(self.kernel.wave((*arguments, programs)) // self._groups, 1))
        self.kernel.launch(programs * self._groups, 1, (*arguments, programs))
        return outputs

    def spilled_bytes(self, tensors: Sequence[Tensor]) -> int:
        """The bytes that each thread spills. It compiles the kernel, and launches nothing."""
        stand_ins = [tensors[0].new_empty(1, dtype=dtype) for dtype in self._outputs.dtypes]
        return self.kernel.spilled_bytes((*self.arguments(tensors, stand_ins, 1), 1))
