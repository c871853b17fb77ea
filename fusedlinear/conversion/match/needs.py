"""What a call's tensors must be like for a fused group to mean what the user wrote."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlinear.private import TRACING_TYPES, any_autocast

PLAIN = (Tensor, nn.Parameter, *TRACING_TYPES)
_ANY_RANK = 64  # torch's own limit


class Needs(NamedTuple):
    """Plain dense tensors, and these limits. F.linear with an elementwise activation has no needs."""

    least_rank: int = 1  # of x; a (1, out) bias makes a matrix of a vector
    most_rank: int = _ANY_RANK  # softmax over axis 1 is over the last axis only for a matrix
    autocast: bool = True  # under autocast `x @ w + b` is float32, where a linear layer is not
    float64: bool = True  # a constant written with ten digits is another function in float64


def both(first: Needs | None, second: Needs | None) -> Needs | None:
    if first is None or second is None:
        return first or second
    return Needs(max(first[0], second[0]), *map(min, first[1:], second[1:]))  # type: ignore[arg-type]


def are_met(needs: Needs, x: Tensor, params: Sequence[Tensor]) -> bool:
    least_rank, most_rank, autocast, float64 = needs
    if type(x) not in PLAIN or x.layout != torch.strided or not least_rank <= x.dim() <= most_rank:
        return False
    for param in params:
        if type(param) not in PLAIN or param.layout != torch.strided or param.dim() > 2:
            return False
    return (autocast or not any_autocast()) and (float64 or x.dtype != torch.float64)
