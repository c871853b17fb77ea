"""Pointwise functions of row values, per-feature parameters and numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.activations import TABLE, Activation, Kind
from fusedlinear.network.stages.base import READ, Argument, Op, TorchForm, bound

CASTS = ("float16", "bfloat16", "float32")


class Function(NamedTuple):
    apply: Callable[..., Tensor]  # takes its arguments by position
    # Triton source in float32, or float64 for float64. {0} is the first argument, {grade} is how finely the
    # result is stored, and the names are those of fusedlinear_kernels.pointwise. A truth value is 0 or 1.
    formula: str
    instructions: int = 1
    in_place: Callable[..., Tensor] | None = None
    absent: tuple[float, ...] = ()  # what the formula takes for each argument that is None
    jumps: bool = False  # the value is discontinuous, so a rounding can change it by much


def _named(name: str, kind: Kind) -> Function:
    scalars = "".join(f"{{{at}}}, " for at in range(1, 1 + len(kind.scalars)))
    formula = f"{name}({{0}}, ({scalars}), {{grade}})"
    return Function(kind.apply, formula, kind.instructions, kind.apply_in_place, jumps=name == "step")


def _unary(name: str, formula: str, instructions: int, jumps: bool = False) -> Function:
    return Function(getattr(torch, name), formula, instructions, getattr(Tensor, f"{name}_"), jumps=jumps)


def _truth(apply: Callable[..., Tensor], test: str) -> Function:
    return Function(apply, f"tl.where({test}, 1.0, 0.0)", 2, jumps=True)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


INFINITY = float("inf")
FUNCTIONS: dict[str, Function] = {
    **{name: _named(name, kind) for name, kind in TABLE.items() if kind.elementwise},
    "add": Function(operator.add, "{0} + {1}", 1, Tensor.add_),
    "sub": Function(operator.sub, "{0} - {1}", 1, Tensor.sub_),
    "mul": Function(operator.mul, "{0} * {1}", 1, Tensor.mul_),
    "div": Function(operator.truediv, "{0} / {1}", 5, Tensor.div_),
    "pow": Function(operator.pow, "power({0}, {1})", 60, Tensor.pow_),
    "maximum": Function(torch.maximum, "maximum({0}, {1})"),
    "minimum": Function(torch.minimum, "minimum({0}, {1})"),
    "clamp": Function(
        torch.clamp, "minimum(maximum({0}, {1}), {2})", 2, Tensor.clamp_, (0, -INFINITY, INFINITY)
    ),
    "lerp": Function(torch.lerp, "lerp({0}, {1}, {2})", 5),
    "atan2": Function(torch.atan2, "atan2({0}, {1})", 40, jumps=True),
    "neg": _unary("neg", "{0} * -1.0", 1),
    "abs": _unary("abs", "tl.abs({0})", 1),
    "square": _unary("square", "{0} * {0}", 1),
    "reciprocal": _unary("reciprocal", "1.0 / {0}", 5),
    "sqrt": _unary("sqrt", "sqrt({0})", 8),
    "rsqrt": _unary("rsqrt", "rsqrt({0})", 4),
    "exp": _unary("exp", "exp({0})", 8),
    "exp2": _unary("exp2", "exp2({0})", 4),
    "expm1": _unary("expm1", "expm1({0})", 20),
    "log": _unary("log", "log({0})", 20),
    "log2": _unary("log2", "log2({0})", 20),
    "log10": _unary("log10", "log10({0})", 20),
    "log1p": _unary("log1p", "log1p({0})", 24),
    "cos": _unary("cos", "cos({0})", 16),
    "sinh": _unary("sinh", "sinh({0})", 24),
    "cosh": _unary("cosh", "cosh({0})", 12),
    "asinh": _unary("asinh", "asinh({0})", 40),
    "atan": _unary("atan", "atan({0})", 24),
    "atanh": _unary("atanh", "atanh({0})", 30),
    "erf": _unary("erf", "tl.erf({0})", 24),
    "floor": _unary("floor", "tl.floor({0})", 4, jumps=True),
    "ceil": _unary("ceil", "tl.ceil({0})", 4, jumps=True),
    "round": _unary("round", "rint({0})", 4, jumps=True),
    "sign": _unary("sign", "sign({0})", 4, jumps=True),
    "mish": Function(F.mish, "mish({0})", 16, lambda z: F.mish(z, inplace=True)),
    "celu": Function(F.celu, "celu({0}, {1}, {grade})", 18, F.celu_),
    "selu": Function(F.selu, "selu({0}, {grade})", 17, F.selu_),
    "hardtanh": Function(F.hardtanh, "minimum(maximum({0}, {1}), {2})", 2, F.hardtanh_),
    "hardsigmoid": Function(F.hardsigmoid, "hardsigmoid({0})", 4),
    "hardswish": Function(F.hardswish, "{0} * hardsigmoid({0})", 5),
    "softsign": Function(F.softsign, "{0} / (1.0 + tl.abs({0}))", 6),
    "logsigmoid": Function(F.logsigmoid, "logsigmoid({0})", 32),
    "prelu": Function(F.prelu, "tl.where({0} > 0, {0}, {0} * {1})", 3),
    "batch_norm": Function(
        _batch_norm, "({0} - {1}) * ({3} / sqrt({2} + {5})) + {4}", 2, None, (0, 0, 0, 1, 0)
    ),
    "where": Function(torch.where, "tl.where({0} != 0, {1}, {2})", 2),
    "gt": _truth(torch.gt, "{0} > {1}"),
    "ge": _truth(torch.ge, "{0} >= {1}"),
    "lt": _truth(torch.lt, "{0} < {1}"),
    "le": _truth(torch.le, "{0} <= {1}"),
    **{
        name: Function(operator.methodcaller("to", getattr(torch, name)), f"widen(cast({{0}}, tl.{name}))")
        for name in CASTS
    },
}

# The powers that torch, too, computes without a logarithm.
POWERS = {
    2: Function(operator.pow, "{0} * {0}", 1),
    3: Function(operator.pow, "{0} * {0} * {0}", 2),
    0.5: FUNCTIONS["sqrt"],
    -0.5: FUNCTIONS["rsqrt"],
    -1: FUNCTIONS["reciprocal"],
    -2: Function(operator.pow, "1.0 / ({0} * {0})", 6),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """An entry of FUNCTIONS. Its reads broadcast and promote as in torch; a parameter is one vector of features."""

    name: str
    arguments: tuple[Argument, ...] = (READ,)

    @staticmethod
    def of(activation: Activation) -> Elementwise:
        return Elementwise(activation.name, (READ, *activation.scalars))

    @property
    def activation(self) -> Activation | None:
        """The named activation that this is, if any."""
        first, *scalars = self.arguments
        if self.name in TABLE and first == READ and all(isinstance(each, (int, float)) for each in scalars):
            return Activation(self.name, tuple(map(float, scalars)))  # type: ignore[arg-type]
        return None

    @property
    def on_device(self) -> Function:
        if self.name == "pow" and self.arguments[1] in POWERS:
            return POWERS[self.arguments[1]]  # type: ignore[index]
        return FUNCTIONS[self.name]

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return max(reads) if all(reads) else 0

    def torch_form(self, axis: int) -> TorchForm:
        return bound(FUNCTIONS[self.name].apply, self.arguments)

    def in_place_form(self) -> TorchForm | None:
        function = FUNCTIONS[self.name].in_place
        return None if function is None or self.arguments[0] != READ else bound(function, self.arguments)

    @property
    def instructions(self) -> int:
        return self.on_device.instructions

    @property
    def is_view(self) -> bool:
        return self.name in CASTS or self.name == "identity"  # torch hands back a tensor that needs no change

    def __str__(self) -> str:
        return str(self.activation or self.name)
