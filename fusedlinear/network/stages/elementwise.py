"""Pointwise functions of row values, per-feature parameters and numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.activations import TABLE, Activation, Kind
from fusedlinear.network.stages.base import READ, Argument, Op, TorchForm, bound
from fusedlinear.network.stages.spelling import Operand, Spelling, Term, is_number, is_tensor, with_params
from fusedlinear.network.stages.wiring import columns, same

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


def _comparison(apply: Callable[..., Tensor], test: str) -> Function:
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
    "add_scaled": Function(lambda a, b, alpha: torch.add(a, b, alpha=alpha), "{0} + {2} * {1}", 1),
    "addcmul": Function(
        lambda a, b, c, value: torch.addcmul(a, b, c, value=value), "{0} + {3} * {1} * {2}", 2
    ),
    "addcdiv": Function(
        lambda a, b, c, value: torch.addcdiv(a, b, c, value=value), "{0} + {3} * ({1} / {2})", 6
    ),
    "maximum": Function(torch.maximum, "maximum({0}, {1})"),
    "minimum": Function(torch.minimum, "minimum({0}, {1})"),
    "clamp": Function(
        torch.clamp, "minimum(maximum({0}, {1}), {2})", 2, Tensor.clamp_, absent=(0, -INFINITY, INFINITY)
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
    "softshrink": Function(F.softshrink, "{0} - minimum(maximum({0}, {1} * -1.0), {1})", 3),
    "hardshrink": Function(F.hardshrink, "tl.where(tl.abs({0}) <= {1}, 0.0, {0})", 3, jumps=True),
    "threshold": Function(F.threshold, "tl.where({0} <= {1}, {2}, {0})", 2, torch.threshold_, jumps=True),
    "prelu": Function(F.prelu, "tl.where({0} > 0, {0}, {0} * {1})", 3),
    "batch_norm": Function(
        _batch_norm, "({0} - {1}) * ({3} / sqrt({2} + {5})) + {4}", 2, absent=(0, 0, 0, 1, 0)
    ),
    "where": Function(torch.where, "tl.where({0} != 0, {1}, {2})", 2),
    "gt": _comparison(torch.gt, "{0} > {1}"),
    "ge": _comparison(torch.ge, "{0} >= {1}"),
    "lt": _comparison(torch.lt, "{0} < {1}"),
    "le": _comparison(torch.le, "{0} <= {1}"),
    **{
        name: Function(operator.methodcaller("to", getattr(torch, name)), f"widen(cast({{0}}, tl.{name}))")
        for name in CASTS
    },
}

# The powers that torch, too, computes without a logarithm.
POWERS = {
    1: Function(operator.pow, "{0}", 0),
    2: Function(operator.pow, "{0} * {0}", 1),
    3: Function(operator.pow, "{0} * {0} * {0}", 2),
    0.5: FUNCTIONS["sqrt"],
    -0.5: FUNCTIONS["rsqrt"],
    -1: FUNCTIONS["reciprocal"],
    -2: Function(operator.pow, "1.0 / ({0} * {0})", 6),
}


@dataclass(frozen=True)
class Elementwise(Op):
    """An entry of FUNCTIONS. Reads broadcast and promote as in torch; a parameter is a vector of features."""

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
            return POWERS[self.arguments[1]]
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


ADD, MULTIPLY = Elementwise("add", (READ, READ)), Elementwise("mul", (READ, READ))  # of two reads


def pointwise(name: str, *values: Any) -> Term | None:
    """The function `name` of tensors, terms and numbers."""
    reads = [each for each in values if isinstance(each, Term) or is_tensor(each)]
    if not reads or not all(each in reads or each is None or is_number(each) for each in values):
        return None
    op = Elementwise(name, tuple(READ if each in reads else each for each in values))
    # Tensors that stages hold in another shape, such as sums without `keepdim`, are combined in that shape.
    operands = [each for each in reads if isinstance(each, Operand)]
    if len(operands) == len(reads):
        layouts = {(each.held, each.shape) for each in operands if each.rank}
        if len(layouts) == 1 and (view := layouts.pop()[0]):
            held = tuple(each.viewed(view) if each.rank else each for each in operands)
            return Term(op, held, axis=view.args[0], view=view)
    return Term(op, tuple(reads))


def _with_scalars(name: str, /, **defaults: Any) -> Spelling:
    """For `name(input, *scalars)`, where the scalars have these keywords and defaults."""

    def spelling(result: Operand, input: Operand, *args: Any, **kwargs: Any) -> Term | None:
        scalars = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if max(len(args), len(scalars)) > len(defaults) or not all(map(is_number, scalars.values())):
            return None
        return pointwise(name, input, *map(float, scalars.values()))

    return spelling


def _binary(name: str, result: Operand, input: Any, other: Any) -> Term | None:
    return pointwise(name, input, other)


def _arithmetic(name: str, result: Operand, input: Any, other: Any) -> Term | None:
    """It also takes a float that changes from call to call."""
    if name in ("add", "mul") and not is_tensor(input):
        input, other = other, input  # as Python's reflected operators do
    if not any(isinstance(each, Operand) and each.is_number for each in (input, other)):
        return pointwise(name, input, other)
    # Such a float is passed as a 0-d tensor, which promotes like a number only beside a tensor of rank 1+.
    tensor = input if is_tensor(input) else other
    if not (is_tensor(tensor) and tensor.rank and tensor.dtype == result.dtype):
        return None
    if result.dtype.itemsize < 4 and (name == "pow" or tensor is other):  # torch would round it to 16 bits
        return None
    return Term(Elementwise(name, (READ, READ)), (input, other))


def _sum(name: str, result: Operand, input: Any, other: Any, *, alpha: Any = 1) -> Term | None:
    if alpha == 1:
        return _arithmetic(name, result, input, other)
    if not (is_number(alpha) and is_tensor(input)):
        return None
    return pointwise("add_scaled", input, other, alpha if name == "add" else -alpha)


def _divide(result: Operand, input: Any, other: Any, *, rounding_mode: Any = None) -> Term | None:
    # `1 / x` takes a reciprocal, which autocast widens. `torch.div(1, x)` does not.
    return _arithmetic("div", result, input, other) if rounding_mode is None and is_tensor(input) else None


def _added(
    name: str, result: Operand, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1
) -> Term | None:
    return pointwise(name, input, tensor1, tensor2, value) if is_number(value) else None


def _gelu(result: Operand, input: Operand, approximate: Any = "none") -> Term | None:
    return pointwise("gelu" if approximate == "none" else "gelu_tanh", input)


def _extreme(name: str, result: Operand, input: Operand, other: Any) -> Term | None:
    return pointwise(name, input, other) if is_tensor(result) and is_tensor(other) else None


def _rrelu(
    result: Operand, input: Operand, lower: Any = 1 / 8, upper: Any = 1 / 3, training: Any = False
) -> Term | None:
    if training or not (is_number(lower) and is_number(upper)):
        return None
    return pointwise("leaky_relu", input, (lower + upper) / 2)


def _tanhshrink(result: Operand, input: Operand) -> Term:
    return Term(Elementwise("sub", (READ, READ)), (input, Term(Elementwise("tanh"), (input,))))


def _glu(result: Operand, input: Operand, dim: Any = -1) -> Term | None:
    axis = input.axis(dim)
    if axis is None or not isinstance(half := result.shape[axis], int):
        return None
    value, gate = columns(input, axis, slice(half)), columns(input, axis, slice(half, None))
    if value is None or gate is None:
        return None
    return Term(MULTIPLY, (value, Term(Elementwise("sigmoid"), (gate,))), axis=axis)


def _prelu(result: Operand, input: Operand, weight: Operand) -> Term | None:
    if weight.rank != 1:
        return None
    return with_params(
        Elementwise, "prelu", input, (weight,), (), None if weight.shape == (1,) else input.axis(1)
    )


def _batch_norm_in_eval(
    result: Operand,
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Term | None:
    if training is not False or running_mean is None or running_var is None or input.rank < 2:
        return None
    params = (running_mean, running_var, weight, bias)
    return with_params(Elementwise, "batch_norm", input, params, (eps,), input.axis(1))


def cast(x: Operand | Term, dtype: torch.dtype) -> Term | None:
    name = str(dtype).removeprefix("torch.")
    return pointwise(name, x) if name in CASTS else None


def _to(result: Operand, input: Any, *args: Any, **kwargs: Any) -> Term | None:
    if isinstance(input, Term):  # a comparison
        return (
            None
            if any(each.device != result.device for each in input.operands())
            else cast(input, result.dtype)
        )
    if input.dtype == result.dtype:
        return same(result, input)
    is_plain = (
        input.device == result.device and input.dtype != torch.float64 and "memory_format" not in kwargs
    )
    return cast(input, result.dtype) if is_plain else None


_UNARY = (
    *("neg", "abs", "square", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10"),
    *("log1p", "cos", "sinh", "cosh", "asinh", "atan", "atanh", "erf", "floor", "ceil", "round", "sign"),
    *("relu", "sigmoid", "tanh", "silu", "mish", "selu", "hardsigmoid", "hardswish", "softsign"),
    *("logsigmoid", "step"),
)
COMPARISONS = ("gt", "ge", "lt", "le")
SPELLINGS: dict[str, Spelling] = {
    **{name: _with_scalars(name) for name in _UNARY},
    **{name: _with_scalars(name, **TABLE[name].scalars) for name in ("leaky_relu", "elu", "softplus")},
    **{name: _with_scalars(name, lambd=0.5) for name in ("softshrink", "hardshrink")},
    **{name: partial(_binary, name) for name in ("maximum", "minimum", "atan2", *COMPARISONS)},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_added, name) for name in ("addcmul", "addcdiv")},
    **dict.fromkeys(("to", "type", "type_as", "float", "half", "bfloat16", "double"), _to),
    "celu": _with_scalars("celu", alpha=1.0),
    "hardtanh": _with_scalars("hardtanh", min_val=-1.0, max_val=1.0),
    "threshold": _with_scalars("threshold", threshold=None, value=None),
    "relu6": lambda result, input: pointwise("hardtanh", input, 0.0, 6.0),
    "sin": lambda result, input: pointwise("sin", input, 1.0),
    "Sine.sin": _with_scalars("sin", frequency=1.0),
    "gelu": _gelu,
    "rrelu": _rrelu,
    "tanhshrink": _tanhshrink,
    "glu": _glu,
    "prelu": _prelu,
    "F.batch_norm": _batch_norm_in_eval,
    "mul": partial(_arithmetic, "mul"),
    "truediv": partial(_arithmetic, "div"),
    "div": _divide,
    "rsub": lambda result, input, other: _arithmetic("sub", result, other, input),
    "pow": lambda result, input, exponent: _arithmetic("pow", result, input, exponent),
    "max": partial(_extreme, "maximum"),
    "min": partial(_extreme, "minimum"),
    "clamp": lambda result, input, min=None, max=None: pointwise("clamp", input, min, max),
    "clamp_min": lambda result, input, min: pointwise("clamp", input, min, None),
    "clamp_max": lambda result, input, max: pointwise("clamp", input, None, max),
    "lerp": lambda result, input, end, weight: pointwise("lerp", input, end, weight),
    "where": lambda result, condition, input, other: pointwise("where", condition, input, other),
    "Tensor.where": lambda result, input, condition, other: pointwise("where", condition, input, other),
    "masked_fill": lambda result, input, mask, value: (
        pointwise("where", mask, value, input) if is_number(value) else None
    ),
}
_SYNONYMS = {
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"absolute": "abs", "clip": "clamp", "expit": "sigmoid", "arctan": "atan", "arctan2": "atan2"},
    **{"arcsinh": "asinh", "arctanh": "atanh", "greater": "gt", "greater_equal": "ge", "less": "lt"},
    "less_equal": "le",
}
SPELLINGS |= {synonym: SPELLINGS[name] for synonym, name in _SYNONYMS.items()}
