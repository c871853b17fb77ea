"""Stages that need a whole row: a statistic of its features, or the row normalised by some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlinear.network.stages.base import READ, Argument, Op, TorchForm, bound


class Reduction(NamedTuple):
    apply: Callable[..., Tensor]  # of the features' axis, then the arguments
    statistics: (
        str  # the function in fusedlinear_kernels.reductions that gives {first} and {second} for a row
    )
    formula: str  # as for an elementwise function
    instructions: int
    keeps_width: bool = False  # otherwise the result is one column
    absent: tuple[float, ...] = ()  # what the formula takes for each argument that is None


def _kept(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda axis, x: function(x, dim=axis, keepdim=True)


def _spread(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda axis, x, correction: function(x, axis, correction=correction, keepdim=True)


REDUCTIONS = {
    "softmax": Reduction(
        lambda axis, x: x.softmax(axis), "peak_and_mass", "tl.exp({0} - {first}) / {second}", 16, True
    ),
    "log_softmax": Reduction(
        lambda axis, x: x.log_softmax(axis), "peak_and_mass", "{0} - {first} - log({second})", 10, True
    ),
    # These two are over the last axis only. Their arguments are x, the parameters and eps.
    "layer_norm": Reduction(
        lambda axis, x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
        "mean_and_variance",
        "({0} - {first}) * rsqrt({second} + {3}) * {1} + {2}",
        8,
        True,
        absent=(0, 1, 0),
    ),
    "rms_norm": Reduction(
        lambda axis, x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
        "sum_and_squares",
        "{0} * rsqrt({second} / {width} + {2}) * {1}",
        5,
        True,
        absent=(0, 1),
    ),
    "normalize": Reduction(
        lambda axis, x, eps: F.normalize(x, 2.0, axis, eps),
        "sum_and_squares",
        "{0} / maximum(sqrt({second}), {1})",
        7,
        True,
    ),
    "sum": Reduction(_kept(torch.sum), "sum_and_squares", "{first}", 2),
    "mean": Reduction(_kept(torch.mean), "sum_and_squares", "{first} / {width}", 2),
    "norm": Reduction(_kept(torch.linalg.vector_norm), "sum_and_squares", "sqrt({second})", 2),
    "var": Reduction(_spread(torch.var), "mean_and_variance", "{second} * {width} / ({width} - {1})", 5),
    "std": Reduction(
        _spread(torch.std), "mean_and_variance", "sqrt({second} * {width} / ({width} - {1}))", 5
    ),
    "amax": Reduction(_kept(torch.amax), "largest_and_least", "{first}", 2),
    "amin": Reduction(_kept(torch.amin), "largest_and_least", "{second}", 2),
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
