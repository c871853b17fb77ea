"""Modules that hold the parameters of a fused layer or MLP."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlinear import scripting
from fusedlinear.activations import IDENTITY, ActivationLike, resolve
from fusedlinear.dispatch import run
from fusedlinear.functional import chain_activations, linear
from fusedlinear.private import linear_parameters, own_parameters
from fusedlinear.spec import Spec


def _check_width(argument: str, width: object) -> None:
    if not isinstance(width, Integral) or int(width) < 0:
        raise ValueError(f"{argument} is {width!r}; expected a whole number, 0 or more")


def _check_bias(bias: object) -> None:
    if isinstance(bias, (str, Tensor)) or callable(bias):
        raise TypeError(f"bias is {bias!r}; expected True or False (an activation is passed by keyword)")


class FusedLinear(nn.Module):
    """nn.Linear and an activation, with nn.Linear's parameters, initial values and state_dict keys.

    It is not a subclass of nn.Linear: LoRA and quantisation tools would add their term after the
    activation, or drop the activation.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationLike = None,
    ) -> None:
        super().__init__()
        _check_width("in_features", in_features)
        _check_width("out_features", out_features)
        _check_bias(bias)
        self.in_features, self.out_features = in_features, out_features
        self.activation = resolve(activation)
        layer = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = layer.weight
        self.bias: nn.Parameter | None
        self.register_parameter("bias", layer.bias)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripting.activate(F.linear(input, self.weight, self.bias), self._script_activation)
        else:  # TorchScript compiles whatever follows an `if`, but not a branch that it cannot take
            return linear(input, *own_parameters(self), self.activation)

    def __prepare_scriptable__(self) -> FusedLinear:
        self._script_activation = scripting.scriptable(self.activation)
        return self

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, activation={self.activation}"  # type: ignore[arg-type]


class FusedMLP(nn.Module):
    """An MLP with the initial values and state_dict keys of `nn.Sequential(Linear, Act, Linear, ...)`.

    `widths` runs from input to output. If a layer has been hooked or wrapped, the layers run one by one.
    """

    __jit_unused_properties__ = ("layers",)

    def __init__(
        self,
        widths: Sequence[int],
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        output_activation: ActivationLike = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(widths, Integral) or len(widths) < 2:
            raise ValueError(f"widths is {widths!r}; expected the input width, then each layer's width")
        for index, width in enumerate(widths):
            _check_width(f"widths[{index}]", width)
        _check_bias(bias)
        self.widths = tuple(widths)
        self.activations = chain_activations(len(widths) - 1, activation, output_activation)
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            self.add_module(str(2 * index), nn.Linear(inputs, outputs, bias, device, dtype))

    @property
    def layers(self) -> list[nn.Module]:
        """The nn.Linear modules, first to last."""
        return [getattr(self, str(2 * index)) for index in range(len(self.activations))]

    def reset_parameters(self) -> None:
        for layer in self.layers:
            layer.reset_parameters()  # type: ignore[operator]

    def __prepare_scriptable__(self) -> FusedMLP:
        self._script_activations = [scripting.scriptable(each) for each in self.activations]
        return self

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            for index, layer in enumerate(self.children()):
                input = scripting.activate(layer(input), self._script_activations[index])
            return input
        else:
            return self._run(input)

    def _run(self, x: Tensor) -> Tensor:
        found = linear_parameters(self)
        if found is not None and len(found[1]) == len(self.activations):
            return run(Spec(self.activations, found[1]), x, found[0])
        for layer, activation in zip(self.layers, self.activations, strict=True):
            x = activation.apply(layer(x))
        return x

    def extra_repr(self) -> str:
        shown = self.activations[:-1] if self.activations[-1] == IDENTITY else self.activations
        return f"activations=[{', '.join(map(str, shown))}]"
