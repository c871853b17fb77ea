"""Runs a ChainStep, and a chain's backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedlinear.planning.plans import BackwardPlan, ChainStep
from fusedlinear.planning.problem import BYTES, Device, Layout, Problem, cdiv
from fusedlinear.runtime.private import copy_each
from fusedlinear.runtime.triton.arguments import (
    device_activation,
    new_rows,
    pickers,
    strides_argument,
    torch_dtype,
)
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear_kernels import chain, chain_backward
from fusedlinear_kernels.constants import constant


def _constants(problem: Problem, step: ChainStep, device: Device, narrow_output: bool) -> tuple[Any, Any]:
    layers = []
    for at, each in enumerate(problem.layers, 1):
        inputs = chain.Axis(
            each.inputs, (step.chunk,) if step.streamed and at == 1 else step.chunks(each.inputs)
        )
        outputs = chain.Axis(each.outputs, step.chunks(each.outputs, narrow_output and at == step.depth))
        strides = (each.weight.strides[1], each.weight.strides[0], each.bias.strides[0] if each.bias else 0)
        layers.append(chain.Layer(inputs, outputs, *strides, device_activation(each.activation)))
    last = problem.layers[-1].activation
    softmax = "" if last.kind.elementwise else last.name
    dtype, guarded = getattr(tl, problem.dtype), device.hoards_tensor_memory
    form = chain.Chain(step.rows, dtype, step.arithmetic, step.resident, step.streamed, softmax, guarded)
    return constant(tuple(layers)), constant(form)


def chain_runner(
    problem: Problem, step: ChainStep, device: Device
) -> Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]:
    """A function of x and the parameters that returns (output,). It is the hot path of small batches."""
    kernel = Kernel(chain.chain, device, step.warps, step.stages)
    k, n, dtype = problem.layers[0].inputs, problem.layers[-1].outputs, torch_dtype(problem.dtype)
    tail = (strides_argument(problem.x, k), *_constants(problem, step, device, narrow_output=True))
    weights, biases = pickers(problem)
    tile_rows, resident = step.rows, step.resident

    def run(x: Tensor, params: Sequence[Tensor]) -> Sequence[Tensor]:
        rows, pointer = x.numel() // k, kernel.pointer
        y = new_rows(x, rows, n, dtype)
        flat = (*map(pointer, params), None)
        arguments = (pointer(x), pointer(y), weights(flat), biases(flat), rows, *tail)
        tiles = (rows + tile_rows - 1) // tile_rows
        kernel.launch(min(tiles, kernel.wave(arguments)) if resident else tiles, 1, arguments)
        return (y,)

    return run


class ChainBackwardRunner:
    """Call with the output's gradient, x and the parameters for the gradients that `wanted` marks."""

    def __init__(
        self, problem: Problem, plan: BackwardPlan, device: Device, grad: Layout, wanted: tuple[bool, ...]
    ) -> None:
        self.tile_rows, self.wants_x = plan.step.rows, wanted[0]
        self.k = problem.layers[0].inputs
        self.weights, self.biases = pickers(problem)
        strides = strides_argument(grad, problem.layers[-1].outputs), strides_argument(problem.x, self.k)
        constants = _constants(problem, plan.step, device, narrow_output=False)

        # The wanted gradients lie one after another in a row of partial sums.
        self.sizes: list[int] = []
        places = []
        for each, flags in zip(problem.layers, problem.spec.pairs(wanted[1:]), strict=True):
            starts = []
            for flag, size in zip(flags, (each.inputs * each.outputs, each.outputs), strict=True):
                starts.append(sum(self.sizes) if flag else -1)
                self.sizes += [size] * bool(flag)
            places.append(chain_backward.Places(*starts))
        self.length = sum(self.sizes)
        self.wanted = wanted[1:]

        self.launches = []
        nothing = chain_backward.Places(-1, -1)
        for layers in plan.launches:
            own = tuple(place if at in layers else nothing for at, place in enumerate(places))
            with_x = self.wants_x and 0 in layers
            found = [at for at, place in enumerate(own) if place != nothing] + [0] * with_x
            if found:
                lowest = min(found)
                kernel = Kernel(chain_backward.chain_backward, device, plan.step.warps)
                self.launches.append(
                    (kernel, with_x, (*strides, *constants, constant(own), lowest, self.length))
                )
        self.hidden_bytes = sum(each.outputs for each in problem.layers) * BYTES[problem.dtype]

    def __call__(self, grad: Tensor, x: Tensor, params: Sequence[Tensor]) -> list[Tensor | None]:
        rows, flat = x.numel() // self.k, (*params, None)
        grad_x = x.new_empty(x.shape) if self.wants_x else None

        def arguments(with_x: bool, partials: Tensor, tail: tuple[Any, ...]) -> tuple[Any, ...]:
            target = grad_x if with_x else None
            return grad, x, target, partials, self.weights(flat), self.biases(flat), rows, *tail

        # The partial sums take no more memory than the hidden activations that eager would have kept.
        programs = min(
            cdiv(rows, self.tile_rows), max(1, rows * self.hidden_bytes // max(4 * self.length, 1))
        )
        if programs > 1:
            stand_in = x.new_empty(0, dtype=torch.float32)
            waves = [kernel.wave(arguments(with_x, stand_in, tail)) for kernel, with_x, tail in self.launches]
            programs = min(programs, *waves)
        partials = x.new_empty((programs, self.length), dtype=torch.float32)
        for kernel, with_x, tail in self.launches:
            kernel.launch(programs, 1, arguments(with_x, partials, tail))

        # Each gradient gets memory of its own, as in torch. Views would share one version counter too.
        gradients = [
            param.new_empty(param.shape) if flag else None
            for param, flag in zip(params, self.wanted, strict=True)
        ]
        targets = [gradient for gradient in gradients if gradient is not None]
        if targets:
            totals = partials.sum(0).split_with_sizes(self.sizes)
            copy_each(targets, [total.view_as(target) for total, target in zip(totals, targets, strict=True)])
        return [grad_x, *gradients]
