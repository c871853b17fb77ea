"""A layer's parameters for the self-check, scaled so that its result still depends on its input.

With plain random parameters a deep chain forgets its input: each sigmoid shrinks the differences between rows
fourfold, until they are smaller than a bfloat16 rounding.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.graph import Network
from fusedlinear.network.stages import Elementwise
from fusedlinear.planning.problem import Problem, Product
from fusedlinear.runtime.triton.random_tensors import Random, laid_out

# Where a sum hardly varies, scaling it up would magnify little but rounding, layer after layer.
SMALLEST_SPREAD = 1 / 3  # a sum counts as varying by at least this share of the size of its terms
LARGEST_NOISE = 0.1  # and is scaled so that earlier roundings move it by no more than this
TINY = 1e-4  # stands in for the mean square of inputs that are all zero


def _gain(network: Network, layer: Product) -> float:
    """Of the activation that follows the layer."""
    ops = [network.producer(at).op for at in network.readers[layer.value]]
    return max(
        (op.activation.gain for op in ops if isinstance(op, Elementwise) and op.activation), default=1.0
    )


def calibrated(
    random: Random, problem: Problem, layer: Product, inputs: Tensor, noise: Tensor
) -> list[Tensor]:
    """A weight and any bias. Over the rows of `inputs`, each sum has a spread near 1 and a mean near 0.

    `noise` is how far the roundings of earlier stages have moved `inputs`.
    """
    inputs, noise = (each.double().nan_to_num(0, 0, 0) for each in (inputs, noise))
    gain, mean, layouts = _gain(problem.network, layer), inputs.mean(0), problem.layouts
    weight = laid_out(random.near_one(layer.outputs, layer.inputs), layouts[layer.weight]).double()
    if layer.bias is None:
        # Nothing else can cancel the inputs' mean, so take most of its direction out of the weight.
        size = mean.square().sum() + inputs.var(0).mean() + TINY
        weight = weight - torch.outer(weight @ mean, mean) / size
        # With a negative mean, a ReLU of a single input would always be zero.
        weight = torch.where((weight @ mean)[:, None] < 0, -weight, weight)
    variation = inputs if layer.bias is None else inputs - mean
    variances = (
        F.linear(variation, weight).square().mean(0),
        weight.square() @ (inputs.square().mean(0) + TINY) * SMALLEST_SPREAD**2,
        F.linear(noise, weight).square().mean(0) / LARGEST_NOISE**2,
    )
    # Spreads differ a little, or the weights of a layer with one input would all be alike.
    spread = (1 + random.near_one(layer.outputs) / 6) / gain
    weight = laid_out(
        weight * (spread / torch.stack(variances).amax(0).sqrt())[:, None], layouts[layer.weight]
    )
    if layer.bias is None:
        return [weight]
    # The bias cancels the mean of the sums and goes a little further, so that it is never near zero.
    centring = -(weight.double() @ mean)
    beyond = torch.copysign(random.near_one(layer.outputs) / (2 * gain), centring)
    return [weight, laid_out(centring + beyond, layouts[layer.bias])]
