"""The one table of activations: names, scalars, torch equivalents and derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten


class Sine(nn.Module):
    """`sin(frequency * x)`, the activation of coordinate networks."""

    def __init__(self, frequency: float = 1.0) -> None:
        super().__init__()
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return _sin(x, self.frequency)

    def extra_repr(self) -> str:
        return f"frequency={self.frequency}"


@dataclass(frozen=True)
class Kind:
    """A table entry. Each callable takes the activation's scalars after its tensors."""

    apply: Callable[..., Tensor]
    apply_in_place: Callable[..., Tensor]
    backward: Callable[..., Tensor]  # (gradient, saved), itself differentiable
    saves: Literal["output", "sum"] | None = None  # what `backward` reads
    instructions: int = 1  # per element on a GPU, for the planner's estimates
    module: type[nn.Module] | None = None
    functions: tuple[Callable[..., Tensor], ...] = ()
    scalars: dict[str, float] = field(default_factory=dict)  # the module's attribute and its default
    kinked: bool = False  # the value or the slope jumps at zero
    elementwise: bool = True
    autocasts_to_float32: bool = False  # on CUDA


def _identity(z: Tensor) -> Tensor:
    return z


def _sin(z: Tensor, frequency: float) -> Tensor:
    return torch.sin(z if frequency == 1 else frequency * z)


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    # aten.silu_backward has no derivative of its own.
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    gate = z.sigmoid()
    return (grad * gate * (1 + z * (1 - gate))).to(grad.dtype)


TABLE: dict[str, Kind] = {
    "identity": Kind(_identity, _identity, _identity, instructions=0, module=nn.Identity),
    "relu": Kind(
        torch.relu,
        torch.relu_,
        lambda grad, y: aten.threshold_backward(grad, y, 0),
        saves="output",
        module=nn.ReLU,
        functions=(torch.relu, torch.relu_, F.relu, Tensor.relu, Tensor.relu_),
        kinked=True,
    ),
    "sigmoid": Kind(
        torch.sigmoid,
        torch.sigmoid_,
        aten.sigmoid_backward,
        saves="output",
        instructions=16,
        module=nn.Sigmoid,
        functions=(
            torch.sigmoid,
            torch.sigmoid_,
            F.sigmoid,
            torch.special.expit,
            Tensor.sigmoid,
            Tensor.sigmoid_,
        ),
    ),
    "tanh": Kind(
        torch.tanh,
        torch.tanh_,
        aten.tanh_backward,
        saves="output",
        instructions=16,
        module=nn.Tanh,
        functions=(torch.tanh, torch.tanh_, F.tanh, Tensor.tanh, Tensor.tanh_),
    ),
    "gelu": Kind(
        F.gelu,
        aten.gelu_.default,
        aten.gelu_backward,
        saves="sum",
        instructions=14,
        module=nn.GELU,
        functions=(F.gelu,),
    ),
    "gelu_tanh": Kind(
        lambda z: F.gelu(z, approximate="tanh"),
        lambda z: aten.gelu_.default(z, approximate="tanh"),
        lambda grad, z: aten.gelu_backward(grad, z, approximate="tanh"),
        saves="sum",
        instructions=16,
    ),
    "silu": Kind(
        F.silu,
        lambda z: F.silu(z, inplace=True),
        _silu_backward,
        saves="sum",
        instructions=16,
        module=nn.SiLU,
        functions=(F.silu,),
    ),
    "leaky_relu": Kind(
        F.leaky_relu,
        F.leaky_relu_,
        lambda grad, z, slope: aten.leaky_relu_backward(grad, z, slope, False),
        saves="sum",
        instructions=3,
        module=nn.LeakyReLU,
        functions=(F.leaky_relu, F.leaky_relu_),
        scalars={"negative_slope": 0.01},
        kinked=True,
    ),
    "elu": Kind(
        F.elu,
        F.elu_,
        lambda grad, z, alpha: aten.elu_backward(grad, alpha, 1, 1, False, z),
        saves="sum",
        instructions=16,
        module=nn.ELU,
        functions=(F.elu, F.elu_),
        scalars={"alpha": 1.0},
        kinked=True,
    ),
    "softplus": Kind(
        F.softplus,
        lambda z, beta, threshold: aten.softplus.out(z, beta, threshold, out=z),
        aten.softplus_backward,
        saves="sum",
        instructions=24,
        module=nn.Softplus,
        functions=(F.softplus,),
        scalars={"beta": 1.0, "threshold": 20.0},
        autocasts_to_float32=True,
    ),
    "sin": Kind(
        _sin,
        lambda z, frequency: (z if frequency == 1 else z.mul_(frequency)).sin_(),
        lambda grad, z, frequency: grad * torch.cos(frequency * z) * frequency,
        saves="sum",
        instructions=16,
        module=Sine,
        functions=(torch.sin, torch.sin_, Tensor.sin, Tensor.sin_),
        scalars={"frequency": 1.0},
    ),
    # Clamping keeps NaN, and flooring has a zero gradient of every order.
    "step": Kind(
        lambda z: z.clamp(-1, 0).floor() + 1,
        lambda z: z.clamp_(-1, 0).floor_().add_(1),
        torch.zeros_like,
        instructions=4,
        kinked=True,
    ),
    "softmax": Kind(
        lambda z: z.softmax(-1),
        lambda z: z.softmax(-1),
        lambda grad, y: y * (grad - (grad * y).sum(-1, keepdim=True)),
        saves="output",
        instructions=16,
        module=nn.Softmax,
        functions=(torch.softmax, F.softmax, Tensor.softmax),
        elementwise=False,
        autocasts_to_float32=True,
    ),
    "log_softmax": Kind(
        lambda z: z.log_softmax(-1),
        lambda z: z.log_softmax(-1),
        lambda grad, y: grad - y.exp() * grad.sum(-1, keepdim=True),
        saves="output",
        instructions=16,
        module=nn.LogSoftmax,
        functions=(torch.log_softmax, F.log_softmax, Tensor.log_softmax),
        elementwise=False,
        autocasts_to_float32=True,
    ),
}


