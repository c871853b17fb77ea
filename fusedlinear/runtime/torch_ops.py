"""Chains and their derivatives in plain torch ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.activations import Activation
from fusedlinear.network.chain import Chain
from fusedlinear.runtime.private import addmm_activation


def forward(chain: Chain, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """The chain's twin in a form that Dynamo can trace."""
    if chain.gated:
        gate, up = chain.pairs(params)
        return chain.activations[0].apply(F.linear(x, *gate)) * F.linear(x, *up)
    for (weight, bias), activation in zip(chain.pairs(params), chain.activations, strict=True):
        x = activation.apply(F.linear(x, weight, bias))
    return x


def infer_in_gemm(gelu: bool, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One layer with a bias, whose ReLU or tanh-GELU cuBLASLt applies. CUDA only."""
    x, weight, bias = tensors
    y = addmm_activation(bias, matrix(x), weight, gelu)
    return (y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1]),)


def matrix(tensor: Tensor) -> Tensor:
    """With its leading dimensions as one. Unlike `reshape(-1, n)` this takes empty tensors."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's cast. A copy is dense, as `Problem.after_cast` expects."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype, memory_format=torch.contiguous_format)


def _saved_for_derivative(activation: Activation, z: Tensor, y: Tensor) -> Tensor | None:
    """What the activation's derivative reads."""
    saves = activation.kind.saves
    return y if saves == "output" else z if saves == "sum" else None


def layer_derivative(
    activation: Activation,
    wanted: Sequence[bool],
    grad: Tensor,
    saved: Sequence[Tensor],
    grad_sums: Sequence[Tensor | None] = (),
) -> list[Tensor | None]:
    """Each branch's gradient of the sum, then each one's of the bias, or None where not `wanted`.

    `saved` is what the derivative reads, or a gated layer's two sums. Differentiable.
    """
    if len(saved) == 2:
        gate = activation.apply(saved[0])
        sums = [
            activation.backward(grad * saved[1], _saved_for_derivative(activation, saved[0], gate)),
            grad * gate,
        ]
    else:
        sums = [activation.backward(grad, saved[0] if saved else None)]
    for branch, extra in enumerate(grad_sums):
        if extra is not None:
            sums[branch] = sums[branch] + extra
    biases = [matrix(dz).sum(0) if flag else None for dz, flag in zip(sums, wanted[len(sums) :], strict=True)]
    return [dz if flag else None for dz, flag in zip(sums, wanted, strict=False)] + biases


def chain_gradients(
    chain: Chain, wanted: Sequence[bool], grad: Tensor, x: Tensor, params: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of x and the parameters, recomputing the chain in `grad`'s dtype. Differentiable."""
    pairs = chain.pairs([param.to(grad.dtype) for param in params])
    inputs, saved = [x.to(grad.dtype)], []
    with torch.autocast(x.device.type, enabled=False):
        for (weight, bias), activation in zip(pairs, chain.activations, strict=True):
            z = F.linear(inputs[-1], weight, bias)
            inputs.append(activation.apply(z))
            saved.append(_saved_for_derivative(activation, z, inputs[-1]))

        found: list[Tensor | None] = []
        for at, (wants_weight, wants_bias) in reversed(list(enumerate(chain.pairs(wanted[1:])))):
            grad = chain.activations[at].backward(grad, saved[at])
            if wants_bias is not None:
                found.append(matrix(grad).sum(0) if wants_bias else None)
            found.append(matrix(grad).t() @ matrix(inputs[at]) if wants_weight else None)
            if at or wanted[0]:
                grad = grad @ pairs[at][0]
    found.append(grad if wanted[0] else None)
    return [g if g is None else g.to(t.dtype) for g, t in zip(reversed(found), (x, *params), strict=True)]
