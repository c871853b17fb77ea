"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fusedlinear.activations import IDENTITY, Activation, ActivationLike, recognise, resolve
from fusedlinear.conversion import custom
from fusedlinear.conversion.custom import AnyActivation
from fusedlinear.integration.dispatch import run
from fusedlinear.network.chain import Chain


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: ActivationLike = None
) -> Tensor:
    """`activation(x @ weight.T + bias)` for x of shape `(*, in)` and weight of shape `(out, in)`."""
    found = named_or_callable(activation)
    if not isinstance(found, Activation):
        return custom.run(x, [(weight, bias, found)])
    chain = Chain((found,), (bias is not None,))
    return run(chain, x, (weight,) if bias is None else (weight, bias))


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    activation: ActivationLike | Sequence[ActivationLike] = "relu",
    output_activation: ActivationLike = None,
) -> Tensor:
    """A chain of linear layers, with `activation` after each but the last.

    `activation` may be a sequence, one for each hidden layer. `output_activation` follows the last layer,
    and may also be "softmax" or "log_softmax", over the last axis.
    """
    if isinstance(weights, Tensor) and weights.dim() != 3:
        raise TypeError("weights is a single tensor; expected a sequence with one weight for each layer")
    depth = len(weights)
    if depth == 0:
        raise ValueError("weights is empty; expected one weight for each layer")
    if biases is None:
        biases = (None,) * depth
    elif len(biases) != depth:
        raise ValueError(
            f"biases has {len(biases)} entries; expected {depth}, a bias or None for each weight"
        )
    return _run(chain_activations(depth, activation, output_activation), x, weights, biases)


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: ActivationLike = "silu",
) -> Tensor:
    """`activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)`.

    silu gives SwiGLU, gelu GEGLU, relu ReGLU and sigmoid GLU.
    """
    return _run(
        (named_or_callable(activation), IDENTITY),
        x,
        (gate_weight, up_weight),
        (gate_bias, up_bias),
        gated=True,
    )


def named_or_callable(
    activation: object, argument: str = "activation", *, output: bool = False
) -> AnyActivation:
    """The named activation that `activation` means, or else the function or the module itself."""
    found = recognise(activation)
    if found is not None and (output or found.kind.elementwise):
        return found
    if callable(activation) and not isinstance(activation, type):
        return activation
    return resolve(activation, argument, output=output)  # which raises


def chain_activations(
    depth: int, activation: ActivationLike | Sequence[ActivationLike], output_activation: ActivationLike
) -> tuple[AnyActivation, ...]:
    """One activation for each of `depth` layers, from the arguments of `mlp`."""
    last = named_or_callable(output_activation, "output_activation", output=True)
    if isinstance(activation, (str, Activation)) or not isinstance(activation, Sequence):
        return (named_or_callable(activation),) * (depth - 1) + (last,)
    if len(activation) != depth - 1:
        raise ValueError(
            f"activation has {len(activation)} entries; expected {depth - 1}, one for each hidden layer"
        )
    return (*[named_or_callable(each, f"activation[{index}]") for index, each in enumerate(activation)], last)


def _run(
    activations: tuple[AnyActivation, ...],
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gated: bool = False,
) -> Tensor:
    params, biased = [], []
    for weight, bias, activation in zip(weights, biases, activations, strict=True):
        if not isinstance(activation, Activation):
            return custom.run(x, list(zip(weights, biases, activations, strict=True)), gated)
        params.append(weight)
        biased.append(bias is not None)
        if bias is not None:
            params.append(bias)
    return run(Chain(activations, tuple(biased), gated), x, params)  # type: ignore[arg-type]
