"""Modules that hold the parameters of a fused layer or MLP."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlinear.activations import IDENTITY, Activation, ActivationLike
from fusedlinear.conversion import custom
from fusedlinear.functional import chain_activations, linear, named_or_callable
from fusedlinear.integration import scripting
from fusedlinear.integration.dispatch import run
from fusedlinear.network.chain import Chain
from fusedlinear.runtime.private import is_untouched, linear_parameters, own_parameters

M = TypeVar("M", bound="_HasActivations")


def _check_width(argument: str, width: object) -> None:
    if not isinstance(width, Integral) or int(width) < 0:
        raise ValueError(f"{argument} is {width!r}; expected a whole number, 0 or more")


def _check_bias(bias: object) -> None:
    if isinstance(bias, (str, Tensor)) or callable(bias):
        raise TypeError(f"bias is {bias!r}; expected True or False (an activation is passed by keyword)")


def _name(activation: object) -> str:
    if isinstance(activation, Activation):
        return str(activation)
    return getattr(activation, "__name__", type(activation).__name__)


def _scriptable(activation: object) -> Any:
    if not isinstance(activation, Activation):
        raise TypeError(
            f"TorchScript takes only named activations, and this one is {activation!r}; "
            "use torch.export, or script an nn.Sequential"
        )
    return scripting.scriptable(activation)


class _HasActivations(nn.Module):
    """Tools such as captum's DeepLift hook activation modules through `apply`. Named ones have none."""

    _hooked = cast(tuple[Any, ...], ())  # the activations, with a module in the place of each named one

    def _own_activations(self) -> Sequence[custom.AnyActivation]:
        raise NotImplementedError

    def _is_hooked(self) -> bool:
        return not all(is_untouched(each) for each in self._hooked if isinstance(each, nn.Module))

    def apply(self: M, fn: Callable[[nn.Module], None]) -> M:
        """Also shows `fn` a module for each named activation. Those are called while one has a hook."""
        own = self._own_activations()
        shown: Any = (
            self._hooked if self._is_hooked() else tuple(custom.as_module(each) or each for each in own)
        )
        for activation, module in zip(own, shown, strict=True):
            if module is not activation:
                fn(module)
        self._hooked = shown
        if not self._is_hooked():
            del self._hooked
        return super().apply(fn)


class FusedLinear(_HasActivations):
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
        layer = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = layer.weight
        self.bias: nn.Parameter | None
        self.register_parameter("bias", layer.bias)
        self.activation = named_or_callable(activation)  # a module becomes a child

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return scripting.activate(F.linear(input, self.weight, self.bias), self._script_activation)
        else:  # TorchScript compiles whatever follows an `if`, but not a branch that it cannot take
            if self._hooked and self._is_hooked():
                return custom.activate(self._hooked[0], linear(input, *own_parameters(self)))
            return linear(input, *own_parameters(self), self.activation)

    def _own_activations(self) -> Sequence[custom.AnyActivation]:
        return (self.activation,)

    def __prepare_scriptable__(self) -> FusedLinear:
        self._script_activation = _scriptable(self.activation)
        return self

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, activation={_name(self.activation)}"  # type: ignore[arg-type]


class FusedMLP(_HasActivations):
    """An MLP with the initial values and state_dict keys of `nn.Sequential(Linear, Act, Linear, ...)`.

    `widths` runs from input to output. If a layer has been hooked or wrapped, the layers run one by one.
    An activation module with no name of ours is a child too, at its index in that Sequential.
    """

    __jit_unused_properties__ = ("layers",)
    _has_callables = False  # among its activations; a model that was stored without this attribute has none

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
            if isinstance(module := self.activations[index], nn.Module):
                self.add_module(str(2 * index + 1), module)
        self._has_callables = not all(isinstance(each, Activation) for each in self.activations)

    @property
    def layers(self) -> list[nn.Module]:
        """The nn.Linear modules, first to last."""
        return [getattr(self, str(2 * index)) for index in range(len(self.activations))]

    def reset_parameters(self) -> None:
        for layer in self.layers:
            layer.reset_parameters()  # type: ignore[operator]

    def __prepare_scriptable__(self) -> FusedMLP:
        self._script_activations = [_scriptable(each) for each in self.activations]
        return self

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            for index, layer in enumerate(self.children()):
                input = scripting.activate(layer(input), self._script_activations[index])
            return input
        else:
            return self._run(input)

    def _own_activations(self) -> Sequence[custom.AnyActivation]:
        """A child may have been replaced, as it is in each replica of nn.DataParallel."""
        return [
            getattr(self, str(2 * index + 1)) if isinstance(each, nn.Module) else each
            for index, each in enumerate(self.activations)
        ]

    def _run(self, x: Tensor) -> Tensor:
        if self._hooked and self._is_hooked():
            return self._run_one_by_one(x, self._hooked)
        if self._has_callables:
            return self._run_with_callables(x)
        found = linear_parameters(self)
        if found is not None and len(found[1]) == len(self.activations):
            return run(Chain(self.activations, found[1]), x, found[0])  # type: ignore[arg-type]
        return self._run_one_by_one(x, self.activations)

    def _run_with_callables(self, x: Tensor) -> Tensor:
        if (y := custom.run_again(self, x)) is not None:
            return y
        activations, layers = self._own_activations(), self.layers
        if not all(type(layer) is nn.Linear and is_untouched(layer) for layer in layers):
            return self._run_one_by_one(x, activations)
        parts = [(*own_parameters(layer), each) for layer, each in zip(layers, activations, strict=True)]
        return custom.run(x, parts, mlp=self)

    def _run_one_by_one(self, x: Tensor, activations: Sequence[custom.AnyActivation]) -> Tensor:
        for layer, activation in zip(self.layers, activations, strict=True):
            x = custom.activate(activation, layer(x))
        return x

    def extra_repr(self) -> str:
        shown = self.activations[:-1] if self.activations[-1] == IDENTITY else self.activations
        return f"activations=[{', '.join(map(_name, shown))}]"
