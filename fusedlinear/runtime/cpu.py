"""Inference on the CPU in torch ops, in blocks of rows whose hidden state stays in cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.activations import IDENTITY, Activation
from fusedlinear.network.chain import Chain
from fusedlinear.planning.problem import power_of_two
from fusedlinear.runtime import torch_ops
from fusedlinear.runtime.private import has_onednn_linear, onednn_linear

BLOCK_BYTES = 2**20  # a thread's share of one block's hidden state: about a core's L2 cache
LEAST_BLOCK_ROWS = 1024  # fewer would not repay a pass over the weights
WIDEST = 1024  # beyond this the products outweigh all that blocks can save
LONGEST_ONEDNN_SUM = 512  # longer sums would need too many runs to be as accurate as torch's GEMM
ONEDNN_ACTIVATIONS = ("sigmoid", "tanh")  # its ReLU turns NaN into 0
# oneDNN takes a layer only if the norm of its error is within this many times torch's. The rule allows 2,
# and on sums of one sign the ratio is about the square of that on the trial's random ones.
MOST_ERROR_RATIO = 1.25
LEAST_OUTPUTS_FOR_RUNS = 128  # a narrower product does not repay copying each run's inputs


def block_rows(spec: Chain, x: Tensor, params: Sequence[Tensor]) -> int | None:
    """The rows in a block, or None if calls like this one are best left whole."""
    shapes = [weight.shape for weight, _ in spec.pairs(params)]
    widest = max(outputs for outputs, _ in shapes)
    if spec.gated or not x.is_floating_point() or widest > WIDEST or any(0 in shape for shape in shapes):
        return None
    if sum(outputs for outputs, _ in shapes[:-1]) < shapes[-1][0]:  # copying the output would cost more
        return None
    rows = power_of_two(torch.get_num_threads() * BLOCK_BYTES // (widest * x.element_size()))
    rows = max(rows, LEAST_BLOCK_ROWS)
    return rows if x.numel() // x.shape[-1] > rows else None


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation
    hidden: bool

    def by_torch(self, x: Tensor) -> Tensor:
        return self.activation.apply_in_place(F.linear(x, self.weight, self.bias))

    def by_onednn(self, runs: Sequence[Tensor], x: Tensor) -> Tensor:
        """`runs` is the weight cut along its inputs. Their products are added."""
        # Its sigmoid gives 0 for the smallest results, whose logarithm may be taken if they are outputs.
        if len(runs) == 1 and self.hidden and self.activation.name in ONEDNN_ACTIVATIONS:
            return onednn_linear(x, runs[0], self.bias, self.activation.name)
        first, *others = x.tensor_split(len(runs), 1)
        z = onednn_linear(first, runs[0], self.bias, "none")
        for inputs, weight in zip(others, runs[1:], strict=True):
            z += onednn_linear(inputs, weight, None, "none")
        return self.activation.apply_in_place(z)

    def in_runs(self, count: int) -> Callable[[Tensor], Tensor]:
        """The layer by oneDNN, with each sum made in `count` runs."""
        return functools.partial(
            self.by_onednn, [run.contiguous() for run in self.weight.tensor_split(count, 1)]
        )


@functools.lru_cache(maxsize=1024)
def _fewest_accurate_runs(
    shape: torch.Size, activation: Activation, hidden: bool, dtype: torch.dtype, threads: int
) -> int | None:
    """In how many runs oneDNN is about as accurate as torch on such a layer, tried on private random inputs.

    oneDNN adds up a product in one run. torch's GEMM may keep several shorter ones, and so round less. Where
    it does depends on the shape, the processor, the BLAS library and the `threads`, so no table could say.
    """
    (outputs, inputs), generator = shape, torch.Generator().manual_seed(0)
    x, weight, bias = (
        (scale * torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)
        for size, scale in (((LEAST_BLOCK_ROWS, inputs), 1), (shape, inputs**-0.5), ((outputs,), 0.1))
    )

    def is_accurate(runs: int, activation: Activation) -> bool:
        layer = Layer(weight, bias, activation, hidden)
        exact = Layer(weight.double(), bias.double(), activation, hidden).by_torch(x.double())
        ours, theirs = layer.in_runs(runs)(x), layer.by_torch(x)
        return bool((ours - exact).norm() <= MOST_ERROR_RATIO * (theirs - exact).norm())

    # An activation's own rounding could hide the product's.
    tried = [IDENTITY, activation] if activation.name in ONEDNN_ACTIVATIONS else [IDENTITY]
    counts = (1, 2, 4) if outputs >= LEAST_OUTPUTS_FOR_RUNS and inputs >= 4 else (1,)
    return next((runs for runs in counts if all(is_accurate(runs, each) for each in tried)), None)


def _for_whole_blocks(layer: Layer) -> Callable[[Tensor], Tensor]:
    shape, dtype = layer.weight.shape, layer.weight.dtype
    if not has_onednn_linear(dtype) or shape[1] > LONGEST_ONEDNN_SUM:
        return layer.by_torch
    runs = _fewest_accurate_runs(shape, layer.activation, layer.hidden, dtype, torch.get_num_threads())
    return layer.by_torch if runs is None else layer.in_runs(runs)


def infer_in_blocks(spec: Chain, rows: int, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    params = [param.contiguous() for param in params]
    layers = [
        _for_whole_blocks(Layer(*pair, spec.activations[at], hidden=at + 1 < spec.depth))
        for at, pair in enumerate(spec.pairs(params))
    ]
    y = x.new_empty(*x.shape[:-1], spec.pairs(params)[-1][0].shape[0])
    for block, target in zip(torch_ops.matrix(x).split(rows), torch_ops.matrix(y).split(rows), strict=True):
        if len(block) == rows:
            for layer in layers:
                block = layer(block)
        else:  # oneDNN generates code for each new shape
            block = torch_ops.infer(spec, block, params)
        target.copy_(block)
    return y