class Activation(NamedTuple):
    """A table entry's name with values for its scalars."""

    name: str
    scalars: tuple[float, ...] = ()

    @property
    def kind(self) -> Kind:
        return TABLE[self.name]

    @property
    def gain(self) -> float:
        """About how much it can magnify a change in its sum: sin(30 z) does so 30 times."""
        return max([1.0, *map(abs, self.scalars)]) if self.name != "softplus" else 1.0

    def apply(self, z: Tensor) -> Tensor:
        return TABLE[self.name].apply(z, *self.scalars)

    def apply_in_place(self, z: Tensor) -> Tensor:
        """May overwrite `z`; use the result."""
        return TABLE[self.name].apply_in_place(z, *self.scalars)

    def backward(self, grad: Tensor, saved: Tensor | None) -> Tensor:
        """The gradient of the sum, from the output's gradient and what `kind.saves` names."""
        backward = TABLE[self.name].backward
        return backward(grad) if saved is None else backward(grad, saved, *self.scalars)

    def __str__(self) -> str:
        return self.name + (f"({', '.join(f'{s:g}' for s in self.scalars)})" if self.scalars else "")


ActivationLike: TypeAlias = str | Activation | Callable[..., Tensor] | None

_BY_NAME = {name: Activation(name, tuple(kind.scalars.values())) for name, kind in TABLE.items()}
IDENTITY = _BY_NAME["identity"]


def recognise(activation: object) -> Activation | None:
    """The entry that a name, module or function means exactly, or None. Subclasses mean nothing."""
    if activation is None:
        return IDENTITY
    if isinstance(activation, str):
        return _BY_NAME.get(activation.lower())
    if isinstance(activation, Activation):
        return activation
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return _BY_NAME["gelu_tanh"]
    is_module = isinstance(activation, nn.Module)
    for name, kind in TABLE.items():
        if not is_module:
            if activation in kind.functions:
                return _BY_NAME[name]
        elif type(activation) is kind.module and (kind.elementwise or getattr(activation, "dim", None) == -1):
            values = [getattr(activation, scalar) for scalar in kind.scalars]
            if all(isinstance(value, (int, float)) for value in values):  # a learned scalar is not constant
                return Activation(name, tuple(float(value) for value in values))
    return None


def resolve(activation: object, argument: str = "activation", *, output: bool = False) -> Activation:
    """Like `recognise`, but raises. Only an `output` activation may span a row."""
    found = recognise(activation)
    if found is not None and (output or TABLE[found.name].elementwise):
        return found
    names = ", ".join(name for name, kind in TABLE.items() if output or kind.elementwise)
    raise ValueError(
        f"{argument} is {activation!r}; expected None, one of {names}, or a function or a module instance"
    )
