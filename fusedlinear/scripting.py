"""The activations for TorchScript, which compiles source text and so cannot look one up in the table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.activations import Activation


def scriptable(activation: Activation) -> tuple[str, float, float]:
    """Its name and two scalars: the same type for every activation."""
    first, second, *_ = *activation.scalars, 0.0, 0.0
    return activation.name, first, second


def activate(z: Tensor, activation: tuple[str, float, float]) -> Tensor:
    name, first, second = activation
    if name == "identity":
        return z
    if name == "relu":
        return torch.relu(z)
    if name == "sigmoid":
        return torch.sigmoid(z)
    if name == "tanh":
        return torch.tanh(z)
    if name == "gelu":
        return F.gelu(z)
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    if name == "silu":
        return F.silu(z)
    if name == "leaky_relu":
        return F.leaky_relu(z, first)
    if name == "elu":
        return F.elu(z, first)
    if name == "softplus":
        return F.softplus(z, first, second)
    if name == "sin":
        return torch.sin(first * z)
    if name == "step":
        return z.clamp(-1, 0).floor() + 1
    if name == "softmax":
        return z.softmax(-1)
    if name == "log_softmax":
        return z.log_softmax(-1)
    raise ValueError(f"TorchScript cannot compile the activation {name}")
