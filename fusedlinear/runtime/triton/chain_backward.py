"""Runs a chain's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusedlinear.network.chain import Chain
from fusedlinear.planning.backward import padded_width
from fusedlinear.planning.plans import BackwardPlan
from fusedlinear.planning.problem import BYTES, Device, Layout, Problem, cdiv
from fusedlinear.runtime.private import copy_each
from fusedlinear.runtime.problems import torch_dtype
from fusedlinear.runtime.triton.arguments import device_activation, scalars_argument, strides_argument
from fusedlinear.runtime.triton.driver import Kernel
from fusedlinear_kernels import chain_backward
from fusedlinear_kernels.constants import constant


def _constants(chain: Chain, problem: Problem, plan: BackwardPlan) -> tuple[Any, Any]:
    layers = []
    for each, activation in zip(problem.products, chain.activations, strict=True):
        output_stride, input_stride = problem.layouts[each.weight].strides
        layer = chain_backward.Layer(
            inputs=chain_backward.Axis(each.inputs, padded_width(each.inputs)),
            outputs=chain_backward.Axis(each.outputs, padded_width(each.outputs)),
            input_stride=input_stride,
            output_stride=output_stride,
            bias_stride=0 if each.bias is None else problem.layouts[each.bias].strides[1],
            activation=device_activation(activation),
        )
        layers.append(layer)
    form = chain_backward.Chain(plan.rows, getattr(tl, problem.dtype), problem.arithmetic)
    return constant(tuple(layers)), constant(form)


class _Launch(NamedTuple):
    kernel: Kernel
    writes_grad_x: bool
    fixed_arguments: tuple[Any, ...]  # those after `rows`, which are the same at every call


class ChainBackwardRunner:
    """Call with the output's gradient, x and the parameters for the gradients that `wanted` marks."""

    def __init__(
        self,
        chain: Chain,
        problem: Problem,
        plan: BackwardPlan,
        device: Device,
        grad: Layout,
        wanted: tuple[bool, ...],
    ) -> None:
        self.tile_rows, self.wants_x = plan.rows, wanted[0]
        self.k = problem.products[0].inputs
        self.chain, self.grad = chain, grad
        self.scalars = tuple(scalars_argument(each, problem.dtype) for each in chain.activations)
        strides = (
            strides_argument(grad, problem.products[-1].outputs),
            strides_argument(problem.layouts[0], self.k),
        )
        constants = _constants(chain, problem, plan)

        # The wanted gradients lie one after another in a row of partial sums.
        self.sizes: list[int] = []
        places = []
        for each, flags in zip(problem.products, chain.pairs(wanted[1:]), strict=True):
            starts = []
            for flag, size in zip(flags, (each.inputs * each.outputs, each.outputs), strict=True):
                starts.append(sum(self.sizes) if flag else -1)
                if flag:
                    self.sizes.append(size)
            places.append(chain_backward.Places(*starts))
        self.length = sum(self.sizes)
        self.wanted = wanted[1:]

        self.launches: list[_Launch] = []
        nothing = chain_backward.Places(-1, -1)
        for layers in plan.launches:
            own = tuple(place if at in layers else nothing for at, place in enumerate(places))
            writes_grad_x = self.wants_x and 0 in layers
            found = [at for at, place in enumerate(own) if place != nothing]
            if writes_grad_x:
                found.append(0)
            if found:
                lowest = min(found)
                kernel = Kernel(chain_backward.chain_backward, device, plan.warps)
                self.launches.append(
                    _Launch(kernel, writes_grad_x, (*strides, *constants, constant(own), lowest, self.length))
                )
        self.hidden_bytes = sum(each.outputs for each in problem.products) * BYTES[problem.dtype]

    def __call__(self, grad: Tensor, x: Tensor, params: Sequence[Tensor]) -> list[Tensor | None]:
        rows, (weights, biases) = x.numel() // self.k, zip(*self.chain.pairs(params), strict=True)
        grad_x = x.new_empty(x.shape) if self.wants_x else None

        def arguments(writes_grad_x: bool, partials: Tensor, fixed: tuple[Any, ...]) -> tuple[Any, ...]:
            target = grad_x if writes_grad_x else None
            return grad, x, target, partials, weights, biases, self.scalars, rows, *fixed

        # The partial sums take no more memory than the hidden activations that eager would have kept.
        programs = min(
            cdiv(rows, self.tile_rows), max(1, rows * self.hidden_bytes // max(4 * self.length, 1))
        )
        if programs > 1:
            stand_in = x.new_empty(0, dtype=torch.float32)
            waves = [
                kernel.wave(arguments(writes_grad_x, stand_in, fixed))
                for kernel, writes_grad_x, fixed in self.launches
            ]
            programs = min(programs, *waves)
        partials = x.new_empty((programs, self.length), dtype=torch.float32)
        for kernel, writes_grad_x, fixed in self.launches:
            kernel.launch(programs, 1, arguments(writes_grad_x, partials, fixed))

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

    def spilled_bytes(self, tensors: Sequence[Tensor]) -> int:
        """The most bytes that a thread of any launch spills, given x and the parameters. It only compiles."""
        x, *params = tensors
        weights, biases = zip(*self.chain.pairs(params), strict=True)
        grad = x.new_empty(2, dtype=torch_dtype(self.grad.dtype))[0 if self.grad.aligned else 1 :]
        grad_x, partials = x.new_empty(1), x.new_empty(1, dtype=torch.float32)
        most = 0
        for kernel, writes_grad_x, fixed in self.launches:
            target = grad_x if writes_grad_x else None
            arguments = (grad, x, target, partials, weights, biases, self.scalars, 1, *fixed)
            most = max(most, kernel.spilled_bytes(arguments))
        return most
