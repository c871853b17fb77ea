"""Stages that need a whole row: a statistic of its features, or the row normalised by some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.stages.base import READ, Argument, Op, TorchForm, bound
from fusedlinear.network.stages.spelling import Operand, Spelling, Term, View, with_params


class Reduction(NamedTuple):
    apply: Callable[..., Tensor]  # of the features' axis, then the arguments
    statistics: str  # the function in fusedlinear_kernels.reductions that gives a row's {first} and {second}
    formula: str  # as for an elementwise function
    instructions: int
    keeps_width: bool = False  # otherwise the result is one column
    absent: tuple[float, ...] = ()  # what the formula takes for each argument that is None


def _with_keepdim(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda axis, x: function(x, dim=axis, keepdim=True)


def _with_correction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda axis, x, correction: function(x, axis, correction=correction, keepdim=True)


REDUCTIONS = {
    "softmax": Reduction(
        lambda axis, x: x.softmax(axis),
        "peak_and_mass",
        "tl.exp({0} - {first}) / {second}",
        16,
        keeps_width=True,
    ),
    "log_softmax": Reduction(
        lambda axis, x: x.log_softmax(axis),
        "peak_and_mass",
        "{0} - {first} - log({second})",
        10,
        keeps_width=True,
    ),
    # These two are over the last axis only. Their arguments are x, the parameters and eps.
    "layer_norm": Reduction(
        lambda axis, x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
        "mean_and_variance",
        "({0} - {first}) * rsqrt({second} + {3}) * {1} + {2}",
        8,
        keeps_width=True,
        absent=(0, 1, 0),
    ),
    "rms_norm": Reduction(
        lambda axis, x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
        "sum_and_squares",
        "{0} * rsqrt({second} / {width} + {2}) * {1}",
        5,
        keeps_width=True,
        absent=(0, 1),
    ),
    "normalize": Reduction(
        lambda axis, x, eps: F.normalize(x, 2.0, axis, eps),
        "sum_and_squares",
        "{0} / maximum(sqrt({second}), {1})",
        7,
        keeps_width=True,
    ),
    "sum": Reduction(_with_keepdim(torch.sum), "sum_and_squares", "{first}", 2),
    "mean": Reduction(_with_keepdim(torch.mean), "sum_and_squares", "{first} / {width}", 2),
    "norm": Reduction(_with_keepdim(torch.linalg.vector_norm), "sum_and_squares", "sqrt({second})", 2),
    "var": Reduction(
        _with_correction(torch.var),
        "mean_and_variance",
        "{second} * {width} / maximum({width} - {1}, 0.0)",
        5,
    ),
    "std": Reduction(
        _with_correction(torch.std),
        "mean_and_variance",
        "sqrt({second} * {width} / maximum({width} - {1}, 0.0))",
        5,
    ),
    "amax": Reduction(_with_keepdim(torch.amax), "largest_and_least", "{first}", 2),
    "amin": Reduction(_with_keepdim(torch.amin), "largest_and_least", "{second}", 2),
}


@dataclass(frozen=True)
class Reduce(Op):
    """An entry of REDUCTIONS, over the features of its one read."""

    name: str
    arguments: tuple[Argument, ...] = (READ,)

    @property
    def on_device(self) -> Reduction:
        return REDUCTIONS[self.name]

    def width(self, reads: Sequence[int], params: Sequence[tuple[int, ...]]) -> int:
        return reads[0] if self.on_device.keeps_width else 1

    def torch_form(self, axis: int) -> TorchForm:
        return bound(partial(self.on_device.apply, axis), self.arguments)

    @property
    def instructions(self) -> int:
        return self.on_device.instructions

    def __str__(self) -> str:
        return self.name


def _along(name: str, x: Operand, dim: Any, *numbers: Any, keepdim: Any = True) -> Term | None:
    axis = x.axis(dim)
    term = None if axis is None else with_params(Reduce, name, x, (), numbers, axis)
    if term is None or axis is None or keepdim:
        return term
    return replace(term, view=View("unsqueeze", (axis,)))


def _softmax(name: str, result: Operand, input: Operand, dim: Any, dtype: Any = None) -> Term | None:
    is_uncast = dtype is None or dtype == input.dtype == torch.float32
    return _along(name, input, dim) if is_uncast else None


def _functional_softmax(
    name: str, result: Operand, input: Operand, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Term | None:
    return _softmax(name, result, input, dim, dtype)


def _statistic(name: str, result: Operand, input: Operand, dim: Any, keepdim: Any = False) -> Term | None:
    return _along(name, input, dim, keepdim=keepdim)


def _deviation(
    name: str,
    result: Operand,
    input: Operand,
    dim: Any,
    unbiased: Any = True,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Term | None:
    return _along(
        name, input, dim, int(bool(unbiased)) if correction is None else correction, keepdim=keepdim
    )


def _norm(
    result: Operand, input: Operand, p: Any = 2, dim: Any = None, keepdim: Any = False, *, ord: Any = 2
) -> Term | None:
    return _along("norm", input, dim, keepdim=keepdim) if {p, ord} <= {2, "fro", None} else None


def _normalize(result: Operand, input: Operand, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Term | None:
    return _along("normalize", input, dim, eps) if p == 2 else None


def _layer_norm(
    result: Operand,
    input: Operand,
    normalized_shape: Any,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: Any = 1e-5,
) -> Term | None:
    if isinstance(normalized_shape, (tuple, list)) and len(normalized_shape) != 1:
        return None
    return with_params(Reduce, "layer_norm", input, (weight, bias), (eps,), -1)


def _rms_norm(
    result: Operand, input: Operand, normalized_shape: Any, weight: Operand | None = None, eps: Any = None
) -> Term | None:
    if isinstance(normalized_shape, (tuple, list)) and len(normalized_shape) != 1:
        return None
    if eps is None:  # torch takes that of the dtype in which it sums
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return with_params(Reduce, "rms_norm", input, (weight,), (eps,), -1)


# `max(dim)` is not `amax`: at a tie it gives the whole gradient to one element.
SPELLINGS: dict[str, Spelling] = {
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    **{f"F.{name}": partial(_functional_softmax, name) for name in ("softmax", "log_softmax")},
    **{name: partial(_statistic, name) for name in ("sum", "mean", "amax", "amin")},
    **{name: partial(_deviation, name) for name in ("var", "std")},
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
