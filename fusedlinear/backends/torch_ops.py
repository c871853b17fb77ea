"""Plain torch ops: the route for whatever the kernels do not take, and the twin they are checked against."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.activations import TABLE, Activation
from fusedlinear.private import addmm_activation
from fusedlinear.spec import Spec


def forward(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    if spec.gated:
        gate, up = spec.pairs(params)
        return spec.activations[0].apply(F.linear(x, *gate)) * F.linear(x, *up)
    at = 0
    for layer, biased in enumerate(spec.biased):  # on one row, a neater loop costs as much as a layer
        name, scalars = spec.activations[layer]
        x = TABLE[name].apply(F.linear(x, params[at], params[at + 1] if biased else None), *scalars)
        at += 2 if biased else 1
    return x


def infer(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`forward` for when no gradient is needed: activations overwrite their sums."""
    pairs = spec.pairs(params)
    if spec.gated:
        return spec.activations[0].apply_in_place(F.linear(x, *pairs[0])).mul_(F.linear(x, *pairs[1]))
    for (weight, bias), activation in zip(pairs, spec.activations, strict=True):
        x = activation.apply_in_place(F.linear(x, weight, bias))
    return x


def infer_in_gemm(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """One layer with a bias, whose ReLU or tanh-GELU cuBLASLt applies. CUDA only."""
    y = addmm_activation(params[1], matrix(x), params[0], spec.activations[0].name == "gelu_tanh")
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def forward_keeping_sums(spec: Spec, x: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """(output, *sums) of one layer."""
    sums = [F.linear(x, weight, bias) for weight, bias in spec.pairs(params)]
    y = cast(spec.activations[0].apply(sums[0]), sums[0].dtype)  # autocast may have widened it
    return [y * sums[1] if spec.gated else y, *sums]


def matrix(tensor: Tensor) -> Tensor:
    """With its leading dimensions as one. Unlike `reshape(-1, n)` this takes empty tensors."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's cast. A copy is dense, as `Problem.after_cast` expects."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype, memory_format=torch.contiguous_format)


def _read(activation: Activation, z: Tensor, y: Tensor) -> Tensor | None:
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
        sums = [activation.backward(grad * saved[1], _read(activation, saved[0], gate)), grad * gate]
    else:
        sums = [activation.backward(grad, saved[0] if saved else None)]
    for branch, extra in enumerate(grad_sums):
        if extra is not None:
            sums[branch] = sums[branch] + extra
    biases = [matrix(dz).sum(0) if flag else None for dz, flag in zip(sums, wanted[len(sums) :], strict=True)]
    return [dz if flag else None for dz, flag in zip(sums, wanted, strict=False)] + biases


def chain_gradients(
    spec: Spec, wanted: Sequence[bool], grad: Tensor, x: Tensor, params: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of x and the parameters, recomputing the chain in `grad`'s dtype. Differentiable."""
    pairs = spec.pairs([param.to(grad.dtype) for param in params])
    inputs, saved = [x.to(grad.dtype)], []
    with torch.autocast(x.device.type, enabled=False):
        for (weight, bias), activation in zip(pairs, spec.activations, strict=True):
            z = F.linear(inputs[-1], weight, bias)
            inputs.append(activation.apply(z))
            saved.append(_read(activation, z, inputs[-1]))

        found: list[Tensor | None] = []
        for at, (wants_weight, wants_bias) in reversed(list(enumerate(spec.pairs(wanted[1:])))):
            grad = spec.activations[at].backward(grad, saved[at])
            if wants_bias is not None:
                found.append(matrix(grad).sum(0) if wants_bias else None)
            found.append(matrix(grad).t() @ matrix(inputs[at]) if wants_weight else None)
            if at or wanted[0]:
                grad = grad @ pairs[at][0]
    found.append(grad if wanted[0] else None)
    return [g if g is None else g.to(t.dtype) for g, t in zip(reversed(found), (x, *params), strict=True)]
